"""The homotopy: the solutions of b − Ax ∈ penalty·∂‖x‖₁ as the penalty falls."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_tensor, as_vector, check_number
from torchvfa.solvers.solution import Solution, SolverError, Status
from torchvfa.solvers.system import System

StopRule = Callable[[Tensor, Tensor], float | None]


@torch.no_grad()
def homotopy(
    system: System, penalty: float, *, factors: Any = None, stop: StopRule | None = None, retire_at: Any = None
) -> Solution:
    """Follow the path from x = 0 down to ``penalty``.

    Args:
        system: A and b.
        penalty: Where the path ends.
        factors: ``(k,)`` multipliers of each feature's penalty.
        stop: Called with x at the two ends of each segment. It returns None to go on, or the share of the segment
            at which to end.
        retire_at: ``(k,)``. A weight that reaches its entry keeps that value for the rest of the path, and is exempt
            from the optimality conditions. Zero entries mean never.
    """
    penalty, b, k = check_number("penalty", penalty, 0), system.vector, len(system)
    factors = torch.ones_like(b) if factors is None else as_vector("factors", factors, length=k, dtype=b.dtype)
    retire_at = torch.zeros_like(b) if retire_at is None else as_tensor("retire_at", retire_at, dtype=b.dtype)
    x, signs, correlation = torch.zeros_like(b), torch.zeros_like(b), b.clone()
    retired, blocked = torch.zeros_like(b, dtype=torch.bool), torch.zeros_like(b, dtype=torch.bool)
    level, status, steps = max(float((b.abs() / factors).max()), penalty), Status.MAX_STEPS, 0
    active: list[int] = []
    columns, delta, drift = b.new_zeros(k, 0), torch.zeros_like(b), torch.zeros_like(b)
    for _ in range(50 * k + 100):
        lengths = torch.stack(
            [
                (level * factors - correlation) / (factors - drift),
                (level * factors + correlation) / (factors + drift),
                -x / delta,
                (retire_at - x) / delta,
            ]
        )
        free = (signs == 0) & ~retired & ~blocked
        possible = torch.stack(
            [
                free & (factors - drift > 1e-9 * factors),
                free & (factors + drift > 1e-9 * factors),
                signs * delta < 0,
                (signs * delta > 0) & (signs * retire_at > 0),
            ]
        )
        length, event = lengths.clamp_min(0).where(possible, math.inf).view(-1).min(0)
        step, (kind, j) = min(float(length), level - penalty), divmod(int(event), k)
        share = stop(x, x + step * delta) if stop and step > 0 else None
        done = share is not None or step == level - penalty
        step *= 1 if share is None else share
        x, correlation, level = x + step * delta, correlation - step * drift, level - step
        if done:
            status = Status.SOLVED if share is None else Status.STOPPED
            break
        if kind < 2:
            grown = torch.cat([columns, system.columns([j])], 1)
            if torch.linalg.cond(grown[[*active, j]]) > 1e11:
                blocked[j] = True
                continue
            active, columns, signs[j] = [*active, j], grown, 1 - 2 * kind
        else:
            columns = columns[:, [i for i, feature in enumerate(active) if feature != j]]
            active.remove(j)
            signs[j], x[j], retired[j] = 0, retire_at[j] if kind == 3 else 0, kind == 3
            blocked[:] = False
        steps, delta = steps + 1, torch.zeros_like(b)
        delta[active] = torch.linalg.solve(columns[active], (signs * factors)[active])
        drift = columns @ delta[active]
    correlation, bound = system.correlation(x), level * factors
    violation = torch.where(x != 0, (correlation - bound * x.sign()).abs(), (correlation.abs() - bound).clamp_min(0))
    residual = float(violation.masked_fill(retired, 0).max()) / (float(b.abs().max()) or 1)
    solution = Solution(x, steps, residual, status if residual < 1e-5 else Status.INACCURATE, level)
    if solution.status not in (Status.SOLVED, Status.STOPPED):
        raise SolverError(solution)
    return solution
