"""Atomic, rate-limited checkpoints, which always hold a complete round."""

from contextlib import ExitStack, suppress
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from torchvfa import storage
from torchvfa.pacing import Pacer

_TIME_SHARE = 0.03  # a round can be shorter than a save


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a file beside the target and renames it. Lightning's default may overwrite the target with a slow copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            storage.write(checkpoint, path)


class KeepLatest(pl.Callback):
    """Rate-limits each ``ModelCheckpoint`` that keeps only the latest round, such as the Trainer's default one.

    It then saves after a round whenever saving stays under 3% of the time, and when the run ends, even by an exception.
    """

    _rounds_before: int | None = None  # the loop's `rounds_run` when training began

    def on_train_start(self, _: pl.Trainer, loop: Any) -> None:
        self._rounds_before = loop.rounds_run
        self._pacer = Pacer(_TIME_SHARE, pause=0.0)
        self._saving = ExitStack()

    def on_train_epoch_start(self, *_: Any) -> None:
        self._saving.close()

    def on_train_epoch_end(self, trainer: pl.Trainer, _: Any) -> None:
        """Lightning calls this before it calls the checkpoints."""
        checkpoints = _keeping_latest(trainer)
        due = bool(checkpoints) and trainer.strategy.broadcast(self._pacer.due)
        if due:
            self._saving.enter_context(self._pacer.running())
        for checkpoint in checkpoints:
            set_saving(checkpoint, due)

    def on_train_end(self, trainer: pl.Trainer, loop: Any) -> None:
        self._saving.close()
        for checkpoint in _keeping_latest(trainer):
            set_saving(checkpoint, True)
            checkpoint.on_train_epoch_end(trainer, loop)  # which does nothing if it has saved this round

    def on_exception(self, trainer: pl.Trainer, loop: Any, _: BaseException) -> None:
        has_learned = self._rounds_before not in (None, loop.rounds_run)
        if has_learned and trainer.world_size == 1:  # saving needs all processes, and others may have died
            with suppress(OSError):  # a full disk must not hide the first error
                self.on_train_end(trainer, loop)


def set_saving(checkpoint: ModelCheckpoint, saving: bool) -> None:
    """Set whether a ``ModelCheckpoint`` saves at the end of this round."""
    checkpoint._save_on_train_epoch_end = saving  # noqa: SLF001  (where it keeps the argument of that name)


def _keeping_latest(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    return [
        one
        for one in trainer.checkpoint_callbacks
        if isinstance(one, ModelCheckpoint) and one.monitor is None and one.save_top_k == one.every_n_epochs == 1
    ]
