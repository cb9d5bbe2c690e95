"""The homotopy: the solutions of b − Ax ∈ penalty·∂‖x‖₁ as the penalty falls."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_vector, check_count, check_number
from torchvfa.solvers.solution import Path, Solution, SolverError, Status
from torchvfa.solvers.system import System, per_feature, with_ridge

StopRule = Callable[[Tensor, Tensor], float | None]


@torch.no_grad()
def homotopy(
    system: System,
    penalty: float,
    *,
    factors: Any = 1.0,
    ridge: Any = 0.0,
    max_features: int | None = None,
    max_steps: int | None = None,
    stop: StopRule | None = None,
    retire_at: Any = None,
) -> Path:
    """Follow the solutions of b − Ax ∈ penalty·∂‖x‖₁ from the largest penalty down to ``penalty``, through any folds.

    Args:
        system: A and b.
        penalty: Where the path ends.
        factors: ``(k,)`` multipliers of each feature's penalty. Zero leaves a feature unpenalised.
        ridge: A number, or ``(k,)``, added to the diagonal of A.
        max_features: End, with status ``STOPPED``, at the penalty where one more feature than this would be active.
        max_steps: Fail after this many changes of the active set.
        stop: Called with x at the two ends of each segment. It returns None to go on, or the share of the segment
            at which to end.
        retire_at: ``(k,)``. A weight that reaches its entry keeps that value for the rest of the path, and is exempt
            from the optimality conditions. Zero entries mean never.
    """
    system = with_ridge(system, ridge)
    penalty, b, k = check_number("penalty", penalty, 0), system.vector, len(system)
    factors = per_feature("factors", factors, system)
    limit = k if max_features is None else check_count("max_features", max_features, 0)
    retire_at = torch.zeros_like(b) if retire_at is None else as_vector("retire_at", retire_at, length=k, dtype=b.dtype)
    x, signs, index = _unpenalised_fit(system, factors), torch.zeros_like(b), torch.arange(k, device=b.device)
    retired, blocked = torch.zeros_like(b, dtype=torch.bool), torch.zeros_like(b, dtype=torch.bool)
    level, status, steps = max(max_penalty(system, factors=factors), penalty), Status.MAX_STEPS, 0
    active, correlation, way = x.nonzero()[:, 0].tolist(), system.correlation(x), 1
    columns, delta, drift = system.columns(index[active]), torch.zeros_like(b), torch.zeros_like(b)
    levels, knots = [level], [x]
    for _ in range(max_steps or 50 * k + 100):
        up, down = way * factors - drift, way * factors + drift
        lengths = torch.stack(
            [
                (level * factors - correlation) / up,
                (level * factors + correlation) / down,
                -x / delta,
                (retire_at - x) / delta,
            ]
        )
        free = (signs == 0) & ~retired & ~blocked & (factors > 0)
        possible = torch.stack(
            [
                free & (up > 1e-9 * factors),
                free & (down > 1e-9 * factors),
                signs * delta < 0,
                (signs * delta > 0) & (signs * retire_at > 0),
            ]
        )
        length, event = lengths.clamp_min(0).where(possible, math.inf).view(-1).min(0)
        step, (kind, j) = min(float(length), level - penalty if way > 0 else math.inf), divmod(int(event), k)
        if step == math.inf:
            status = Status.RAY
            break
        share = stop(x, x + step * delta) if stop and step > 0 else None
        done = way > 0 and step >= level - penalty - 1e-13 * levels[0]
        step *= 1 if share is None else share
        x, correlation, level = x + step * delta, correlation - step * drift, level - way * step
        level = penalty if done and share is None else level
        if step > 0:
            levels, knots = [*levels, level], [*knots, x]
        if done or share is not None or (kind < 2 and len(active) >= limit):
            status = Status.SOLVED if done and share is None else Status.STOPPED
            break
        sign = 1 - 2 * kind if kind < 2 else float(signs[j])
        if kind < 2:
            grown = torch.cat([columns, system.columns(index[j : j + 1])], 1)
            if torch.linalg.cond(grown[[*active, j]]) > 1e11:
                blocked[j] = True
                continue
            active, columns, signs[j] = [*active, j], grown, sign
        else:
            columns = columns[:, [i for i, feature in enumerate(active) if feature != j]]
            active.remove(j)
            signs[j], x[j], retired[j] = 0, retire_at[j] if kind == 3 else 0, kind == 3
            blocked[:] = False
        steps, delta = steps + 1, torch.zeros_like(b)
        delta[active] = torch.linalg.solve(columns[active], (signs * factors)[active])
        drift = columns @ delta[active]
        if not system.symmetric:
            way = 1 if (sign * delta[j] if kind < 2 else sign * drift[j] - factors[j]) >= 0 else -1
            delta, drift = way * delta, way * drift
    correlation, bound = system.correlation(x), level * factors
    violation = torch.where(x != 0, (correlation - bound * x.sign()).abs(), (correlation.abs() - bound).clamp_min(0))
    residual = float(violation.masked_fill(retired, 0).max()) / (float(b.abs().max()) or 1)
    weights = torch.stack(knots)
    features = weights.any(0).nonzero()[:, 0]
    status = status if residual < 1e-5 else Status.INACCURATE
    solution = Path(x, steps, residual, status, level, b.new_tensor(levels), features, weights[:, features])
    if solution.status not in (Status.SOLVED, Status.STOPPED):
        raise SolverError(solution)
    return solution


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
    """Solve b − Ax ∈ penalty·∂‖x‖₁ at one penalty, by the fastest route.

    Args:
        start: The ``x`` of an earlier solution, of any system with the same features and at any penalty.
        system, penalty, factors, ridge, max_features, max_steps: As for `homotopy`.
    """
    if start is not None:
        as_vector("start", start, length=len(system))
    return homotopy(system, penalty, factors=factors, ridge=ridge, max_features=max_features, max_steps=max_steps)


def lasso(X: Any, y: Any, alpha: float) -> Tensor:
    """The w that minimises ‖y − Xw‖²/2n + alpha·‖w‖₁: the ``coef_`` of scikit-learn's ``Lasso``, with no intercept."""
    return complementary(System.regression(X, y), check_number("alpha", alpha, 0)).x


def max_penalty(system: System, *, factors: Any = 1.0, ridge: Any = 0.0) -> float:
    """The penalty at which the path starts: from there up, no penalised feature is active."""
    system = with_ridge(system, ridge)
    factors = per_feature("factors", factors, system)
    return float((system.correlation(_unpenalised_fit(system, factors)).abs() / factors).where(factors > 0, 0).max())


def _unpenalised_fit(system: System, factors: Tensor) -> Tensor:
    x, free = torch.zeros_like(system.vector), (factors == 0).nonzero()[:, 0]
    if len(free):
        x[free] = torch.linalg.pinv(system.block(free, free)) @ system.vector[free]
    return x
