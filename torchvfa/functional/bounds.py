"""The range of returns that a set of rewards allows."""

import math
from typing import NamedTuple

from torch import Tensor

LONGEST_HORIZON = 1e6  # steps. It stands in for an infinite horizon at γ = 1, and exceeds any practical episode


class Bounds(NamedTuple):
    """A closed interval. The default is the empty one, which changes nothing in a `union`."""

    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, values: Tensor) -> "Bounds":
        """The range of a tensor's entries."""
        return cls(*map(float, values.aminmax()))

    def union(self, other: "Bounds") -> "Bounds":
        """The smallest range that holds both."""
        return Bounds(min(self.low, other.low), max(self.high, other.high))

    @property
    def magnitude(self) -> float:
        """The greatest absolute value."""
        return max(-self.low, self.high)


def effective_horizon(gamma: float, steps: float = LONGEST_HORIZON) -> float:
    """min(1/(1 − γ), ``steps``), which bounds the return of that many rewards of 1."""
    return 1 / max(1 - gamma, 1 / steps)


def return_bounds(reward: Tensor, discount: Tensor) -> Bounds:
    """The range of all returns that ``(n,)`` transitions can make up. ``discount`` is γ, and zero at a termination.

    Every return is a weighted mean of the values r/(1 − discount): of receiving one reward for ever, or of terminating
    with it.
    """
    return Bounds.of(reward / (1 - discount).clamp_min(1 / LONGEST_HORIZON))
