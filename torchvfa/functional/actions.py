"""From action values to actions and state values. Actions run along the last axis.

A ``mask`` is true at the legal actions, of which each state must have one. None makes every action legal.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

TIE = 1e-12  # values that differ by less than this share are equal but for rounding


def state_values(q: Tensor, *, probs: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
    """V from ``(..., n_actions)`` values: their mean under a policy's ``probs``, or else their legal maximum."""
    return _legal(q, mask).amax(-1) if probs is None else (q * probs).sum(-1)


def taken(values: Tensor, action: Tensor) -> Tensor:
    """The entries of ``(..., n_actions)`` values at the ``(...,)`` actions."""
    return values.gather(-1, action[..., None])[..., 0]


def best_actions(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """A mask of the legal actions that have the highest of ``(..., n_actions)`` values, up to rounding."""
    values = _legal(values, mask)
    best = values.amax(-1, keepdim=True)
    return values >= best - TIE * best.abs()


def greedy_actions(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The best legal action for ``(..., n_actions)`` values. Ties, up to rounding, go to the first."""
    return best_actions(values, mask).to(torch.uint8).argmax(-1)


def greedy_action(values: list[float], mask: Sequence[bool] | None = None) -> int:
    """`greedy_actions` for one state in plain Python, which is faster there than tensor operations."""
    if mask is not None:
        values = [value if legal else -math.inf for value, legal in zip(values, mask, strict=True)]
    best = max(values)
    enough = best - TIE * abs(best)
    return next((action for action, value in enumerate(values) if value >= enough), 0)


def narrow(mask: Tensor, preferred: Tensor) -> Tensor:
    """The legal actions that are also ``preferred``. A state with no such action keeps all of its legal ones."""
    both = mask & preferred
    return both.where(both.any(-1, keepdim=True), mask)


def fill_untried(q: Tensor, tried: Tensor, scale: float = 0.0) -> Tensor:
    """Replace the ``(n, n_actions)`` values of untried actions with just less than their state's worst tried value.

    No greedy policy then takes them, and no maximum reads them. A state with no tried action gets the worst value of
    any state. The margin is relative, so pass the size of the rewards as ``scale`` to keep one at a value of zero.
    """
    worst = q.masked_fill(~tried, math.inf).amin(1, keepdim=True)
    worst = worst.where(tried.any(1, keepdim=True), worst.min())
    return q.where(tried, worst - 10 * TIE * worst.abs().clamp_min(scale))


def clip_in_order(q: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Clip ``(n, n_actions)`` values to bounds without changing the ranking of each state's actions."""
    best = q.amax(1, keepdim=True)
    return torch.maximum(best.clamp_min(low).clamp_max(high) + (q - best), low + 1e-6 * (q - best))


def _legal(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values.where(mask, -math.inf)
