"""The loop of value iteration, with its test for convergence and optional extrapolation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.functional import effective_horizon
from torchvfa.methods.core.diagnostics import CONVERGED, Diagnostics

_CYCLE = 12  # backups between extrapolations: with more, the Gram matrix of their steps is singular
_ROUNDING = 1e-14  # the smallest relative change that float64 sums reliably reach
_PROGRESS = 1e-8  # a step that shrinks by less than this share has stalled: rounding alone can give that much
# An extrapolated iterate must shorten the step to this share, so that the iteration still contracts.
_WORTH_EXTRAPOLATING = 0.9
_LONGEST = 1e4  # caps the horizon in `step_tolerance`, so that the tolerance is attainable at γ = 1


class FixedPoint(NamedTuple):
    """The result of `fixed_point`.

    Attributes:
        values: The last iterate.
        converged: Whether that is the fixed point, to within the tolerance.
        steps: The number of backups.
        change: The largest change of an entry in the last backup.
    """

    values: Tensor
    converged: bool
    steps: int
    change: float

    @property
    def diagnostics(self) -> Diagnostics:
        """The entries to add to a method's diagnostics. They make ``fit`` warn if the iteration stopped short."""
        return {CONVERGED: float(self.converged), "solver/steps": self.steps}


def fixed_point(
    backup: Callable[[Tensor], Tensor],
    values: Tensor,
    *,
    tolerance: float,
    max_steps: int,
    extrapolate: bool = False,
    cycle: int = _CYCLE,
    patience: float = math.inf,
    solved: Callable[[Tensor, int], bool] | None = None,
) -> FixedPoint:
    """Apply ``backup`` to ``values`` until no entry changes by more than ``tolerance`` times the largest entry.

    Args:
        extrapolate: Whether to try reduced-rank extrapolation after each cycle: the affine combination of the cycle's
            iterates whose steps cancel best. It is accepted only if its own step is shorter, so a contraction still
            converges, often many times faster. Leave it off at γ = 1, where it could reach the wrong one of many fixed
            points.
        cycle: The number of backups between tests for convergence.
        patience: Give up after this many backups in which the step has not shrunk.
        solved: Called with an iterate and the number of backups so far. It returns True if the caller has found the
            fixed point another way.
    """
    shortest, shortest_at = math.inf, 0
    for steps in range(cycle, max_steps + cycle, cycle):
        values, change = _run_cycle(backup, values, cycle, extrapolate)
        if change <= tolerance * float(values.abs().max()) or (solved and solved(values, steps)):
            return FixedPoint(values, True, steps, change)
        if change < (1 - _PROGRESS) * shortest:
            shortest, shortest_at = change, steps
        elif steps - shortest_at > patience:
            break
    return FixedPoint(values, False, steps, change)


def step_tolerance(gamma: float, error: float) -> float:
    """The relative step below which the values of a γ-contraction are within a relative ``error`` of their limit."""
    return max(error / effective_horizon(gamma, _LONGEST), _ROUNDING)


def _run_cycle(
    backup: Callable[[Tensor], Tensor], values: Tensor, count: int, extrapolate: bool
) -> tuple[Tensor, float]:
    history = torch.stack([values] + [values := backup(values) for _ in range(count)])
    steps = history.flatten(1).diff(dim=0)
    change = float(steps[-1].abs().max())
    if not (extrapolate and change):
        return values, change
    steps /= change
    gram = steps @ steps.T
    gram.diagonal().mul_(1 + 1e-12)  # the steps are nearly dependent
    mix = torch.linalg.solve_ex(gram, torch.ones_like(gram[0])).result
    improved = backup(guess := torch.tensordot(mix / mix.sum(), history[1:], 1))
    shorter = float((improved - guess).abs().max())
    return (improved, shorter) if shorter < _WORTH_EXTRAPOLATING * change else (values, change)
