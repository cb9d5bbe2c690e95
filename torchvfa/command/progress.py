"""The command line's progress bar."""

import itertools
import threading
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

_REFRESH = 0.3  # seconds
_SPINNER = "|/-\\"


class RoundProgress(ProgressBar):
    """One progress bar for the whole run, in environment steps or else rounds, with the return and the number of units.

    A thread animates it, so that it also shows activity during a long round, such as a fit to logs.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._running: tuple[tqdm, threading.Event, threading.Thread] | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: pl.Trainer, loop: Any) -> None:
        if not self._enabled:
            return
        self._by_steps = bool(loop.steps and getattr(loop, "grow", True))
        limit = min((limit for limit in (trainer.max_steps, trainer.max_epochs) if limit and limit > 0), default=None)
        total, unit = (loop.steps, " steps") if self._by_steps else (limit, " rounds")
        bar = tqdm(total=total, initial=self._done(trainer, loop), unit=unit, mininterval=_REFRESH)
        ended = threading.Event()
        self._running = bar, ended, threading.Thread(target=_animate, args=(bar, ended), daemon=True)
        self._running[2].start()

    def on_train_batch_end(self, trainer: pl.Trainer, loop: Any, *_: Any) -> None:
        if self._running:
            bar = self._running[0]
            bar.set_postfix(
                {name: f"{value:.4g}" for name, value in trainer.progress_bar_metrics.items()}, refresh=False
            )
            bar.update(self._done(trainer, loop) - bar.n)

    def on_train_end(self, trainer: pl.Trainer, loop: Any) -> None:
        if self._running and loop.finished:  # it may have finished before reaching the limit
            self._running[0].total = self._running[0].n
        self._close()

    def on_exception(self, *_: Any) -> None:
        self._close()

    def _done(self, trainer: pl.Trainer, loop: Any) -> int:
        return loop.env_steps if self._by_steps else trainer.global_step

    def _close(self) -> None:
        if self._running:
            (bar, ended, thread), self._running = self._running, None
            ended.set()
            thread.join()
            bar.set_description_str("", refresh=False)
            bar.close()


def _animate(bar: tqdm, ended: threading.Event) -> None:
    for symbol in itertools.cycle(_SPINNER):
        if ended.wait(_REFRESH):
            return
        bar.set_description_str(symbol)
