"""Estimates of a return, and their intervals."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from torch import Tensor

from torchvfa.functional import Bounds


class CannotEstimateError(ValueError):
    """The logs hold too little evidence to estimate a policy's return. The message says why."""


@dataclass(frozen=True)
class Estimate:
    """A policy's expected discounted return, and what it gains over the policy that made the logs.

    Attributes:
        value, low, high: The return, and its interval.
        resamples: Draws of ``value`` under its sampling error.
        logged: The logged policy's return.
        gain_low, gain_high: The interval of ``value − logged``.
    """

    value: float
    low: float
    high: float
    resamples: Tensor
    logged: float = math.nan
    gain_low: float = math.nan
    gain_high: float = math.nan

    @property
    def gain(self) -> float:
        """How much better than the logged policy it is estimated to be."""
        return self.value - self.logged

    def within(self, bounds: Bounds) -> "Estimate":
        """The estimate, with each return inside ``bounds`` and each interval around its own estimate."""
        value, low, high, logged = (
            min(max(number, bounds.low), bounds.high) for number in (self.value, self.low, self.high, self.logged)
        )
        gain, width = value - logged, bounds.high - bounds.low
        gains = min(max(self.gain_low, -width), gain), max(min(self.gain_high, width), gain)
        return Estimate(value, min(low, value), max(high, value), self.resamples.clamp(*bounds), logged, *gains)


class Linearized(NamedTuple):
    """An estimate, and the components of its error.

    Attributes:
        value: The estimate.
        influence: The influence function: the first-order effect of each independent segment of the data.
        drift: How far the estimate moves without the newest features, as a measure of approximation bias.
        doubt: An allowance for the steps at which the logs lack the policy's action.
    """

    value: float
    influence: Tensor
    drift: float
    doubt: float

    def less(self, other: "Linearized") -> "Linearized":
        """The difference, in which the errors that both take from the same data cancel."""
        influence = self.influence - other.influence
        return Linearized(self.value - other.value, influence, self.drift - other.drift, self.doubt + other.doubt)

    def midway(self, other: "Linearized") -> "Linearized":
        """The mean of the two."""
        return Linearized(*((mine + theirs) / 2 for mine, theirs in zip(self, other, strict=True)))  # type: ignore[operator]

    def interval(self, confidence: float) -> tuple[float, float]:
        """A Student's t interval, with fewer degrees of freedom where a few segments supply most of the variance."""
        squares = self.influence.square()
        variance = float(squares.sum())
        freedom = min(2 / float((squares / variance).square().sum()), len(squares) - 1) if variance else 1.0
        reach = _student((1 + confidence) / 2, max(freedom, 1)) * math.sqrt(variance * (1 + 1 / max(freedom, 1)))
        reach = math.hypot(reach, self.drift) + self.doubt + 1e-9 * abs(self.value)
        return self.value - reach, self.value + reach


def _student(probability: float, freedom: float) -> float:
    """A quantile of Student's t, by the Cornish-Fisher expansion."""
    z = NormalDist().inv_cdf(min(probability, 1 - 1e-12))
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
