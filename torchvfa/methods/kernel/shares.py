"""Dividing a sparse fit's pass over the data among the processes of torch.distributed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from torchvfa.methods.kernel.steps import Steps


@dataclass(frozen=True)
class Share:
    """Which of ``size`` processes this is. All see the same data, and so choose the same kernel and centres."""

    rank: int = 0
    size: int = 1

    def deal(self, chunks: Iterable[Steps]) -> Iterator[tuple[Steps, bool]]:
        """Each chunk, and whether it is this process's turn."""
        return ((chunk, index % self.size == self.rank) for index, chunk in enumerate(chunks))

    def add_up(self, totals: Iterable[Tensor], centers: Tensor) -> None:
        """Sum, in place, what each process has accumulated on the same ``centers``."""
        if self.size > 1:
            self.check_same(centers.tolist())
            for total in totals:
                dist.all_reduce(total)

    def check_same(self, value: object) -> None:
        """Raise unless every process has the same ``value``."""
        if self.size == 1:
            return
        values = [value] * self.size
        dist.all_gather_object(values, value)
        if any(other != value for other in values):
            raise ValueError(
                "Every process must be given the same data in the same order, on the same kind of hardware, and takes "
                "its own share. Turn off shuffling and any distributed sampler."
            )
