"""The bounds of the region of states that a basis covers."""

import math
from collections.abc import Sequence
from typing import Any, Self

import gymnasium as gym
import torch
from torch import Tensor, nn

from torchvfa.data import Batches, Transitions
from torchvfa.inputs import as_matrix, as_tensor, check_entries

Bound = float | Sequence[float]

_UNBOUNDED = 1e30  # some environments write infinity as the largest float32
_REACH = 3.0  # the length of the interval onto which each infinite side is mapped


class Box(nn.Module):
    """Maps any state into a finite box.

    States are clipped to finite bounds. An infinite side is mapped by an arctangent onto an interval of length 3, which
    starts at the opposite bound if that is finite, and otherwise at zero.

    Attributes:
        declared: The bounds as they were given, in two lists.
        corners: ``(2, d)``, the lower and upper corner of the finite box.
    """

    corners: Tensor
    anchor: Tensor
    unbounded: Tensor

    def __init__(self, low: Bound, high: Bound) -> None:
        super().__init__()
        low_side, high_side = _sides(low, high)
        self.declared: tuple[list[float], list[float]] = low_side.tolist(), high_side.tolist()
        self.size = len(low_side)
        open_low, open_high = low_side < -_UNBOUNDED, high_side > _UNBOUNDED
        anchor = torch.where(open_low, torch.where(open_high, 0, high_side), low_side)
        lower = torch.where(open_low, anchor - _REACH, low_side)
        upper = torch.where(open_high, anchor + _REACH, high_side)
        self._squeezes = bool((open_low | open_high).any())
        self.register_buffer("corners", torch.stack([lower, upper]), persistent=False)
        self.register_buffer("anchor", anchor.clone(), persistent=False)
        self.register_buffer("unbounded", open_low | open_high, persistent=False)

    def forward(self, state: Tensor) -> Tensor:
        """``(..., d)`` states, confined to the box."""
        if self._squeezes:
            scale = _REACH / (math.pi / 2)
            state = torch.where(self.unbounded, self.anchor + scale * ((state - self.anchor) / scale).atan(), state)
        return state.clamp(*self.corners)

    def unit(self, state: Tensor) -> Tensor:
        """``(..., d)`` states scaled to [0, 1]ᵈ. A variable whose bounds are equal becomes 0."""
        lower, upper = self.corners
        return (self(state) - lower) / (upper - lower).clamp_min(torch.finfo(lower.dtype).tiny)


class OverBox:
    """Alternative constructors for a basis whose first two arguments are ``low`` and ``high``."""

    @classmethod
    def from_space(cls, space: gym.Space, *arguments: Any, **options: Any) -> Self:
        """Build the basis over the declared bounds of an observation space."""
        if not isinstance(space, gym.Space):
            raise TypeError(f"space must be an environment's observation_space, got {type(space).__name__}.")
        flat: Any = gym.spaces.flatten_space(space)
        return cls(*(flat.low, flat.high, *arguments), **options)

    @classmethod
    def from_data(cls, data: Any, *arguments: Any, **options: Any) -> Self:
        """Build the basis over the range of ``(n, d)`` states, of transitions, or of a re-iterable of transitions."""
        if isinstance(data, Transitions) or isinstance(next(iter(data), None), Transitions):
            states = (side for batch in Batches(data) for side in (batch.state, batch.next_state))
            data = torch.cat([torch.stack(side.aminmax(dim=0)) for side in states])
        return cls(*(*as_matrix("data", data).aminmax(dim=0), *arguments), **options)


def _sides(low: Bound, high: Bound) -> tuple[Tensor, Tensor]:
    lower, upper = (
        as_tensor(name, side, dtype=torch.float64).detach().cpu().flatten()
        for name, side in (("low", low), ("high", high))
    )
    if not len(lower) or not len(upper) or (len(lower) != len(upper) and 1 not in (len(lower), len(upper))):
        raise ValueError(f"low and high must have one entry per state variable, got {len(lower)} and {len(upper)}.")
    lower, upper = torch.broadcast_tensors(lower, upper)
    check_entries("low", lower, lower < _UNBOUNDED, "finite numbers or -inf")
    check_entries("high", upper, (upper >= lower) & (upper > -_UNBOUNDED), "numbers that are at least low")
    return lower, upper
