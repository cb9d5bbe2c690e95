"""Measuring the noise in rewards or targets, and averaging it away.

A maximum over noisy means is too high, and value iteration adds up that excess over the whole horizon.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.nn.interpolators import Shepard
from torchvfa.nn.interpolators.base import Stencil

_THINNING = 3  # the ratio of points from one resolution to the next. The error changes little over a smaller one
_CLEAR = 2.0  # the standard errors by which a coarser resolution must beat the finest: the usual test of significance
_MOST_POINTS = 2000  # as many as the averagers use by default


class Smoothed(NamedTuple):
    """The ``(n,)`` local means, and the finest resolution's number of points divided by theirs."""

    values: Tensor
    coarsening: float


class Smoother:
    """Local means of a quantity given for each transition, at the resolution with the least leave-one-out error.

    Args:
        finest: An interpolator that was grown from the data. Coarser resolutions use only its first points.
        stencil: Its weights at the states of the data, if they are at hand.
    """

    def __init__(self, data: Transitions, n_actions: int, finest: Shepard, stencil: Stencil | None = None) -> None:
        assert data.action is not None
        self._action, self._n_actions = data.action, n_actions
        self._state, self._points = finest.warp(data.state.double()), finest.warp(finest.basis)
        self._stencils = {} if stencil is None else {len(self._points): stencil}

    @classmethod
    def of(cls, data: Transitions, n_actions: int, seed: int) -> "Smoother":
        """The smoother whose finest resolution is that of `point_budget`."""
        finest, count = Shepard().to(data.state.device), min(point_budget(len(data), n_actions), _MOST_POINTS)
        finest.grow(data.state.double(), count, torch.Generator().manual_seed(seed))
        return cls(data, n_actions, finest)

    def coarsening(self, column: Tensor) -> float:
        """The factor by which to coarsen the resolution for each action's means of ``column``: 1 without noise."""
        return self._smooth(column, self._action).coarsening

    def denoised(self, column: Tensor) -> Tensor:
        """``column`` itself, or if it is noisy, its local mean over all actions plus each action's local difference.

        The two parts get a resolution each, so that actions with the same mean get the same estimate.
        """
        if self.coarsening(column) == 1:
            return column
        shared = self._smooth_twice(column, torch.zeros_like(self._action))
        return shared + self._smooth_twice(column - shared, self._action)

    def _smooth_twice(self, column: Tensor, action: Tensor) -> Tensor:
        """The local means plus those of their residuals (Tukey's twicing), which restores flattened peaks."""
        values, coarsening = self._smooth(column, action)
        return values + self._means(column - values, action, round(len(self._points) / coarsening))[0]

    def _smooth(self, column: Tensor, action: Tensor) -> Smoothed:
        """The means with the least error if that is significantly below the finest's, or else the finest."""
        size = len(self._points)
        if column.min() == column.max():
            return Smoothed(column, 1.0)
        values, finest = self._means(column, action, size)
        first = chosen = Smoothed(values, 1.0)
        least = finest
        while size > 1:
            size = max(size // _THINNING, 1)
            values, errors = self._means(column, action, size)
            if (excess := _z_score(errors - least)) > _CLEAR:
                break
            if excess < 0 or size == 1:  # a single point wins unless it is significantly worse
                least, chosen = errors, Smoothed(values, len(self._points) / size)
        return chosen if _z_score(finest - least) > _CLEAR else first

    def _means(self, column: Tensor, action: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The means through the first ``size`` points, and their squared leave-one-out errors."""
        if size not in self._stencils:
            self._stencils[size] = Shepard(self._points[:size]).to(column.device).stencil(self._state)
        index, weights = self._stencils[size]
        pairs, offsets = index * self._n_actions + action[:, None], (column - column.mean())[:, None]
        masses, sums = (pairs.flatten().bincount(part.flatten())[pairs] for part in (weights, weights * offsets))
        values = (weights * sums / masses.clamp_min(1e-300)).sum(1)
        others = masses - weights
        shares = weights * (others > 1e-9 * masses)  # skip a point that no other transition reaches
        left_out = (shares * (sums - weights * offsets) / others.clamp_min(1e-300)).sum(1)
        return values + column.mean(), (offsets[:, 0] - left_out / shares.sum(1).clamp_min(1e-300)).square()


def point_budget(transitions: int, n_actions: int) -> int:
    """The number of basis points for so many transitions. It grows more slowly, so that every mean converges."""
    return max(int(2 * (transitions / n_actions) ** 0.75), 32)


def _z_score(differences: Tensor) -> float:
    """The mean of ``differences``, in standard errors."""
    return float(differences.mean()) * math.sqrt(len(differences)) / (float(differences.std(correction=0)) or math.inf)
