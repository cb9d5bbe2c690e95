"""Knots: the points of a piecewise-linear path at which the active set changes."""

from typing import NamedTuple, Self

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchvfa.solvers.basis import FREE
from torchvfa.solvers.problem import Problem

_SPARE_SLOTS = 31
_GOAL = 3e-11  # how far from the problem Lemke's method ends, relative to its scale


class Knot(NamedTuple):
    """The end of a segment: all that `Lemke` needs to restart there. See `ActiveBasis` for the slots and the driver.

    Slot 0 of ``values`` holds t − ``goal``. Lemke's method stops at a ``goal`` slightly above zero, and one linear
    solve covers the rest, because at a penalty of zero all slacks reach zero together.
    """

    rows: Tensor
    values: Tensor
    driver: int
    goal: float

    @classmethod
    def start(cls, problem: Problem, cover: Tensor, z: Tensor, level: float) -> Self:
        """The knot from which t falls, for a z that solves the problem with offset q + level·cover."""
        support, goal = z.nonzero(), min(_GOAL * problem.scale / (float(cover.abs().max()) or 1), level)
        end = 1 + support.shape[0]
        rows, values = support.new_full((end + _SPARE_SLOTS,), FREE), z.new_zeros(end + _SPARE_SLOTS)
        values[0] = level - goal
        if end > 1:
            rows[1:end], values[1:end] = support[:, 0], z[support[:, 0]]
        return cls(rows, values, ~0, goal)

    def point(self, size: int) -> Tensor:
        """The ``(size,)`` variables z at this knot."""
        return self.values.new_zeros(size + 1).put_(self.rows, self.values, accumulate=True)[:size]


def tabulate(knots: list[Knot], size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The knots' ``(p,)`` levels, the ``(m,)`` variables of ``size`` that are active at any, and ``(p, m)`` values."""
    rows = pad_sequence([knot.rows for knot in knots], batch_first=True, padding_value=FREE)
    values = pad_sequence([knot.values for knot in knots], batch_first=True)
    seen = rows.new_zeros(size + 1).index_fill_(0, rows.view(-1), 1)
    variables = seen.nonzero()[:-1, 0]  # the last is FREE
    table = values.new_zeros(len(knots), variables.shape[0] + 2).scatter_(1, seen.cumsum_(0).take(rows), values)
    return values[:, 0] + knots[0].goal, variables, table[:, 1:-1]
