"""Keeping an optimiser's state valid when the units behind its parameters change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

_MOMENTA = ("exp_avg", "momentum_buffer", "grad_avg", "prev")
_WARM_UP = 1000  # steps; the memory of Adam's second moment at the usual β₂


def as_optimizers(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """One optimiser, several or none, as a list."""
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [] if optimizer is None else [optimizer]
    for item in optimizers:
        if not isinstance(item, Optimizer):
            raise TypeError(f"optimizer must be a torch optimiser or a list of them, got {type(item).__name__}.")
    return optimizers


class Slots(NamedTuple):
    """The part of a tensor that has one row or column for each slot of a layer."""

    tensor: Tensor
    columns: slice | None = None

    def view(self, like: Tensor | None = None) -> Tensor:
        """That part of the tensor, or of another of its shape, with the slots along the first axis."""
        tensor = (self.tensor if like is None else like).detach()
        return tensor if self.columns is None else tensor[:, self.columns].mT


class SlotOptimizer:
    """Resets an optimiser's state for single slots, in those of ``parts`` that it trains.

    Adam's bias correction uses one step count for a whole tensor, so a unit added late would take steps of up to 6.6
    times the learning rate. A new slot therefore starts with the other slots' mean second moment, and hooks clip its
    first updates to the learning rate.

    Attributes:
        steps_left: For how many more steps each slot's updates are clipped.
    """

    def __init__(self, optimizer: Optimizer, parts: list[Slots]) -> None:
        self._optimizer, self._parts = optimizer, parts
        self._limits: list[tuple[Tensor, Tensor, Tensor]] = []
        self.steps_left = torch.zeros(len(parts[0].view()), dtype=torch.long, device="cpu")  # read at every step
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def reset(self, changed: Tensor, settled: Tensor) -> None:
        """Zero the momentum of the ``changed`` slots, and give them the mean second moment of the ``settled`` ones."""
        for part in self._parts:
            for name, state in self._optimizer.state.get(part.tensor, {}).items():
                if isinstance(state, Tensor) and state.shape == part.tensor.shape:
                    if name in _MOMENTA:
                        part.view(state)[changed] = 0
                    elif settled.any():
                        part.view(state)[changed] = part.view(state)[settled].mean(0)
        self.steps_left[changed.cpu()] = _WARM_UP

    def _before_step(self, *_: Any) -> None:
        self._limits = []
        if not (held := self.steps_left[:, None] > 0).any():
            return
        for group in self._optimizer.param_groups:
            for part in self._parts:
                if "betas" in group and part.tensor.requires_grad and any(part.tensor is p for p in group["params"]):
                    values = part.view()
                    limit = torch.where(held, float(group["lr"]), torch.inf).to(values)
                    self._limits.append((values, values - limit, values + limit))

    def _after_step(self, *_: Any) -> None:
        self.steps_left -= 1
        for values, low, high in self._limits:
            values.clamp_(low, high)
