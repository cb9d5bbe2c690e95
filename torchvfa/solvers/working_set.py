"""Working sets: a large problem is solved on a few of its variables, and checked on all in one matrix product."""

from dataclasses import replace

import torch
from torch import Tensor

from torchvfa.inputs import check_memory
from torchvfa.solvers.problem import Problem
from torchvfa.solvers.system import System

_SMALL = 1_000_000  # numbers read in a step that fetches its own column, up to which that is the faster way
_BATCH = 256


def is_small(system: System) -> bool:
    """Whether a solver should work on all of a system's variables at once."""
    cost = system.column_cost + 200 * len(system)
    return cost <= _SMALL or (cost <= 4 * _SMALL and not system.symmetric)  # such a path is hard to predict


class WorkingSet(System):
    """The block of a problem's matrix on a growing list of variables, whose positions in that list never change.

    Attributes:
        index: The variables.
        latest: The positions of those that were added last.
    """

    column_cost = 0

    def __init__(self, whole: Problem, index: Tensor) -> None:
        self._whole, self.index, self._matrix = whole, index[:0], whole.offset.new_empty(0, 0)
        self.symmetric = whole.system.symmetric
        self._add(index)

    def recruit(self, excess: Tensor, *, limit: int | None = None) -> bool:
        """Add a batch of the variables with the highest ``excess``, or all with a positive one up to a ``limit``.

        Returns False, and adds none, if no excess is positive.
        """
        violators, outsiders = int((excess > 0).sum()), len(excess) - len(self.index)
        if not violators:
            return False
        batch = max(min(_BATCH, len(excess) // 16), 64, len(self.index) // 4)
        count = min(2 * violators + 16, batch, outsiders) if limit is None else min(violators, limit)
        if 3 * len(self.index) > len(excess):
            count = outsiders  # further checks would cost more than the rest of the matrix
        elif limit is None and len(self.index) >= batch and violators > 4 * batch:
            # So many violators remain only if they are near-duplicates, and then a randomised choice does better.
            excess = excess * (self._whole.margin.argsort() / len(excess)).pow_(4).add_(1e-9)
        self._add(excess.topk(count).indices.sort().values)
        return True

    def _add(self, new: Tensor) -> None:
        whole, old, size = self._whole, self.index, len(self.index)
        self.index = index = torch.cat([old, new]) if size else new
        self.latest = torch.arange(size, len(index), device=index.device)
        remedy = "Raise the penalty, or set max_features."
        check_memory(f"A working set of {len(index):,} features", 2 * len(index) ** 2, remedy, device=index.device)
        matrix = whole.offset.new_empty(len(index), len(index)).T
        matrix[:size, :size] = self._given
        if len(new):
            matrix[:, size:] = whole.system.block(index, new)
        if size:
            matrix[size:, :size] = matrix[:size, size:].T if whole.system.symmetric else whole.system.block(new, old)
        self._matrix, self.vector = matrix, whole.system.vector[index]

    @property
    def problem(self) -> Problem:
        """The whole problem, with all other variables held at zero."""
        whole, index = self._whole, self.index
        return replace(
            whole, system=self, offset=whole.offset[index], unit=whole.unit[index], margin=whole.margin[index]
        )

    def spread(self, z: Tensor) -> Tensor:
        """Weights on this set, as weights on all variables."""
        return torch.zeros_like(self._whole.offset).index_copy_(0, self.index, z)

    def excess(self, slack: Tensor) -> Tensor:
        """How far ``(..., N)`` slacks are below their margins, relative to their scale. It is −∞ for members."""
        return (slack / -self._whole.unit).sub_(self._whole.margin).index_fill_(-1, self.index, -torch.inf)
