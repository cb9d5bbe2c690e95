"""Handling Ctrl-C and SIGTERM during training."""

import os
import signal
import threading
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.exceptions import SIGTERMException


class InterruptBetweenRounds(pl.Callback):
    """Defers the first Ctrl-C until the end of the round, as Lightning does with SIGTERM. A second one acts at once.

    An interrupt at an arbitrary line could leave an update without its step count, or block TensorBoard's writer thread
    for minutes.
    """

    _pressed = False

    def on_train_start(self, *_: Any) -> None:
        """Install a handler, unless Ctrl-C is ignored or the caller handles it. Lightning restores the old one."""
        self._pressed = False
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if usual and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._press)

    def on_train_epoch_start(self, trainer: pl.Trainer, _: Any) -> None:
        if trainer.strategy.reduce_boolean_decision(self._pressed, all=False):
            raise KeyboardInterrupt

    def on_exception(self, trainer: pl.Trainer, _: Any, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            exception.code = 128 + signal.SIGTERM  # as shells report it. Lightning would exit with 0, for success

    def _press(self, *_: Any) -> None:
        self._pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(2, b"\nFinishing this round. Press Ctrl-C again to stop now.\n")  # `print` may be what was interrupted
