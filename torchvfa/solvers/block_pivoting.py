"""Solving a complementarity problem from a warm start, by block pivoting or else by Lemke's method."""

import torch
from torch import Tensor

from torchvfa.solvers.exchange import Exchange
from torchvfa.solvers.knots import Knot
from torchvfa.solvers.lemke import Lemke, Limits
from torchvfa.solvers.problem import Outcome, Problem, violations
from torchvfa.solvers.solution import Status
from torchvfa.solvers.working_set import WorkingSet, is_small
from torchvfa.solvers.wrappers import Signed, join_signs, split_signs


def solve_by_blocks(problem: Problem, z: Tensor, limits: Limits, *, lemke: bool = True) -> Outcome | None:
    """Go from any z ≥ 0 to a solution: on a working set if the problem is large, and on all of it otherwise.

    It uses block principal pivoting for as long as that converges. After that it switches to Lemke's method, or returns
    None if ``lemke`` is false.
    """
    exchanging = True

    def solve(part: Problem, z: Tensor, limits: Limits) -> Outcome | None:
        nonlocal exchanging
        outcome = exchange_blocks(part, z) if exchanging else None
        exchanging = outcome is not None and outcome.steps <= limits.steps
        return outcome if exchanging else _lemke_from(part, z, part.slack(z), limits) if lemke else None

    if is_small(problem.system):
        return solve(problem, z, limits)
    working, steps, status = WorkingSet(problem, z.nonzero()[:, 0]), 0, Status.SOLVED
    slack, unsolved = problem.slack(z), len(working) > 0
    while status is Status.SOLVED and (working.recruit(working.excess(slack)) or unsolved):  # the set only grows
        if not (outcome := solve(working.problem, z[working.index], limits._replace(steps=limits.steps - steps))):
            return None
        z, steps, status = working.spread(outcome.z), steps + outcome.steps, outcome.status
        slack, unsolved = problem.slack(z), False
    return Outcome(z, slack, steps, status)


def lemke_to_zero(problem: Problem, cover: Tensor, z: Tensor, level: float, limits: Limits) -> Outcome:
    """Lemke's method from z, which solves the problem with offset q + level·cover."""
    lemke = Lemke(problem, cover, Knot.start(problem, cover, z, level), limits)
    for _ in lemke:
        pass
    z = lemke.point()
    return Outcome(z, problem.slack(z), lemke.steps, lemke.status)


def _lemke_from(problem: Problem, z: Tensor, slack: Tensor, limits: Limits) -> Outcome:
    """Warm-start Lemke's method, with a covering vector that makes z a solution at t = 1 with positive slacks."""
    room = 1.5 * (violations(z, slack) / problem.unit).max()
    return lemke_to_zero(problem, torch.where(z > 0, -slack, room * problem.unit), z, 1.0, limits)


def exchange_blocks(problem: Problem, z: Tensor) -> Outcome | None:
    """Block pivoting from z, or None if that does not converge."""
    tolerance = problem.margin[:1, None]
    if isinstance(problem.system, Signed):  # half as many variables, of either sign
        system, k = problem.system.unsigned, len(problem.system) // 2
        exchange = Exchange(
            system, system.vector[None], problem.offset[:k] + system.vector, problem.unit[:k], tolerance
        )
        x = exchange.attempt(join_signs(z))
        end = None if x is None else split_signs(x)
    else:
        end = Exchange(problem.system, -problem.offset[None], None, problem.unit, tolerance).attempt(z)
    if end is None:
        return None
    return Outcome(end, problem.slack(end), int(end.logical_xor(z).count_nonzero()), Status.SOLVED)
