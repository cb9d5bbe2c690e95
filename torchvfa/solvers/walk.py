"""Pivot selection: Lemke's method, as a walk along straight segments."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.solvers.basis import FREE, Basis
from torchvfa.solvers.problem import Problem, violations
from torchvfa.solvers.solution import Status

_SPARE_SLOTS = 31
_TINY = 1e-300
_NOISE = 0.03  # the rounding error that one step may commit, as a share of the margins
_HOPELESS = 1e-7  # rounding error, in the slacks' units, at which a walk gives up
_REPAIRS = 8
_GOAL = 3e-11  # how far from the problem a walk ends, relative to its scale


class Limits(NamedTuple):
    """The pivots after which a walk fails, and the number of active variables that it stops short of exceeding."""

    steps: int
    active: float = math.inf


class Knot(NamedTuple):
    """The end of a segment: all that a walk needs to go on from there. See `Basis` for the slots and the driver.

    Slot 0 of ``values`` holds t − ``goal``. A walk aims a little above zero, and leaves the rest to one linear solve,
    because at a penalty of zero every slack ties at the end.
    """

    rows: Tensor
    values: Tensor
    driver: int
    goal: float

    @classmethod
    def start(cls, problem: Problem, cover: Tensor, z: Tensor, level: float) -> Self:
        """The knot from which t falls, for a z that solves the problem with offset q + level·cover."""
        support, goal = z.nonzero()[:, 0], min(_GOAL * problem.scale / (float(cover.abs().max()) or 1), level)
        values = pad(z[support], (1, _SPARE_SLOTS))
        values[0] = level - goal
        return cls(pad(support, (1, _SPARE_SLOTS), value=FREE), values, ~0, goal)

    def renumbered(self, support: Tensor) -> Self:
        """A starting knot in a problem whose first variables are its ``support``."""
        return self._replace(rows=pad(torch.arange(len(support), device=support.device), (1, _SPARE_SLOTS), value=FREE))

    def point(self, size: int) -> Tensor:
        """z."""
        return self.values.new_zeros(size + 1).put_(self.rows, self.values, accumulate=True)[:size]


def tabulate(knots: list[Knot]) -> tuple[Tensor, Tensor, Tensor]:
    """The knots' ``(p,)`` levels, the ``(m,)`` variables active at any of them, and their ``(p, m)`` values."""
    rows, values = torch.cat([knot.rows for knot in knots]), torch.cat([knot.values for knot in knots])
    sizes = rows.new_tensor([knot.rows.shape[0] for knot in knots])
    variables, places = rows.unique(return_inverse=True)
    table = values.new_zeros(len(knots), len(variables))
    table[torch.repeat_interleave(sizes), places] = values
    return values[sizes.cumsum(0) - sizes] + knots[0].goal, variables[1:], table[:, 1:]  # the first variable is FREE


class Walk:
    """The solutions of a problem whose offset is q + t·cover, followed from a knot until t is zero.

    Iterating moves to the end of each segment in turn, and pivots on resuming. It reads from the device once a step,
    unless rounding calls for a repair.

    Args:
        problem, cover, start: Where to walk, and from where.
        limits: When to end as ``MAX_STEPS`` or ``STOPPED``.
        ceiling: A variable that reaches its entry here stays there, and its slack is ignored from then on.

    Attributes:
        ended, status: Whether it has ended, and how.
        steps: The pivots so far.
        frozen: Each variable that reached its ceiling, with the number of segments up to there.
        held: z of the frozen variables, which knots leave out.
    """

    def __init__(
        self, problem: Problem, cover: Tensor, start: Knot, limits: Limits, ceiling: Tensor | None = None
    ) -> None:
        self.ended, self.status, self.steps = False, Status.MAX_STEPS, 0
        self.frozen: dict[int, int] = {}
        self.held = torch.zeros_like(cover)
        self._limits, self._goal, self._length = limits, start.goal, 0.0
        self._ceiling = None if ceiling is None else pad(ceiling, (0, 1), value=math.inf)
        self._basis = basis = Basis(problem, cover, start.rows.tolist(), start.driver)
        self._offset = pad(problem.offset.add(cover, alpha=start.goal).div_(problem.unit), (0, 1), value=math.inf)
        self._margin = pad(problem.margin, (0, 1))
        self._noise, self._margin_size = _NOISE, float(problem.margin[0])
        self._report = cover.new_empty(3)
        self._best_ratio, self._best_place, self._error = self._report
        self._place = start.rows.new_empty(())
        slacks = torch.addmv(self._offset + self._margin, basis.columns.T, start.values)
        self._lay_out(slacks.index_fill_(0, basis.rows, math.inf), start.values)

    def __iter__(self) -> Iterator[None]:
        visited: set[int] = set()
        signature = 0  # of the active set: a true path never meets one twice
        while True:
            length, place = self._next_event()
            if place is None:
                return
            self._distances.add_(self._rates, alpha=length)
            self._distances[place], self._length = 0, length
            yield
            signature ^= hash((self._pivot(place), 0))
            if self.ended:
                return
            if signature in visited:
                self._end(Status.INACCURATE)
                return
            visited.add(signature)

    def knot(self) -> Knot:
        """Where the walk is."""
        return Knot(self._basis.rows.clone(), self._values.clone(), self._basis.driver, self._goal)

    def beyond(self) -> Knot | None:
        """If the walk ended on a ray, a point so far along it that whatever could block it has done so."""
        if self.status is not Status.RAY:
            return None
        knot, direction = self.knot(), self._basis.direction
        knot.values.addcmul_(direction, 1e6 / self._basis.columns.abs().amax(1).mul_(direction.abs()).max())
        return knot

    def back_up(self, share: float) -> None:
        """End the walk this share of the last segment before its end."""
        self._values.sub_(self._value_rates, alpha=share * self._length)
        self._end(Status.STOPPED)

    def point(self) -> Tensor:
        """z where the walk ended. After a success it is solved afresh, without margins, if that fits better."""
        basis, size = self._basis, len(self.held)
        if not self.status.ok:
            return self.knot().point(size)
        slots = (basis.rows != FREE).nonzero()[:, 0]
        rows, columns, z = basis.rows[slots], basis.columns[slots], self._values[slots].clamp_min_(0)
        level = -self._goal if self.status is Status.SOLVED else float(self._values[0])
        offset = self._offset.add(basis.columns[0], alpha=level)
        exact = torch.linalg.solve_ex(columns[:, rows].T, offset[rows].neg_()).result
        exact.masked_fill_(exact < 1e-3 * z, 0)  # what only a margin kept above zero
        points = z.new_zeros(2, size + 1)
        points[:, rows] = weights = torch.stack([z, exact])
        old, new = violations(points, torch.addmm(offset, weights, columns)).amax(1).tolist()
        return points[int(new <= old), :size]

    def _next_event(self) -> tuple[float, int | None]:
        """The ratio test: how far to go, and the place of the distance that reaches zero there."""
        basis = self._basis
        for repair in range(_REPAIRS):
            basis.rates(out=self._slack_rates)
            self._value_rates.copy_(basis.direction)
            if self._ceiling is not None:
                torch.neg(basis.direction, out=self._room_rates)
            # The floor keeps a slack at zero from blocking on a rate that is only rounding.
            ratios = self._rates / self._distances.clamp_min_(self._floor)
            torch.min(ratios, 0, out=(self._best_ratio, self._place))
            self._best_place.copy_(self._place)
            errors = self._slack_rates.take(basis.rows)
            torch.linalg.vector_norm(errors, out=self._error)
            ratio, place, error = self._report.tolist()
            if ratio >= 0:
                self._end(Status.RAY)
                return math.inf, None
            drift = error / -ratio
            if drift <= self._noise * self._margin_size:
                return -1 / ratio, int(place)
            if repair == 0:
                basis.refine(errors)
            elif repair == 1:
                basis.refactor()
            elif drift < _HOPELESS:  # a fresh factorisation does no better, so this is the noise to live with
                self._noise = 4 * drift / self._margin_size
                torch.mul(self._margin, self._noise, out=self._floor[: len(self._margin)])
            else:
                break
        self._end(Status.RAY if drift >= 1e-3 else Status.INACCURATE)
        return math.inf, None

    def _pivot(self, place: int) -> int:
        """Change the active set by the event at ``place``, or end. Returns the variable that changed."""
        basis, size = self._basis, len(self._offset)
        entering = place < size
        if place == size:
            return self._end(Status.SOLVED)
        if entering and len(basis) + len(self.frozen) >= self._limits.active:
            return self._end(Status.STOPPED)
        if self.steps >= self._limits.steps:
            return self._end(Status.MAX_STEPS)
        self.steps += 1
        if entering:
            self._enter(place)
            return place
        at_ceiling, slot = divmod(place - size, len(basis.variables))
        if at_ceiling and self._ceiling is not None:
            return size + self._freeze(slot, self._ceiling)
        variable = basis.leave(slot)
        self._distances[variable] = 0
        return variable

    def _enter(self, variable: int) -> None:
        rate = self._rates[variable]
        if not self._basis.free:
            self._basis.grow()
            self._lay_out(self._distances[: len(self._offset)], self._values)
        slot = self._basis.enter(variable, rate)
        self._distances[variable] = math.inf
        if self._ceiling is not None:
            self._room[slot] = self._ceiling[variable]

    def _freeze(self, slot: int, ceiling: Tensor) -> int:
        basis = self._basis
        self._offset.addcmul_(basis.columns[slot], self._values[slot])
        variable = basis.leave(slot)
        twin = (variable + len(self._offset) // 2) % (len(self._offset) - 1)
        self._offset[[variable, twin]] = self._distances[twin] = self._room[slot] = math.inf
        self.held[variable], self._values[slot] = ceiling[variable], 0
        basis.direction.div_(-basis.direction[0])
        basis.driver, self.frozen[variable] = ~0, self.steps
        return variable

    def _end(self, status: Status) -> int:
        self.status, self.ended = status, True
        return FREE

    def _lay_out(self, slacks: Tensor, values: Tensor) -> None:
        """Put all that must stay non-negative in one vector: slacks, then unknowns, then room under the ceilings."""
        values = pad(values, (0, len(self._basis.variables) - len(values)))
        room = values[:0] if self._ceiling is None else self._ceiling[self._basis.rows] - values
        sizes = [len(slacks), len(values), len(room)]
        self._distances = torch.cat([slacks, values, room])
        self._rates = torch.empty_like(self._distances)
        self._floor = pad(self._noise * self._margin, (0, len(values) + len(room)), value=_TINY)
        _, self._values, self._room = self._distances.split_with_sizes(sizes)
        self._slack_rates, self._value_rates, self._room_rates = self._rates.split_with_sizes(sizes)
