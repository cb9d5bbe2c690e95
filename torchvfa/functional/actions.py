"""Choosing actions from their values."""

import torch
from torch import Tensor

TIE = 1e-12


def greedy_actions(values: Tensor) -> Tensor:
    """The best action for ``(..., n_actions)`` values. Ties, up to rounding, go to the first."""
    best = values.amax(-1, keepdim=True)
    return (values >= best - TIE * best.abs()).to(torch.uint8).argmax(-1)


def greedy_action(values: list[float]) -> int:
    """`greedy_actions` for one state, where a tensor operation would cost more than the choice."""
    best = max(values)
    enough = best - TIE * abs(best)
    return next((action for action, value in enumerate(values) if value >= enough), 0)
