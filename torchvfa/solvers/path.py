"""The regularisation path: the solutions of b − Ax ∈ penalty·∂‖x‖₁ as the penalty falls."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.inputs import as_vector, check_callable, check_count, check_number
from torchvfa.solvers.basis import FREE
from torchvfa.solvers.block_pivoting import solve_by_blocks
from torchvfa.solvers.knots import Knot, tabulate
from torchvfa.solvers.lemke import Limits
from torchvfa.solvers.path_following import StopRule, Trace, trace_on_working_set, trace_whole
from torchvfa.solvers.problem import MARGINS, TOLERANCE, Outcome, Problem, step_limit, violations
from torchvfa.solvers.pursuit import select
from torchvfa.solvers.solution import Path, Status, deliver
from torchvfa.solvers.system import System
from torchvfa.solvers.working_set import is_small
from torchvfa.solvers.wrappers import Cached, Signed, join_signs, per_feature, split_signs, with_ridge

_WORTH_KEEPING = 100_000  # the `column_cost` from which computed columns are cached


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
    """Follow the solutions of b − Ax ∈ penalty·∂‖x‖₁ from the largest useful penalty down to ``penalty``.

    For a regression this is the LASSO path, and for `System.td` that of LARS-TD. If A is not a P-matrix, the penalty
    may rise along part of the path.

    Args:
        system: A and b.
        penalty: Where the path ends.
        factors: ``(k,)`` multipliers of each feature's penalty. Zero leaves a feature unpenalised.
        ridge: A number, or ``(k,)``, added to the diagonal of A.
        max_features: End, with status ``STOPPED``, at the penalty where one more feature than this would be active.
        max_steps: Fail after this many changes of the active set.
        stop: Called with x at the two ends of each segment. It returns None to continue, or the fraction of the
            segment at which to end.
        retire_at: ``(k,)``. A weight that reaches its entry keeps that value for the rest of the path, and is exempt
            from the optimality conditions. Zero entries mean never.
    """
    with torch.inference_mode():
        options = L1Options.check(system, penalty, factors, ridge, max_features, max_steps)
        if retire_at is not None:
            device = system.vector.device
            retire_at = as_vector("retire_at", retire_at, length=len(system), dtype=torch.float64, device=device)
        path = follow_path(options, stop if stop is None else check_callable("stop", stop), retire_at)
    return deliver(path)


@torch.inference_mode()
def max_penalty(system: System, *, factors: Any = 1.0, ridge: Any = 0.0) -> float:
    """The penalty at which the path starts. At or above it, every penalised weight is zero."""
    return L1Options.check(system, 0, factors, ridge, None, None).origin()[1]


@dataclass(frozen=True)
class L1Options:
    """The checked arguments that the L1 solvers share. The ridge term is part of ``system``."""

    system: System
    penalty: float
    factors: Tensor
    limits: Limits

    @classmethod
    def check(cls, system: System, penalty: Any, factors: Any, ridge: Any, max_features: Any, max_steps: Any) -> Self:
        system = with_ridge(system, ridge)
        if system.vector.ndim != 1:
            count = system.vector.shape[1]
            raise ValueError(f"Only omp takes several targets in a system, and this has {count}. Use lasso for many.")
        return cls(
            system,
            check_number("penalty", penalty, 0),
            per_feature("factors", factors, system),
            Limits(
                step_limit(max_steps, system),
                math.inf if max_features is None else check_count("max_features", max_features, 0),
            ),
        )

    @cached_property
    def signed(self) -> Signed:
        """The system in non-negative variables. All attempts share it, and so its cache of columns."""
        signed = Signed(self.system)
        return Signed(Cached(self.system)) if is_small(signed) and signed.column_cost > _WORTH_KEEPING else signed

    def problem(self, margin: float) -> Problem:
        """The problem at ``penalty``."""
        return Problem.l1(self.signed, self.penalty * self.factors, margin)

    def origin(self) -> tuple[Tensor, float]:
        """Where the path starts: the fit of the unpenalised features, and the least penalty that keeps out the rest."""
        system, free = self.system, (self.factors == 0).nonzero()[:, 0]
        x, correlation = torch.zeros_like(system.vector), system.vector
        if len(free):
            x[free] = select(System(system.block(free, free), system.vector[free])).x
            correlation = system.correlation(x)
            if correlation[free].abs().max() > TOLERANCE * system.vector.abs().max():
                return x, math.inf
            correlation.index_fill_(0, free, 0)
        return x, float((correlation / self.factors).nan_to_num_(0).abs_().max())


def follow_path(options: L1Options, stop: StopRule | None = None, retire_at: Tensor | None = None) -> Path:
    """The path, or as much of it as was found. If rounding exceeds the margins, it retries with wider ones."""
    (x, top), cover = options.origin(), torch.cat([options.factors] * 2)
    if top == math.inf:
        features = x.nonzero()[:, 0]
        return Path(x, 0, math.inf, Status.SINGULAR, top, x.new_tensor([top]), features, x[None, features])
    ceiling = None if retire_at is None else torch.threshold(split_signs(retire_at), 0, math.inf)
    for margin in MARGINS:
        problem = options.problem(margin)
        start = Knot.start(problem, cover, split_signs(x), max(top - options.penalty, 0))
        if stop is not None or ceiling is not None:
            trace = trace_whole(problem, cover, start, options.limits, stop, ceiling)
        else:
            trace = _trace_through_rays(problem, cover, start, options.limits)
            if trace.status is Status.SOLVED and options.penalty < 1e3 * start.goal:
                trace = _admit_faint_features(trace, problem, options.limits)
        path = _as_path(trace, problem, cover, options.penalty)
        if path.status.ok or path.status is Status.MAX_STEPS:
            break
    if path.status.ok:
        return path
    finite = path.penalties.isfinite() & path.weights.isfinite().all(1)  # a pivot on a singular block leaves NaN
    return replace(path, penalties=path.penalties[finite], weights=path.weights[finite])


def _trace_through_rays(problem: Problem, cover: Tensor, start: Knot, limits: Limits) -> Trace:
    """The path. If it leaves along a ray towards an infinite penalty, it continues from that ray's mirror image.

    Such rays come in pairs, x = A⁻¹b ± penalty·d on the active set, and only the one on which the path starts is its
    own mirror image. Joining the pairs makes a curve that cannot close, so it must reach the penalty asked for.
    """
    tracer = trace_whole if is_small(problem.system) else trace_on_working_set
    trace = tracer(problem, cover, start, limits)
    while trace.beyond and trace.steps < limits.steps:
        restart = _mirror_ray(problem, cover, trace.beyond, float(start.values[0]) + start.goal)
        if restart is None:
            break
        leg = tracer(problem, cover, restart, limits._replace(steps=limits.steps - trace.steps - 1))
        trace = leg._replace(knots=trace.knots + leg.knots, steps=trace.steps + leg.steps + 1)
    return trace


def _mirror_ray(problem: Problem, cover: Tensor, ray: Knot, top: float) -> Knot | None:
    """A start on the mirror image of a ray, no lower than ``top``. None if the ray is degenerate."""
    active = (ray.rows[ray.rows != FREE] + len(cover) // 2) % len(cover)
    # Along it, the variables and their slacks are a base (column 0) plus t times a slope (column 1).
    offsets = torch.stack([problem.offset, cover], 1)
    solved = torch.linalg.solve_ex(problem.system.block(active, active), -offsets[active]).result
    z = torch.zeros_like(offsets).index_copy_(0, active, solved)
    slack = offsets + problem.system.product(z)
    base, slope = slack.index_copy(0, active, solved).T
    rising = (slope > 1e-9 * cover.max()).index_fill_(0, active, True)
    level = max(1.5 * float((-base / slope).where(rising, 0).max()), top)
    z, slack = z[:, 0] + level * z[:, 1], slack[:, 0] + level * slack[:, 1]
    if not (z.min() >= 0 and violations(z, slack).max() <= 10 * TOLERANCE * problem.scale):
        return None
    return Knot.start(problem, cover, z, level)


def _admit_faint_features(trace: Trace, problem: Problem, limits: Limits) -> Trace:
    """Features many orders of magnitude smaller than the rest enter after the last knot that pivots can resolve."""
    if (violations(trace.z, problem.slack(trace.z)) <= TOLERANCE * problem.unit).all():
        return trace
    outcome = solve_by_blocks(problem, trace.z, limits)
    if not outcome or problem.judge(outcome)[1] is not Status.SOLVED or outcome.z.count_nonzero() > limits.active:
        return trace
    last = Knot.start(problem, problem.unit, outcome.z, 0)
    return trace._replace(knots=[*trace.knots, last], z=outcome.z, steps=trace.steps + outcome.steps)


def _as_path(trace: Trace, problem: Problem, cover: Tensor, penalty: float) -> Path:
    """Check the optimality of a trace's end, and turn its knots into signed weights."""
    knots, k, x = trace.knots, cover.shape[0] // 2, join_signs(trace.z)
    if len(knots) > 2:
        knots = [knots[0], *knots[2:]]  # the first segment is only as long as a margin
    levels, variables, values = tabulate(knots, 2 * k)
    levels[-1] = level = 0.0 if trace.status is Status.SOLVED else float(levels[-1])
    slack = problem.slack(trace.z).add_(cover, alpha=level)
    features, places = (variables % k).unique(return_inverse=True)
    weights = values.new_zeros(len(knots), features.shape[0])
    weights.index_add_(1, places, values.where(variables < k, -values))
    for variable, knot in trace.frozen.items():
        weights[max(knot - 1, 1) :, features == variable % k] = x[variable % k]
        slack[variable % k :: k] = 0
    levels, weights = _merge_ties(levels, weights, problem.unit.take(features))
    weights[-1] = x.take(features)
    residual, status = problem.judge(Outcome(trace.z, slack, trace.steps, trace.status))
    return Path(x, trace.steps, residual, status, penalty + level, levels.add_(penalty), features, weights)


def _merge_ties(levels: Tensor, weights: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Merge the knots that only the margins keep apart. A weight that is zero at any of them is zero there."""
    falls = levels.diff().abs_() > 3e-11 * levels[0]
    if falls.all():
        return levels, weights
    effects = weights * units
    moves = torch.linalg.vector_norm(effects.diff(dim=0), dim=1)
    apart = (moves > 1e-9 * torch.linalg.vector_norm(effects[-1])) | falls
    apart[-1:] = True
    first = pad(apart, (1, 0), value=True)
    merged, (knots, features) = weights[first], (weights == 0).nonzero().T
    merged[first.cumsum(0)[knots] - 1, features] = 0
    return levels[first], merged
