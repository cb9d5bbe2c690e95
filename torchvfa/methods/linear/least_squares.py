"""What LSTD, LSPE and BRM share: accumulate moments, then solve them with a ridge."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions
from torchvfa.inputs import check_number
from torchvfa.methods.base import Diagnostics, DivergenceError, Model
from torchvfa.methods.linear.batch import BatchMethod, Target
from torchvfa.methods.linear.moments import Moments
from torchvfa.methods.linear.scales import FeatureScales
from torchvfa.methods.linear.table import Chunk, FeatureTable
from torchvfa.nn.features import Features

Inverse = Callable[[Tensor], Tensor]

_RANK_RIDGE = 1e-11  # of a feature's mean square: keeps dependent features solvable
_TAIL_RIDGE = 1e-5  # of one row at full height: keeps features that the data barely reach from extrapolating
_REFINEMENTS = 2


def ridge_diagonal(ridge: float | None, scales: FeatureScales) -> Tensor:
    """The ``(k,)`` terms to add to a diagonal: ``ridge``, or by default small ones in each feature's own units."""
    if ridge:
        return torch.full_like(scales.squares, ridge)
    diagonal = _RANK_RIDGE * scales.mean_squares + (_TAIL_RIDGE * scales.floors if ridge is None else 0)
    return diagonal.masked_fill(diagonal < 1e-300, 1)


def ridge_inverse(matrix: Tensor, diagonal: Tensor) -> Inverse:
    """Factor matrix + diag(diagonal), and return a function that solves it for ``(k, m)`` right-hand sides."""
    unit = (matrix.diagonal(0, -2, -1).abs() + diagonal).rsqrt()[..., None]  # so that pivoting ignores units
    scaled = (matrix * unit).mul_(unit.mT)
    scaled.diagonal(0, -2, -1).add_(diagonal * unit[..., 0].square())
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

    def _learn(self, table: FeatureTable, target: Target, *, warm: bool = False) -> Diagnostics:
        self._clear(table.k)
        return self._absorb(table, target, self._solve)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        table = FeatureTable(self._phi, [data])
        if not len(self.weights):
            self._clear(table.k)
        return self._absorb(table, self._target(policy, table.k), self._advance)

    def _absorb(self, table: FeatureTable, target: Target, solve: Callable[[], Tensor]) -> Diagnostics:
        for chunk in table:
            self._add(chunk, target)
        self._set_weights(solve().view(-1, table.k).T)
        return self._report(table, target)

    def _advance(self) -> Tensor:
        """The ``(outputs·k, 1)`` weights after an ``update``."""
        return self._solve()

    def _solve(self) -> Tensor:
        """The ``(outputs·k, 1)`` weights after a ``fit``."""
        matrix, vector, diagonal = self.moments.matrix, self.moments.vector[:, None], self._diagonal()
        weights = refined(self._inverse(matrix, diagonal), matrix, vector, self.ridge)
        size = functools.partial(torch.linalg.vector_norm, ord=torch.inf)
        unit = diagonal.rsqrt()[:, None]
        unexplained = size(unit * (vector - matrix @ weights)) > 0.5 * size(unit * vector)
        if not weights.isfinite().all() or (self.gamma == 1 and not self.ridge and unexplained):
            raise DivergenceError(
                f"{type(self).__name__} found no finite values: A is singular. "
                "With gamma=1 the policy must reach a terminal state. Lower gamma, or set a ridge."
            )
        return weights

    def _inverse(self, matrix: Tensor, diagonal: Tensor) -> Inverse:
        return ridge_inverse(matrix, diagonal)

    def _diagonal(self) -> Tensor:
        return ridge_diagonal(self.ridge, self.moments.scales).repeat(self.n_actions or 1)
