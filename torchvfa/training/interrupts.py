"""Ctrl-C on the command line."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl


class InterruptBetweenRounds(pl.Callback):
    """Holds back the first Ctrl-C until the round is over. A second acts at once.

    At an arbitrary line, it could part an update from its bookkeeping, or leave TensorBoard's queue asleep for minutes.
    """

    _pressed = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take Ctrl-C in a block, unless it is ignored or has a handler of the caller's."""
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not (usual and threading.current_thread() is threading.main_thread()):
            yield
            return
        signal.signal(signal.SIGINT, self._press)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.strategy.reduce_boolean_decision(self._pressed, all=False):
            raise KeyboardInterrupt

    def _press(self, *_: Any) -> None:
        self._pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(2, b"\nFinishing this round. Press Ctrl-C again to drop it.\n")  # `print` may be what was interrupted
