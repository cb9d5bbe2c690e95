"""Recording a path's knots, either on a whole problem or on a working set that is checked against the rest."""

from collections.abc import Callable
from functools import reduce
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.inputs import check_number
from torchvfa.solvers.basis import FREE
from torchvfa.solvers.knots import Knot, tabulate
from torchvfa.solvers.lemke import Lemke, Limits
from torchvfa.solvers.problem import Problem
from torchvfa.solvers.solution import Status
from torchvfa.solvers.working_set import WorkingSet
from torchvfa.solvers.wrappers import join_signs

StopRule = Callable[[Tensor, Tensor], float | None]

_HORIZON = 1024  # the most knots between two checks
_PROBES = 4  # the number of knots that a quick check samples
_FEW = 32  # the most knots that are cheaper to check exactly than by sampling or a bound
_NEARLY = 256  # if a quick check finds no more violators than this, a full check follows at once
_DOUBTS = 1024  # the most variables to add to the working set because a bound cannot rule them out


class Trace(NamedTuple):
    """A path's knots, its exact last point and how it ended. See `Lemke` for ``beyond`` and ``frozen``."""

    knots: list[Knot]
    z: Tensor
    steps: int
    status: Status
    beyond: Knot | None
    frozen: dict[int, int]


def trace_whole(
    problem: Problem,
    cover: Tensor,
    start: Knot,
    limits: Limits,
    stop: StopRule | None = None,
    ceiling: Tensor | None = None,
) -> Trace:
    """Pivot on all variables, to the end or to where ``stop`` says."""
    lemke, knots = Lemke(problem, cover, start, limits, ceiling), [start]
    if stop is None:
        knots += [lemke.knot() for _ in lemke]
    else:
        before = join_signs(start.point(len(cover)))
        for _ in lemke:
            knots.append(lemke.knot())
            after = join_signs(knots[-1].point(len(cover)).add_(lemke.held))
            if (share := stop(before, after)) is not None:
                lemke.back_up(1 - check_number("The share that stop returns", share, 0, 1))
                knots[-1] = lemke.knot()
                break
            before = after
    return Trace(knots, lemke.point() + lemke.held, lemke.steps, lemke.status, lemke.beyond(), lemke.frozen)


def trace_on_working_set(problem: Problem, cover: Tensor, start: Knot, limits: Limits) -> Trace:
    """Follow the path on a working set, add the variables that should have entered, back up to there, and repeat.

    Slacks are linear along a segment, so checking the other variables at the knots is enough.
    """
    z = start.point(len(cover))
    route = _Route(problem, cover, start, z.nonzero()[:, 0])
    route.working.recruit(route.working.excess(problem.slack(z)))
    if not len(route.working):
        return Trace([start, start], z, 0, Status.SOLVED, None, {})
    for _ in range(len(cover) + limits.steps):  # each iteration adds a variable or passes a knot
        lemke, new_knots = route.extend(limits)
        z = route.working.spread(lemke.point())
        if route.check(new_knots, beyond := lemke.beyond()) and lemke.ended:
            break
    index = pad(route.working.index, (0, 1), value=FREE)
    knots = [knot._replace(rows=index[knot.rows]) for knot in route.knots]
    return Trace(
        knots, z, max(len(knots) - 2, 0), lemke.status, beyond and beyond._replace(rows=index[beyond.rows]), {}
    )


class _Route:
    """The knots of a path on a working set. No member of the set should have entered earlier than it does."""

    def __init__(self, problem: Problem, cover: Tensor, start: Knot, support: Tensor) -> None:
        places = (start.rows != FREE).cumsum(0).sub_(1).where(start.rows != FREE, FREE)
        self.working, self.knots = WorkingSet(problem, support), [start._replace(rows=places)]
        self._problem, self._cover = problem, cover
        self._certain = 1  # how many knots are known to be optimal for the variables outside the set too

    def extend(self, limits: Limits) -> tuple[Lemke, list[Knot]]:
        """Continue pivoting from the last knot. Returns the solver and the new knots."""
        working, knots = self.working, self.knots
        limits = limits._replace(steps=limits.steps - max(len(knots) - 2, 0))
        lemke = Lemke(working.problem, self._cover[working.index], knots[-1], limits)
        new_knots = [lemke.knot() for _ in islice(lemke, _HORIZON)]
        if new_knots and len(knots) > 1:
            knots.pop()  # the path has gone on to the end of this knot's segment
            self._certain = min(self._certain, len(knots))
        knots += new_knots
        return lemke, new_knots

    def check(self, new_knots: list[Knot], beyond: Knot | None) -> bool:
        """Whether all knots, and the ray to ``beyond``, are optimal. If not, grow the set and drop the wrong knots."""
        working, ray = self.working, [beyond] if beyond else []
        if len(working) == len(self._cover):
            return True
        unchecked = self.knots[self._certain - 1 :] + ray
        probes = (ray + new_knots[:: -max(len(new_knots) // _PROBES, 1)])[:_PROBES]
        finishing = self._certain > 1 and len(unchecked) <= _FEW
        if probes and not finishing and ((excess := self._excess_at(probes)) > 0).sum() > _NEARLY:
            working.recruit(excess)
            self._drop_violated()
            return False
        doubts = self._bound_on_excess(unchecked)
        recruited = working.recruit(doubts, limit=_DOUBTS)
        if (doubts > 0).sum() <= _DOUBTS:
            self._certain = len(self.knots)
        count = len(self.knots)
        if recruited:
            self._drop_violated()
        return self._certain == count and not (recruited and ray)

    def _drop_violated(self) -> None:
        """Drop the knots from the first at which a newly added variable should be active."""
        (levels, variables, values), working = tabulate(self.knots, len(self.working)), self.working
        part, recruits = working.problem, working.latest
        slack = torch.addr(part.offset[recruits], levels, self._cover[working.index[recruits]])
        slack.addmm_(values, working.block(recruits, variables).T)
        violated = (slack / part.unit[recruits] + part.margin[recruits] < 0).any(1).tolist()
        del self.knots[[*violated, True].index(True, 1) :]
        self._certain = min(self._certain, len(self.knots))

    def _excess_at(self, knots: list[Knot]) -> Tensor:
        """Each outside variable's largest violation at these knots, relative to the worst at the same knot."""
        excess = self.working.excess(self._slacks(*self._tabulate(knots)))
        return excess.div_(excess.amax(1, keepdim=True).abs_().clamp_(1e-100, 1e100)).amax(0)

    def _bound_on_excess(self, knots: list[Knot]) -> Tensor:
        """A bound on each outside variable's largest violation at these knots. It is exact if a sketch is too loose."""
        (levels, support, points), problem = self._tabulate(knots), self._problem
        if len(knots) > _FEW and (sketch := problem.system.sketch(support, points)):
            mix = torch.column_stack([levels, -sketch[2], sketch[0]])
            terms = torch.cat([self._cover[None], problem.system.norms()[None], sketch[1]])
            lowest = reduce(torch.minimum, ((part @ terms).amin(0) for part in mix.split(32)))
            if ((doubts := self.working.excess(lowest.add_(problem.offset))) > 0).sum() <= _DOUBTS:
                return doubts
        parts = zip(levels.split(64), points.split(64), strict=True)
        return self.working.excess(reduce(torch.minimum, (self._slacks(t, support, z).amin(0) for t, z in parts)))

    def _slacks(self, levels: Tensor, support: Tensor, points: Tensor) -> Tensor:
        return self._problem.system.products(support, points).addr_(levels, self._cover).add_(self._problem.offset)

    def _tabulate(self, knots: list[Knot]) -> tuple[Tensor, Tensor, Tensor]:
        levels, places, points = tabulate(knots, len(self.working))
        return levels, self.working.index[places], points
