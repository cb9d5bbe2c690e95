"""Ridge regression of action values, with a prior that the actions share most of their value."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchvfa.linalg import add_gram, cholesky_solver

SHARED_RIDGE = 0.01  # in transitions at a unit's centre: just enough to tell overlapping units apart
_TREND_SHARE = 0.125  # of the shrinkage: every action gives evidence about a trend
_DEGREE = 3  # of the polynomial over ordered actions: a cubic has a best action, and unequal costs on its two sides
_ORDERED = 6.0  # how many times more each term of that polynomial must explain than each of the other directions
_MOST_ROUGH = 20.0  # the most by which smoothness multiplies the shrinkage, so that a true kink can still show
_HIDDEN = 0.1  # the share of the TD errors that a prior may cause, for the sake of a steady policy
_LEAST_FIRMNESS = 1e-3  # keeps the regression well conditioned
_GRAM_ROWS = 1024  # their float64 copy stays in the cache


def action_grams(phi: Tensor, action: Tensor, n_actions: int, weight: Tensor | None = None) -> Tensor:
    """ΦₐᵀWΦₐ for each action, ``(n_actions, k, k)`` in float64, from ``(n, k)`` features and ``(n,)`` weights."""
    grams = phi.new_zeros(n_actions, phi.shape[1], phi.shape[1], dtype=torch.float64)
    for a, gram in enumerate(grams):
        for rows in (action == a).nonzero()[:, 0].split(_GRAM_ROWS):
            part = phi.index_select(0, rows).double()  # in float32, repeated states make the sum indefinite
            add_gram(gram, part if weight is None else part.mul_(weight[rows, None].sqrt()))
    return grams


class ActionPrior(NamedTuple):
    """A prior on how the actions' values differ from their common value.

    Attributes:
        trends: ``(n_actions, m)``, the patterns uₐ along which they are expected to differ most.
        trend_ridge, shrinkage: The ridges on those patterns, and on each action's own difference. A ridge of 1 is as
            strong as one transition at a unit's centre.
    """

    trends: Tensor
    trend_ridge: float
    shrinkage: float

    @classmethod
    def of(cls, q: Tensor, shrinkage: float, grid: Any = None) -> "ActionPrior":
        """The prior that suits a sample of the present ``(n, n_actions)`` values.

        Actions on a ``grid`` share a linear trend. Actions whose values are smooth in their index share a polynomial.
        """
        differences = (q - q.mean(1, keepdim=True)).double()
        signal, n_actions = float(differences.square().mean()), q.shape[1]
        trends = differences.new_zeros(n_actions, 0)
        if grid is not None:
            points = torch.as_tensor(grid).reshape(n_actions, -1).to(differences)
            offsets = points - points.mean(0)
            trends = (offsets / offsets.amax(0)).nan_to_num_(0, 0, 0)
        degree = min(_DEGREE, n_actions - 3)
        if degree < 2 or trends.shape[1] > 1 or not signal:
            return cls(trends, _TREND_SHARE * shrinkage, shrinkage)
        powers = torch.linspace(-1, 1, n_actions).to(differences)[:, None] ** torch.arange(degree + 1).to(differences)
        polynomials = torch.linalg.qr(powers).Q[:, 1:]
        smooth = float((differences @ polynomials).square().sum(1).mean())
        ratio = smooth / degree / max((signal * n_actions - smooth) / (n_actions - 1 - degree), 1e-9 * signal)
        if ratio < _ORDERED:
            return cls(trends, _TREND_SHARE * shrinkage, shrinkage)
        rough = min(ratio / _ORDERED, _MOST_ROUGH)
        return cls(polynomials / polynomials.abs().amax(0), _TREND_SHARE * shrinkage, rough * shrinkage)

    def scaled(self, factor: float) -> "ActionPrior":
        """The same prior, ``factor`` times as strong."""
        return ActionPrior(self.trends, factor * self.trend_ridge, factor * self.shrinkage)


def next_firmness(firmness: float, hidden: float, *, steady: bool) -> float:
    """The prior's scale for the next round, if at scale ``firmness`` it caused a share ``hidden`` of the TD errors.

    The scale falls at most fourfold and rises at most twofold, since the units need some rounds to adapt. With
    ``steady``, the prior may cause twice the usual share.
    """
    return min(max(firmness / min(max(hidden / (_HIDDEN * (1 + steady)), 0.5), 4), _LEAST_FIRMNESS), 1)


class ActionRidge:
    """Solves min Σₐ ‖Φₐ(v + T·uₐ + dₐ) − yₐ‖² + shrinkage·Σₐ ‖dₐ‖², with smaller ridges on v and T.

    An action that is rare in some region gets the shared value v there, not zero and not noise. Through the trends T,
    each action learns from the others.

    Args:
        grams: From `action_grams`.
        prior: Gives uₐ and the ridges.
    """

    def __init__(self, grams: Tensor, prior: ActionPrior) -> None:
        k, self._shrinkage = grams.shape[1], prior.shrinkage
        eye = torch.eye(k).to(grams)
        self._inverses = torch.cholesky_inverse(torch.linalg.cholesky(grams + prior.shrinkage * eye))
        self._shares = torch.cat([grams.new_ones(len(grams), 1), prior.trends], 1)
        # With each dₐ eliminated, v and T solve one system.
        pairs = self._shares[:, :, None] * self._shares[:, None]
        reduced = torch.einsum("aij,akl->ikjl", pairs, prior.shrinkage * (eye - prior.shrinkage * self._inverses))
        reduced = reduced.flatten(2).flatten(0, 1)
        reduced.diagonal()[:k] += SHARED_RIDGE
        reduced.diagonal()[k:] += prior.trend_ridge
        self._solve_shared = cholesky_solver(torch.linalg.cholesky(reduced))

    def __call__(self, moments: Tensor) -> Tensor:
        """The ``(k, n_actions)`` weights v + T·uₐ + dₐ, from the ``(n_actions, k)`` moments Φₐᵀyₐ."""
        own = (moments.double()[:, None] @ self._inverses)[:, 0]
        shared = self._solve_shared(self._shrinkage * (self._shares.T @ own).flatten())
        prior = self._shares @ shared.view(self._shares.shape[1], own.shape[1])
        return (own + self._shrinkage * (prior[:, None] @ self._inverses)[:, 0]).T
