"""What LSTD, LSPE and BRM share: accumulate moments, then solve them with a ridge."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions
from torchvfa.inputs import check_number
from torchvfa.methods.base import Diagnostics, DivergenceError, Model
from torchvfa.methods.linear.batch import BatchMethod, Target
from torchvfa.methods.linear.moments import Moments
from torchvfa.methods.linear.scales import FeatureScales
from torchvfa.methods.linear.shares import SharedTable
from torchvfa.methods.linear.table import Chunk, FeatureTable
from torchvfa.nn.features import Features

Inverse = Callable[[Tensor], Tensor]

_RANK_RIDGE = 1e-11  # of a feature's mean square: keeps dependent features solvable
_TAIL_RIDGE = 1e-5  # of one row at full height: keeps features that the data barely reach from extrapolating
_REFINEMENTS = 2


class Prior(NamedTuple):
    """A further ``(k,)`` ridge that pulls each output towards ``(k,)`` weights, whose values are about ``level``."""

    ridge: Tensor
    weights: Tensor
    level: float


def ridge_diagonal(ridge: float | None, scales: FeatureScales) -> Tensor:
    """The ``(k,)`` terms to add to a diagonal: ``ridge``, or by default small ones in each feature's own units."""
    if ridge:
        return torch.full_like(scales.mean_squares, ridge)
    diagonal = _RANK_RIDGE * scales.mean_squares + (_TAIL_RIDGE * scales.floors() if ridge is None else 0)
    return diagonal.masked_fill(diagonal < 1e-300, 1)


def ridge_inverse(matrix: Tensor, diagonal: Tensor) -> Inverse:
    """Factor matrix + diag(diagonal), and return a function that solves it for ``(k, m)`` right-hand sides."""
    if matrix.ndim == 3:  # one at a time, because torch's batched LU breaks on a CPU after `set_num_threads`
        inverses = [ridge_inverse(part, diagonal) for part in matrix]
        return lambda vectors: torch.stack([inverse(part) for inverse, part in zip(inverses, vectors, strict=True)])
    unit = (matrix.diagonal().abs() + diagonal).rsqrt()[:, None]  # so that pivoting ignores units
    scaled = (matrix * unit).mul_(unit.T)
    scaled.diagonal().add_(diagonal * unit[:, 0].square())
    factors, pivots, _ = torch.linalg.lu_factor_ex(scaled)
    return lambda vectors: unit * torch.linalg.lu_solve(factors, pivots, unit * vectors)


def refined(inverse: Inverse, matrix: Tensor, vectors: Tensor, ridge: float | None) -> Tensor:
    """Solve with ``inverse``. Unless a ridge was asked for, undo its bias wherever the data determine the answer."""
    solution = inverse(vectors)
    for _ in range(0 if ridge else _REFINEMENTS):
        solution = solution + inverse(vectors - matrix @ solution)
    return solution


class LeastSquaresMethod(BatchMethod):
    """Solves (A + ridge·I)·w = b. A subclass says in `_add` what A and b are.

    Args:
        features, gamma, n_actions, model: As for `LinearMethod`.
        ridge: By default, just enough to keep dependent and unvisited features harmless, whatever their units.

    Attributes:
        moments: A and b of all the rows since ``fit``.
    """

    additive = True

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        ridge: float | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model)
        self.ridge = None if ridge is None else check_number("ridge", ridge, 0)
        self.moments = Moments()

    def _add(self, chunk: Chunk, target: Target) -> None:
        self.moments.add(chunk, self._backup(chunk, target), self.lam)

    def _clear(self, k: int) -> None:
        self.moments.reset(k, self.n_actions or 1)

    def _totals(self) -> list[Tensor]:
        """What `_add` accumulates. Over disjoint sets of trajectories, these add up."""
        return self.moments.totals()

    def _learn(self, table: FeatureTable, target: Target, *, iterating: bool = False) -> Diagnostics:
        self._accumulate(table, target)
        self._set_weights(self._solve().view(-1, table.k).T)
        return self._report(table, target)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        table = FeatureTable(self._phi, [data])
        target = self._target(policy, table.k)
        self._accumulate(table, target, afresh=not len(self.weights))
        self._set_weights(self._advance().view(-1, table.k).T)
        return self._report(table, target)

    def _accumulate(self, table: FeatureTable, target: Target, *, afresh: bool = True) -> None:
        if afresh:
            self._clear(table.k)
        for chunk in table:
            self._add(chunk, target)
        table.add_up(self._totals())
        if isinstance(table, SharedTable):
            self.moments.forget_trace()  # it differs between the processes

    def _advance(self) -> Tensor:
        """The ``(outputs·k, 1)`` weights after an ``update``."""
        return self._solve()

    def _solve(self, prior: Prior | None = None) -> Tensor:
        """The ``(outputs·k, 1)`` weights after a ``fit``."""
        weights, bare = self._fixed_point(prior), not self.ridge and prior is None
        if not weights.isfinite().all() or (self.gamma == 1 and bare and not self._solves(weights)):
            raise DivergenceError(
                f"{type(self).__name__} found no finite values: A is singular. "
                "With gamma=1 the policy must reach a terminal state. Lower gamma, or set a ridge."
            )
        return weights

    def _fixed_point(self, prior: Prior | None = None) -> Tensor:
        matrix, vector = self.moments.matrix, self.moments.vector
        if prior:
            matrix.diagonal().add_(prior.ridge.repeat(self.n_actions or 1))
            vector += (prior.ridge * prior.weights).repeat(self.n_actions or 1)
        return refined(ridge_inverse(matrix, self._diagonal()), matrix, vector[:, None], self.ridge)

    def _solves(self, weights: Tensor) -> bool:
        """Whether A, rather than the default ridge, accounts for b."""
        vector, unit = self.moments.vector, self._diagonal().rsqrt()
        residual = vector - self.moments.matrix @ weights[:, 0]
        return bool((unit * residual).abs().max() <= 0.05 * (unit * vector).abs().max())

    def _diagonal(self) -> Tensor:
        return ridge_diagonal(self.ridge, self.moments.scales).repeat(self.n_actions or 1)
