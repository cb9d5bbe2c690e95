"""The state of a greedy selection: the chosen features, eliminated from A one at a time."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.solvers.system import System

_DEPENDENT = 1e-12  # a pivot this small beside the feature's squared norm marks it as dependent
_NEGLIGIBLE = 1e-24  # a squared score this small beside the first is rounding


class Selection:
    """Gaussian elimination on the chosen rows and columns of A, which gives A[:, order] = L·U, with L of unit diagonal.

    Args:
        system: A and b.
        projected: Whether to score by what is left of each norm after projection.

    Attributes:
        order, gains: The chosen features, and what each gained.
        scores: ``(k,)``: the squared score of each feature that may still be chosen, and zero for the others.
        best: The feature with the highest score, or None if none has anything to add.
    """

    def __init__(self, system: System, projected: bool) -> None:
        self.order: list[int] = []
        self.gains: list[float] = []
        self._symmetric = system.symmetric
        self._own = system.norms().square()
        self._left = self._own if projected else None
        self._weights = self._own.reciprocal().nan_to_num_(posinf=0)
        self._correlation = system.vector.reshape(len(system), -1).T.contiguous()
        self._lower, self._pivots = self._own.new_empty(32, len(system)), self._own.new_empty(32)
        self._chosen = torch.empty(32, dtype=torch.long, device=self._own.device)  # order, for indexing
        self.floor = 0.0
        self._squares, self.scores = self._score(self._correlation, self._left)
        self.floor = _NEGLIGIBLE * float(self.scores.max())
        self._rank()

    def offer(self, feature: int, column: Tensor, min_gain: float) -> bool:
        """Choose a feature, given its column of A, unless it is dependent. False if it gains no more than ``min_gain``.

        It reads from the device once, so it works out the next choice before it knows whether this one stands.
        """
        size = len(self.order)
        if size == self._pivots.shape[0]:
            self._lower = pad(self._lower, (0, 0, 0, size))
            self._pivots, self._chosen = pad(self._pivots, (0, size)), pad(self._chosen, (0, size))
        rest = self._eliminate(feature, column, size)
        pivot, own = rest[feature], self._own[feature]
        multipliers = torch.div(rest, pivot, out=self._lower[size])
        correlation = self._correlation.addr(self._correlation[:, feature], multipliers, alpha=-1)
        left = None if self._left is None else self._left.addcmul(rest, multipliers, value=-1)
        self._weights[feature] = 0
        squares, scores = self._score(correlation, left)
        report = torch.stack([pivot, own, self._squares[feature], *scores.max(0)])
        pivot_size, own_size, square, best_score, best = report.tolist()
        if not abs(pivot_size) > _DEPENDENT * own_size > 0:
            self.scores[feature] = 0
            self._rank()
            return True
        gain = square / (abs(pivot_size) if self._symmetric else own_size)
        if gain <= min_gain:
            return False
        self._pivots[size] = pivot_size
        if not self._symmetric:
            self._chosen[size] = feature
        self.order.append(feature)
        self.gains.append(gain)
        self._correlation, self._left, self._squares, self.scores = correlation, left, squares, scores
        self.best = int(best) if best_score > self.floor else None
        return True

    def extend(self, column: Callable[[int], Tensor], size: float, min_gain: float) -> None:
        """Choose the best features until there are ``size``, or none gains more than ``min_gain``."""
        while len(self.order) < size and self.best is not None:  # each turn uses up a feature
            if not self.offer(self.best, column(self.best), min_gain):
                break

    def restricted(self, index: Tensor) -> Self:
        """A copy that sees only the features at ``index``, which must begin with ``order``."""
        part = copy.copy(self)
        part.order, part.gains = list(range(len(self.order))), list(self.gains)
        part._pivots, part._chosen = self._pivots.clone(), torch.arange(len(self._chosen), device=index.device)
        for name in ("_own", "_left", "_weights", "_correlation", "_lower", "_squares", "scores"):
            if (whole := getattr(self, name)) is not None:
                setattr(part, name, whole[..., index])
        part._rank()
        return part

    def nested_fits(self, order: Tensor, block: Tensor, targets: Tensor) -> Tensor:
        """``(size + 1, size, m)``: the fit on each beginning of ``order``, given A and b on it."""
        size, solve = len(order), torch.linalg.solve_triangular
        lower = self._lower[:size].index_select(1, order).T
        upper = lower.T * self._pivots[:size, None] if self._symmetric else solve(lower, block, upper=False)
        moves = solve(upper, torch.eye(size, dtype=upper.dtype, device=upper.device), upper=True).T
        lengths = solve(lower, targets, upper=False, unitriangular=True)
        return pad(moves[:, :, None] * lengths[:, None], (0, 0, 0, 0, 1, 0)).cumsum_(0)

    def _eliminate(self, feature: int, column: Tensor, size: int) -> Tensor:
        """What is left of a column once the chosen ones have cancelled its entries in the chosen rows."""
        lower = self._lower[:size].T
        if self._symmetric:
            upper = lower[feature] * self._pivots[:size]
        else:
            chosen = self._chosen[:size]
            upper = torch.linalg.solve_triangular(lower[chosen], column[chosen, None], upper=False)[:, 0]
        return column.addmv(lower, upper, alpha=-1)

    def _score(self, correlation: Tensor, left: Tensor | None) -> tuple[Tensor, Tensor]:
        """The squared correlations, summed over targets, and the squared scores."""
        squares = correlation[0].square() if correlation.shape[0] == 1 else correlation.square().sum(0)
        scores = squares * self._weights
        if left is not None:
            share = left * self._weights
            scores = torch.where((share > _DEPENDENT) & (scores > self.floor), scores / share, 0)
        return squares, scores

    def _rank(self) -> None:
        best_score, best = torch.stack(self.scores.max(0)).tolist()
        self.best = int(best) if best_score > self.floor else None
