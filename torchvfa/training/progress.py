"""The command line's progress bar."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm


class RoundProgress(ProgressBar):
    """One bar for the whole run, over the step budget or else the rounds, with the return and the unit count."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar = tqdm(disable=True)

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: pl.Trainer, loop: Any) -> None:
        total = loop.steps or (trainer.max_steps if trainer.max_steps > 0 else None)
        unit = " steps" if loop.steps else " rounds"
        self._bar = tqdm(
            total=total, initial=_done(trainer, loop), unit=unit, disable=not self._enabled, mininterval=0.3
        )

    def on_train_batch_end(self, trainer: pl.Trainer, loop: Any, *_: Any) -> None:
        shown = {name: f"{value:.4g}" for name, value in trainer.progress_bar_metrics.items()}
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update(_done(trainer, loop) - self._bar.n)

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()


def _done(trainer: pl.Trainer, loop: Any) -> int:
    return loop.env_steps if loop.steps else trainer.global_step
