"""The state of a greedy selection: the chosen features, eliminated from A one at a time."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.solvers.system import System

_DEPENDENT = 1e-12  # a pivot this small relative to the feature's squared norm marks it as dependent
NEGLIGIBLE = 1e-24  # a squared score this small relative to the first is rounding error
_STRIDE = 8  # the number of rows by which the view of L grows


class Selection:
    """Gaussian elimination on the chosen rows and columns of A, which gives A[:, order] = L·U, with L of unit diagonal.

    Args:
        system: A and b.
        score: As for `omp`.

    Attributes:
        order, gains: The chosen features, and what each gained.
        scores: ``(k,)``: the squared score of each feature that may still be chosen, and zero for the others.
        best: The feature with the highest score, or None if no score is above ``floor``.
    """

    def __init__(self, system: System, score: str) -> None:
        self.order: list[int] = []
        self.gains: list[float] = []
        self._symmetric, self.floor, self._noise = system.symmetric, 0.0, 0.0
        self._own = own = system.norms().square()
        self._left, self._plain = own if score == "projected" else None, score == "plain"
        self._weights = own.sign() if self._plain else own.reciprocal().nan_to_num_(posinf=0)
        self._correlation = system.vector if system.vector.ndim == 1 else system.vector.T.contiguous()
        self._lower, self._pivots = own.new_zeros(32, len(system)), own.new_zeros(32)
        self._chosen, self._place = own.new_zeros(32, dtype=torch.long), own.new_empty((), dtype=torch.long)
        self._square = own.new_zeros(0, 0)  # the chosen rows of L, kept if A is not symmetric
        self._report = own.new_empty(5)
        self._pivot, self._own_size, self._score_taken, self._best_score, self._best = self._report.unbind()
        self.scores = self._score(self._correlation, self._left)
        self.floor = self._noise = NEGLIGIBLE * self._rank()
        self._make_room()

    def offer(self, feature: int, column: Tensor, min_gain: float) -> bool:
        """Choose a feature, given its column of A, unless it is dependent. False if it gains no more than ``min_gain``.

        To synchronise with the device only once, it computes the next choice before it knows if this one is accepted.
        """
        size = len(self.order)
        if size == self._room:
            self._make_room()
        rest = self._eliminate(feature, column)
        multipliers = torch.div(rest, self._pivot.copy_(rest[feature]), out=self._lower[size])
        taken = self._correlation[feature] if self._correlation.ndim == 1 else self._correlation[:, feature, None]
        correlation = self._correlation.addcmul(taken, multipliers, value=-1)
        left = None if self._left is None else self._left.addcmul(rest, multipliers, value=-1)
        self._weights[feature].zero_()
        self._own_size.copy_(self._own[feature])
        self._score_taken.copy_(self.scores[feature])
        scores = self._score(correlation, left)
        pivot, own, gain, best_score, best = self._read(scores)
        if not abs(pivot) > _DEPENDENT * own > 0:
            multipliers.zero_()
            self.scores[feature] = 0
            self._rank()
            return True
        if self._symmetric and left is None:
            gain *= (1 if self._plain else own) / abs(pivot)
        if gain <= min_gain:
            return False
        self._pivots[size] = self._pivot
        if not self._symmetric:
            self._chosen[size], self._square[size] = feature, self._lower_view[feature]
        self.order.append(feature)
        self.gains.append(gain)
        self._correlation, self._left, self.scores = correlation, left, scores
        self.best = int(best) if best_score > self.floor else None
        return True

    def extend(self, column: Callable[[int], Tensor], size: float, min_gain: float) -> None:
        """Choose the best features until there are ``size``, or none gains more than ``min_gain``."""
        while len(self.order) < size and self.best is not None:  # each turn uses up a feature
            if not self.offer(self.best, column(self.best), min_gain):
                break

    def restricted(self, index: Tensor) -> Self:
        """A copy that sees only the features at ``index``. Unless A is symmetric, they must begin with ``order``."""
        part = copy.copy(self)
        part._restrict(index)  # noqa: SLF001  (a copy of this object)
        return part

    def _restrict(self, index: Tensor) -> None:
        self.order, self.gains = list(range(len(self.order))), list(self.gains)
        self._pivots = self._pivots.clone()
        self._chosen = torch.arange(len(self._chosen), device=index.device).clamp_max_(len(index) - 1)
        for name in ("_own", "_left", "_weights", "_correlation", "_lower", "scores"):
            if (whole := getattr(self, name)) is not None:
                setattr(self, name, whole[..., index])
        self._rank()
        self._make_room()

    def nested_fits(self, order: Tensor, block: Tensor, targets: Tensor, inside: Tensor) -> Tensor:
        """``(size, p, m)``: the fits on p prefixes of ``order``, given A, b and ``(size, p)`` masks."""
        size, solve = order.shape[0], torch.linalg.solve_triangular
        lower = self._lower[:size].gather(1, order.expand(size, -1)).T
        upper = lower.T * self._pivots[:size, None] if self._symmetric else solve(lower, block, upper=False)
        lengths = solve(lower, targets, upper=False, unitriangular=True).unsqueeze(1).where(inside.unsqueeze(2), 0)
        return solve(upper, lengths.flatten(1), upper=True).reshape(lengths.shape)

    def _make_room(self) -> None:
        """Extend the view of L by a few rows. They are zero, and reading them costs less than a new view each step."""
        self._room, capacity = len(self.order) + _STRIDE, self._pivots.shape[0]
        if self._room > capacity:
            self._lower = pad(self._lower, (0, 0, 0, capacity))
            self._pivots, self._chosen = pad(self._pivots, (0, capacity)), pad(self._chosen, (0, capacity))
        self._lower_view, self._pivots_view = self._lower[: self._room].T, self._pivots[: self._room]
        if not self._symmetric:
            extra = self._room - self._square.shape[0]
            self._square, self._chosen_view = pad(self._square, (0, extra, 0, extra)), self._chosen[: self._room, None]

    def _eliminate(self, feature: int, column: Tensor) -> Tensor:
        """What is left of a column once the chosen ones have cancelled its entries in the chosen rows."""
        if self._symmetric:
            return column.addmv(self._lower_view, self._lower_view[feature] * self._pivots_view, alpha=-1)
        upper = torch.linalg.solve_triangular(
            self._square, column.take(self._chosen_view), upper=False, unitriangular=True
        )
        return column.addmv(self._lower_view, upper[:, 0], alpha=-1)

    def _score(self, correlation: Tensor, left: Tensor | None) -> Tensor:
        """The squared scores, summed over targets."""
        squares = correlation * correlation
        scores = (squares if squares.ndim == 1 else squares.sum(0)).mul_(self._weights)
        if left is None:
            return scores
        share = torch.threshold_(left * self._weights, _DEPENDENT, torch.inf)
        return torch.threshold_(scores, self._noise, 0).div_(share)

    def _read(self, scores: Tensor) -> list[float]:
        """Copy the report from the device. Its last two entries are the highest of ``scores`` and its feature."""
        torch.max(scores, 0, out=(self._best_score, self._place))
        self._best.copy_(self._place)
        return self._report.tolist()

    def _rank(self) -> float:
        *_, best_score, best = self._read(self.scores)
        self.best = int(best) if best_score > self.floor else None
        return best_score
