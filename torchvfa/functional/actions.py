"""Choosing actions from their values."""

import torch
from torch import Tensor

TIE = 1e-12


def best_actions(values: Tensor) -> Tensor:
    """Which of ``(..., n_actions)`` values are the highest, up to rounding."""
    best = values.amax(-1, keepdim=True)
    return values >= best - TIE * best.abs()


def greedy_actions(values: Tensor) -> Tensor:
    """The best action for ``(..., n_actions)`` values. Ties, up to rounding, go to the first."""
    return best_actions(values).to(torch.uint8).argmax(-1)


def greedy_action(values: list[float]) -> int:
    """`greedy_actions` for one state, where a tensor operation would cost more than the choice."""
    best = max(values)
    enough = best - TIE * abs(best)
    return next((action for action, value in enumerate(values) if value >= enough), 0)
