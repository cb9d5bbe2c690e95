"""Lemke's method, which follows a piecewise-linear path of solutions by pivoting."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.solvers.basis import FREE, ActiveBasis
from torchvfa.solvers.knots import Knot
from torchvfa.solvers.problem import Problem, violations
from torchvfa.solvers.solution import Status

_TINY = 1e-300
_NOISE = 0.03  # the rounding error allowed in one step, as a fraction of the margins
_HOPELESS = 1e-7  # rounding error, relative to the slacks' scale, at which the method gives up
_REPAIRS = 8


class Limits(NamedTuple):
    """The most pivots, after which a solve fails, and the most active variables, at which it stops early."""

    steps: int
    active: float = math.inf


class Lemke:
    """The solutions of a problem whose offset is q + t·cover, followed from a knot until t is zero.

    Each step of the iterator moves to the end of a segment, and the pivot there happens when iteration resumes. It
    synchronises with the device once per step, or more often if it has to repair rounding error.

    Args:
        problem, cover, start: The problem, the covering vector and the first knot.
        limits: When to end as ``MAX_STEPS`` or ``STOPPED``.
        ceiling: An upper bound for each variable. One that reaches its bound is frozen there, and its slack is ignored.

    Attributes:
        ended, status: Whether it has ended, and how.
        steps: The number of pivots so far.
        frozen: Each frozen variable, with the number of segments before it was frozen.
        held: The values of the frozen variables, which knots leave out.
    """

    def __init__(
        self, problem: Problem, cover: Tensor, start: Knot, limits: Limits, ceiling: Tensor | None = None
    ) -> None:
        self.ended, self.status, self.steps = False, Status.MAX_STEPS, 0
        self.frozen: dict[int, int] = {}
        self.held, self._size = torch.zeros_like(cover), cover.shape[0]
        self._problem, self._limits, self._goal = problem, limits, start.goal
        self._ceiling = None if ceiling is None else pad(ceiling, (0, 1), value=math.inf)
        self._basis = basis = ActiveBasis(problem, cover, start.rows, start.driver)
        self._offset, margins = problem.offset.add(cover, alpha=start.goal), problem.margin * problem.unit
        slacks = torch.addmv(self._offset + margins, basis.columns.T[:-1], start.values)
        if basis.active:
            slacks[basis.rows[basis.slots()]] = 0
        self._noise = margins.mul_(_NOISE)
        self._lay_out(slacks, start.values)

    def __iter__(self) -> Iterator[None]:
        visited: set[int] = set()
        signature = 0  # of the active set: a true path never meets one twice
        while not self.ended and (place := self._next_event()) != FREE:
            self._speed = self._speeds[place]
            self._distances.addcdiv_(self._rates, self._speed, value=-1)
            if place > self._size:
                self._distances[place] = 0
            yield
            if self.ended:
                return
            signature ^= hash((self._pivot(place), 0))
            if signature in visited and not self.ended:
                self._end(Status.INACCURATE)
            visited.add(signature)

    def knot(self) -> Knot:
        """The current point."""
        return Knot(self._basis.rows.clone(), self._values.clone(), self._basis.driver, self._goal)

    def beyond(self) -> Knot | None:
        """If the path ended on a ray, a point so far along it that any variable that could block it has done so."""
        if self.status is not Status.RAY:
            return None
        knot, direction = self.knot(), self._basis.direction
        effects = (self._basis.columns[:, :-1] / self._problem.unit).abs_().amax(1)
        knot.values.addcmul_(direction, 1e6 / effects.mul_(direction.abs()).max())
        return knot

    def back_up(self, share: float) -> None:
        """Step back by the fraction ``share`` of the last segment, and end the path there."""
        self._values.addcdiv_(self._basis.direction, self._speed, value=share)
        self._end(Status.STOPPED)

    def point(self) -> Tensor:
        """z where the path ended. After a success it is re-solved without margins, if that lowers the residual."""
        basis, unit = self._basis, self._problem.unit
        if not self.status.ok:
            return self.knot().point(self._size)
        slots, matrix = basis.slots(), basis.columns[:, :-1]
        rows, z = basis.rows.take(slots), self._values.take(slots).clamp_min_(0)
        level = -self._goal if self.status is Status.SOLVED else float(self._values[0])
        offset, columns = self._offset.add(matrix[0], alpha=level).div_(unit), matrix.index_select(0, slots).div_(unit)
        exact = torch.linalg.solve_ex(columns.index_select(1, rows).T, offset.take(rows).neg_()).result
        weights = torch.stack([z, exact.masked_fill_(exact < 1e-3 * z, 0)])  # what only a margin kept above zero
        points = z.new_zeros(2, self._size).index_copy_(1, rows, weights)
        old, new = violations(points, torch.addmm(offset, weights, columns)).amax(1).tolist()
        return points[int(new <= old)]

    def _next_event(self) -> int:
        """The ratio test: the index of the quantity that reaches zero first, or FREE if the path ends here.

        Distances to zero are floored at the rounding error allowed in one step. So a slack at zero does not block on a
        rate that is only rounding error. An active slack, which should not move, blocks if its error is too large.
        """
        basis = self._basis
        for repair in range(_REPAIRS):
            basis.rates(out=self._slack_rates)
            if self._ceiling is not None:
                torch.neg(basis.direction, out=self._room_rates)
            place = int(torch.div(self._rates, self._distances.clamp_min_(self._floor), out=self._speeds).argmin())
            if place == self._horizon:
                return self._end(Status.RAY)
            if place not in basis.active:
                return place
            if repair == 0:
                basis.refine()
            elif repair == 1:
                basis.refactor()
            elif (drift := self._drift()) < _HOPELESS:  # a fresh factorisation is no better, so accept this error
                self._noise = self._problem.margin * self._problem.unit * (4 * drift / self._problem.margin.min())
                self._floor[: self._size] = self._noise
            else:  # if t is rising, the next event is so far off that it is only rounding
                return self._end(Status.RAY if drift >= 1e-3 or basis.direction[0] > 0 else Status.INACCURATE)
        return self._end(Status.INACCURATE)

    def _drift(self) -> float:
        """How far an active slack would drift before the next real event, relative to its scale."""
        rows = self._basis.rows[self._basis.slots()]
        error = (self._slack_rates[rows] / self._problem.unit[rows]).abs_().max()
        return float(error / -self._speeds.index_fill_(0, rows, 0).min())

    def _pivot(self, place: int) -> int:
        """Change the active set by the event at ``place``, or end. Returns the variable that changed."""
        basis, size = self._basis, self._size + 1
        entering = place < size
        if place == size:
            return self._end(Status.SOLVED)
        if entering and len(basis.active) + len(self.frozen) >= self._limits.active:
            return self._end(Status.STOPPED)
        if self.steps >= self._limits.steps:
            return self._end(Status.MAX_STEPS)
        self.steps += 1
        if entering:
            return self._enter(place)
        at_ceiling, slot = divmod(place - size, len(basis.variables))
        return (
            size + self._freeze(slot, self._ceiling) if at_ceiling and self._ceiling is not None else basis.leave(slot)
        )

    def _enter(self, variable: int) -> int:
        rate = self._rates[variable]
        self._problem.system.expect(variable, self._slack_speeds)
        if not self._basis.free:
            self._basis.grow()
            self._lay_out(self._distances[: self._size], self._values)
        slot = self._basis.enter(variable, rate)
        if self._ceiling is not None:
            self._room[slot] = self._ceiling[variable]
        return variable

    def _freeze(self, slot: int, ceiling: Tensor) -> int:
        basis, half = self._basis, self._size // 2
        self._offset.addcmul_(basis.columns[slot, :-1], self._values[slot])
        variable = basis.leave(slot)
        both_signs = slice(variable % half, self._size, half)
        self._offset[both_signs] = self._distances[both_signs] = self._room[slot] = math.inf
        self.held[variable], self._values[slot] = ceiling[variable], 0
        basis.direction.div_(-basis.direction[0])
        basis.driver, self.frozen[variable] = ~0, self.steps
        return variable

    def _end(self, status: Status) -> int:
        self.status, self.ended = status, True
        return FREE

    def _lay_out(self, slacks: Tensor, values: Tensor) -> None:
        """Pack all that must stay non-negative into one vector, so that the ratio test is a single operation.

        That is the slacks, the unknowns, their distances to the ceilings, and a distant horizon that detects a ray.
        """
        basis, size, slots = self._basis, self._size, len(self._basis.variables)
        sizes = [size + 1, slots, 0 if self._ceiling is None else slots, 1]
        self._horizon = sum(sizes) - 1
        self._distances, self._rates, self._speeds, self._floor = slacks.new_zeros(4, self._horizon + 1).unbind()
        _, self._values, self._room, horizon = self._distances.split_with_sizes(sizes)
        self._slack_rates, direction, self._room_rates, approach = self._rates.split_with_sizes(sizes)
        self._distances[:size], self._values[: values.shape[0]] = slacks, values
        self._floor.fill_(_TINY)[:size] = self._noise
        self._slack_speeds, basis.direction = self._speeds[:size], direction.copy_(basis.direction)
        horizon.fill_(1 / _TINY)
        approach.fill_(-1)
        if self._ceiling is not None:
            torch.sub(self._ceiling.take(basis.rows), self._values, out=self._room)
