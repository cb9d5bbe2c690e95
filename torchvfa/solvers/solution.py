"""What a solver returns, and what it raises."""

import enum
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchvfa.inputs import check_count, check_number
from torchvfa.solvers.gradients import with_gradient_of


class Status(enum.Enum):
    """How a solve ended. A failure's value gives its cause and a remedy."""

    SOLVED = "Solved."
    STOPPED = "Stopped early, as asked."
    RAY = "The path runs off to infinity, so there may be no solution. Raise the penalty, or add a ridge term."
    SINGULAR = "The unpenalised features' equations have no solution. Penalise some of them, or add a ridge term."
    MAX_STEPS = "The solver ran out of steps. Raise max_steps or the penalty, or add a ridge term."
    INACCURATE = "The active features are too nearly collinear for float64. Raise the penalty, or add a ridge term."

    @property
    def ok(self) -> bool:
        """Whether a solver returns, and does not raise, with this status."""
        return self in (Status.SOLVED, Status.STOPPED)


@dataclass(frozen=True)
class Solution:
    """A solver's answer.

    Attributes:
        x: The weights, ``(k,)``.
        steps: How many times the active set changed.
        residual: The violation of the optimality conditions, recomputed from ``x``, relative to b.
        status: How the solve ended.
        penalty: The penalty that ``x`` belongs to.
    """

    x: Tensor
    steps: int
    residual: float
    status: Status
    penalty: float


@dataclass(frozen=True)
class Path(Solution):
    """The answer of `homotopy`: the last point, and the straight segments that lead to it.

    Attributes:
        penalties: ``(knots,)``, the penalty at each knot, from the first to ``penalty``. It may rise in places.
        features: ``(m,)``, the features that were ever active.
        weights: ``(knots, m)``, their weights at each knot.
    """

    penalties: Tensor
    features: Tensor
    weights: Tensor

    def at(self, penalty: float) -> Tensor:
        """The ``(k,)`` solution where the path first crosses ``penalty``."""
        penalty = check_number("penalty", penalty, float(self.penalties.min()))
        knot = int((self.penalties <= penalty).nonzero()[0])
        weights = self.weights[knot]
        if knot > 0:
            above, below = self.penalties[knot - 1 : knot + 1].tolist()
            weights = weights.lerp(self.weights[knot - 1], (penalty - below) / (above - below))
        return torch.zeros_like(self.x).index_copy_(0, self.features, weights)


@dataclass(frozen=True)
class Pursuit(Solution):
    """The answer of `omp`: the last fit, and the nested fits that lead to it.

    Attributes:
        order: ``(size,)``, the features in the order of selection, forced ones first.
        gains: ``(size,)``, what each gained: the decrease in mean squared error, summed over targets. Where A is not
            symmetric, there is no such error, and the gain is the feature's squared score.
        weights: ``(size + 1, size)`` or ``(size + 1, size, m)``. Row i is the fit on the first i features of ``order``.
        equations: A and b on ``order``, if they need gradients. ``x`` and `at` then have them too.
    """

    order: Tensor
    gains: Tensor
    weights: Tensor
    equations: tuple[Tensor, Tensor] | None = field(default=None, repr=False)

    def at(self, size: int) -> Tensor:
        """The fit on the first ``size`` features, or on all of them if there are fewer. Shaped like ``x``."""
        size = min(check_count("size", size, 0), len(self.order))
        weights = self.weights[size, :size]
        if self.equations is not None:
            matrix, vector = self.equations
            weights = with_gradient_of(weights, torch.linalg.solve(matrix[:size, :size], vector[:size]))
        return torch.zeros_like(self.x).index_copy_(0, self.order[:size], weights)


class SolverError(RuntimeError):
    """A solve that failed. ``solution`` holds how far it got."""

    def __init__(self, solution: Solution) -> None:
        super().__init__(f"{solution.status.value} Relative residual: {solution.residual:.1e}.")
        self.solution = solution

    def __reduce__(self) -> tuple[type, tuple[Solution]]:
        return type(self), (self.solution,)


_Answer = TypeVar("_Answer", bound=Solution)


def deliver(solution: _Answer) -> _Answer:
    """Copy an answer's tensors out of inference mode, and return it, or raise `SolverError` if the solve failed."""
    tensors: dict[str, Any] = {name: part.clone() for name, part in vars(solution).items() if isinstance(part, Tensor)}
    solution = type(solution)(**vars(solution) | tensors)
    if not solution.status.ok:
        raise SolverError(solution)
    return solution
