"""Solving a problem at one point, from a guess."""

import math

import torch
from torch import Tensor

from torchvfa.solvers.knots import Knot
from torchvfa.solvers.problem import Outcome, Problem, violations
from torchvfa.solvers.solution import Status
from torchvfa.solvers.walk import Limits, Walk
from torchvfa.solvers.working_set import WorkingSet, is_small

_EXCHANGES = 30
_PATIENCE = 3
_FIRST_GUESS = 16  # active variables; each later guess may double them


def settle(problem: Problem, z: Tensor, limits: Limits) -> Outcome:
    """Go from any z ≥ 0 to a solution: on a working set if the problem is large, and on all of it otherwise."""
    if is_small(problem.system):
        return _settle_whole(problem, z, limits)
    working, steps, status = WorkingSet(problem, z.nonzero()[:, 0]), 0, Status.SOLVED
    slack, unsettled = problem.slack(z), len(working) > 0
    while status is Status.SOLVED and (working.recruit(working.excess(slack)) or unsettled):  # the set only grows
        outcome = _settle_whole(working.problem, z[working.index], limits._replace(steps=limits.steps - steps))
        z, steps, status = working.spread(outcome.z), steps + outcome.steps, outcome.status
        slack, unsettled = problem.slack(z), False
    return Outcome(z, slack, steps, status)


def walk_to_zero(problem: Problem, cover: Tensor, z: Tensor, level: float, limits: Limits) -> Outcome:
    """Walk to a solution from z, which solves the problem with offset q + level·cover."""
    walk = Walk(problem, cover, Knot.start(problem, cover, z, level), limits)
    for _ in walk:
        pass
    z = walk.point()
    return Outcome(z, problem.slack(z), walk.steps, walk.status)


def _settle_whole(problem: Problem, z: Tensor, limits: Limits) -> Outcome:
    slack = problem.slack(z)
    outcome = _exchange_blocks(problem, z, slack)
    if outcome is not None and outcome.steps <= limits.steps:
        return outcome
    # Shift the offset so that z is a solution, with room to spare for the inactive variables, then shift it back.
    room = 1.5 * (violations(z, slack) / problem.unit).max()
    cover = torch.where(z > 0, -slack, room * problem.unit)
    return walk_to_zero(problem, cover, z, 1.0, limits)


def _exchange_blocks(problem: Problem, z: Tensor, slack: Tensor) -> Outcome | None:
    """Guess the active set, solve on it, and exchange many wrong guesses at once. None if that does not converge.

    It takes a few factorisations where a walk takes hundreds of pivots, but only on a well-conditioned problem.
    """
    active = first = z > 0
    fewest, patience = math.inf, _PATIENCE
    for _ in range(_EXCHANGES):
        index = active.nonzero()[:, 0]
        if len(index):
            weights = _solve(problem.system.block(index, index), -problem.offset[index])
            if weights is None:
                return None
            z = torch.zeros_like(z).index_copy_(0, index, weights)
            slack = problem.slack(z)
        excess = (slack / -problem.unit).sub_(problem.margin).masked_fill_(active, 0)
        kept = active & (z > 0)
        wrong = int(((excess > 0) | (active ^ kept)).sum())
        if not wrong:
            accurate = (violations(z, slack) <= problem.margin * problem.unit).all()
            return Outcome(z, slack, int((active ^ first).sum()), Status.SOLVED) if accurate else None
        fewest, patience = min(fewest, wrong), _PATIENCE if wrong < fewest else patience - 1
        worst = excess.topk(min(max(_FIRST_GUESS, len(index)), len(z)))
        active = kept.index_put_((worst.indices,), worst.values > 0, accumulate=True)
        if not (patience and active.any()):
            break
    return None


def _solve(matrix: Tensor, vector: Tensor) -> Tensor | None:
    """The solution, with zero for what is only rounding. None if the matrix is nearly singular."""
    scale = matrix.diagonal().abs().rsqrt_()
    factors, pivots, _ = torch.linalg.lu_factor_ex((matrix * scale).mul_(scale[:, None]))
    if not factors.diagonal().abs().min() > 1e-9:
        return None
    scaled = torch.linalg.lu_solve(factors, pivots, (vector * scale)[:, None])[:, 0]
    return scaled.where(scaled.abs() > 1e-14 * scaled.abs().max(), 0).mul_(scale)
