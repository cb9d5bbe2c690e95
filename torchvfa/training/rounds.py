"""Adapting a Trainer to rounds. A round is an epoch of one step, so that every Lightning callback acts on each."""

from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy

from torchvfa.training.checkpoints import AtomicCheckpointIO, set_saving

RETURN, GREEDY_RETURN = "policy/return", "policy/greedy_return"


def prepare(trainer: pl.Trainer, *, ends_by_itself: bool) -> None:
    """Replace the Trainer's defaults that are meant for gradient descent, and refuse settings that cannot work."""
    if trainer.precision in ("16-true", "bf16-true"):
        raise ValueError(
            f"precision must leave the method's weights as they are, got {trainer.precision}: least squares cannot be "
            "solved in 16 bits. Use the default, 32-true."
        )
    if isinstance(strategy := trainer.strategy, SingleDeviceStrategy) and strategy.root_device.type == "mps":
        strategy.accelerator = CPUAccelerator()  # Lightning picks Apple's GPU by default, and that lacks float64
        strategy._root_device = torch.device("cpu")  # noqa: SLF001  (it has no setter)
    if ends_by_itself and trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = -1  # rather than Lightning's 1,000
    trainer.log_every_n_steps = min(trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = AtomicCheckpointIO()


def stop(trainer: pl.Trainer) -> None:
    """End the run, even before ``min_steps`` or ``min_epochs``, since there is nothing left to do."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def is_last(trainer: pl.Trainer, rounds: int) -> bool:
    """Whether the Trainer's limits end the run after this many rounds."""
    return trainer.should_stop or rounds in (trainer.max_steps, trainer.max_epochs)


def place_between_rounds(checkpoint: dict[str, Any]) -> None:
    """Set a checkpoint's counters to the end of its last complete round, wherever in a round it was written."""
    if "loops" not in checkpoint:  # it holds weights only
        return
    rounds, fit = checkpoint["global_step"], checkpoint["loops"]["fit_loop"]
    epochs, batches = fit["epoch_progress"], fit["epoch_loop.batch_progress"]
    steps = fit["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    for counters in (epochs["total"], epochs["current"], batches["total"], steps["total"]):
        counters.update(dict.fromkeys(counters, rounds))
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    fit["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["epoch"] = rounds
    fit.get("state_dict", {}).pop("combined_loader", None)


def monitors(trainer: pl.Trainer) -> list[Any]:
    """The ``EarlyStopping`` and ``ModelCheckpoint`` callbacks that monitor a metric."""
    stock = (one for one in getattr(trainer, "callbacks", []) if isinstance(one, EarlyStopping | ModelCheckpoint))
    return [one for one in stock if one.monitor]


class WatchFreshMetrics(pl.Callback):
    """Makes a callback that monitors a return skip the rounds without one, such as those in which no episode ends.

    The callback would otherwise raise before the first return is logged, and later act on stale values.
    """

    def on_train_epoch_end(self, trainer: pl.Trainer, loop: Any) -> None:
        """Lightning calls this before it calls the monitors."""
        awaited = {GREEDY_RETURN, *[RETURN] * bool(loop.env_steps)} - loop.metrics.keys()
        for callback in monitors(trainer):
            if isinstance(callback, ModelCheckpoint):
                set_saving(callback, callback.monitor not in awaited)
            else:
                callback._check_on_train_epoch_end = callback.monitor not in awaited  # noqa: SLF001  (as above)
