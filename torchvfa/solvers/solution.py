"""What a solver returns, and what it raises."""

import enum
from dataclasses import dataclass

from torch import Tensor


class Status(enum.Enum):
    """How a solve ended. A failure's value gives its cause and a remedy."""

    SOLVED = "Solved."
    STOPPED = "Stopped early, as asked."
    MAX_STEPS = "The solver ran out of steps. Raise the penalty, or add a ridge term."
    INACCURATE = "The answer failed its optimality check. Raise the penalty, or add a ridge term."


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


class SolverError(RuntimeError):
    """A solve that failed. ``solution`` holds how far it got."""

    def __init__(self, solution: Solution) -> None:
        super().__init__(f"{solution.status.value} Relative residual: {solution.residual:.1e}.")
        self.solution = solution
