"""The L1-regularised fixed point at one penalty, and the general linear complementarity problem."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_vector
from torchvfa.solvers.block_pivoting import lemke_to_zero, solve_by_blocks
from torchvfa.solvers.gradients import capped_l1_gradient, l1_gradient, lcp_gradient, needs_gradient
from torchvfa.solvers.lemke import Limits
from torchvfa.solvers.path import L1Options, follow_path
from torchvfa.solvers.problem import MARGINS, Outcome, Problem, step_limit
from torchvfa.solvers.solution import Solution, Status, deliver
from torchvfa.solvers.system import System
from torchvfa.solvers.wrappers import join_signs, split_signs


def complementary(
    system: System,
    penalty: float,
    *,
    start: Any = None,
    factors: Any = 1.0,
    ridge: Any = 0.0,
    max_features: int | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Solve b − Ax ∈ penalty·∂‖x‖₁ at one penalty, which is usually faster than following the path to it.

    ``x`` is differentiable in the system's tensors, ``penalty``, ``factors`` and ``ridge``.

    Args:
        start: A warm start: the ``x`` of any system with the same features, at any penalty.
        max_features: If the solution has more features than this, return the end of `homotopy` with the same cap.
        system, penalty, factors, ridge, max_steps: As for `homotopy`.
    """
    with torch.inference_mode():
        options = L1Options.check(system, penalty, factors, ridge, max_features, max_steps)
        solution = _complementary(options, _start(start, system))
    solution = deliver(solution)
    if not needs_gradient(system, penalty, factors, ridge):
        return solution
    if solution.status is Status.SOLVED:
        return replace(solution, x=l1_gradient(system, solution.x, penalty, factors, ridge))
    return replace(solution, x=capped_l1_gradient(system, solution.x, factors, ridge))


def lcp(matrix: Any, vector: Any, *, start: Any = None, max_steps: int | None = None) -> Solution:
    """Solve a linear complementarity problem: find x ≥ 0 with Mx + q ≥ 0 and xᵀ(Mx + q) = 0.

    It finds a solution whenever M is a P-matrix, and whenever there is one and M is positive semidefinite.
    ``x`` is differentiable in M and q.

    Args:
        matrix, vector: M, ``(k, k)``, and q, ``(k,)``.
        start: A warm start: the ``x`` of an earlier solution.
        max_steps: The most pivots in one attempt. It makes up to three attempts.
    """
    system, steps = System(matrix, as_vector("vector", vector)), 0
    with torch.inference_mode():
        for problem, outcome in _lcp_attempts(system, _start(start, system), Limits(step_limit(max_steps, system))):
            (residual, status), steps = problem.judge(outcome), steps + outcome.steps
            if status.ok:
                break
    solution = deliver(Solution(outcome.z, steps, residual, status, 0.0))
    return replace(solution, x=lcp_gradient(system, solution.x)) if needs_gradient(system) else solution


def _start(start: Any, system: System) -> Tensor:
    if start is None:
        return torch.zeros_like(system.vector)
    return as_vector("start", start, length=len(system), dtype=torch.float64, device=system.vector.device).detach()


def _complementary(options: L1Options, start: Tensor) -> Solution:
    """Try block pivoting, then the path, and for degenerate systems Lemke's method with other covering vectors."""
    problem, limits, steps = options.problem(MARGINS[0]), options.limits, 0

    def certified(outcome: Outcome) -> Solution | None:
        nonlocal steps
        (residual, status), steps = problem.judge(outcome), steps + outcome.steps
        found = status is Status.SOLVED and outcome.z.count_nonzero() <= limits.active
        return Solution(join_signs(outcome.z), steps, residual, status, options.penalty) if found else None

    # Block pivoting may pass through more features than its answer has. If A is not symmetric, its fallback to Lemke's
    # method may wander, so that gets only as many steps as the path is likely to take, and none from a cold start.
    symmetric, known = options.system.symmetric, int(start.count_nonzero())
    budget = Limits(min(limits.steps, 50 + 4 * known) if known and not symmetric else limits.steps, 2 * limits.active)
    direct = solve_by_blocks(problem, split_signs(start), budget, lemke=symmetric or known > 0)
    if direct and (solution := certified(direct)):
        return solution
    path = follow_path(options)
    steps += path.steps
    if path.status not in (Status.SOLVED, Status.STOPPED, Status.MAX_STEPS):
        for cover in torch.ones_like(problem.unit), problem.unit:
            if solution := certified(_lemke(problem, cover, limits)):
                return solution
    return Solution(path.x, steps, path.residual, path.status, path.penalty)


def _lcp_attempts(system: System, start: Tensor, limits: Limits) -> Iterator[tuple[Problem, Outcome]]:
    """Block pivoting, and then Lemke's method with two covering vectors. Either may succeed where the other fails."""
    q = system.vector
    norms = system.columns(torch.arange(len(q), device=q.device)).abs_().amax(1)
    problem = Problem.of(system, q, norms, MARGINS[0])
    if direct := solve_by_blocks(problem, start.clamp_min(0), limits):
        yield problem, direct
    yield problem, _lemke(problem, torch.ones_like(q), limits)
    problem = Problem.of(system, q, norms, MARGINS[1])
    yield problem, _lemke(problem, problem.unit, limits)


def _lemke(problem: Problem, cover: Tensor, limits: Limits) -> Outcome:
    """Lemke's method from z = 0, which is a solution once enough of a positive ``cover`` is added to the offset."""
    level = max(float((-problem.offset / cover).max()), 0)
    return lemke_to_zero(problem, cover, torch.zeros_like(cover), level, limits)
