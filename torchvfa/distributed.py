"""Sharing work among the processes (ranks) of torch.distributed."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed

Item = TypeVar("Item")


@dataclass(frozen=True)
class Communicator:
    """Collective operations over a group of ranks. By default there is one rank, and they do nothing.

    Every rank must make the same calls in the same order.
    """

    rank: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def of(cls, group: Any = None) -> Self:
        """The ranks of a process group, by default all of them. Outside a distributed run there is one."""
        if not (distributed.is_available() and distributed.is_initialized()):
            return cls()
        return cls(distributed.get_rank(group), distributed.get_world_size(group), group)

    def gather(self, value: Item) -> list[Item]:
        """``value`` from each rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def concatenate(self, rows: Tensor) -> Tensor:
        """Concatenate ``rows`` over all ranks, which may have different numbers of rows."""
        return rows if self.size == 1 else torch.cat(self.gather(rows.cpu())).to(rows)

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite contiguous ``tensors`` with their sums over all ranks."""
        for tensor in tensors if self.size > 1 else ():
            distributed.all_reduce(tensor, group=self.group)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite contiguous ``tensors`` with the first rank's."""
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, group=self.group, group_src=0)

    def take_turns(self, items: Iterable[Item]) -> Iterator[tuple[Item, bool]]:
        """Each item, with a flag that is true if this rank should process it. Items are assigned round-robin."""
        return ((item, index % self.size == self.rank) for index, item in enumerate(items))

    def check_same(self, value: Any) -> None:
        """Raise unless every rank has the same ``value``, a tensor or plain data computed from the transitions."""
        if self.size == 1:
            return
        value = value.tolist() if isinstance(value, Tensor) else value
        if any(other != value for other in self.gather(value)):
            raise ValueError(
                "Every process must be given the same data in the same order, on the same kind of hardware. Each takes "
                "its own share. Turn off shuffling and any distributed sampler."
            )


ALONE = Communicator()


def leave_process_group() -> None:
    """Destroy the process group. Lightning leaves gloo's threads running, and they can abort the process at exit."""
    gc.collect()  # a DDP wrapper that outlived the group would deadlock, by joining those threads with the GIL held
    distributed.destroy_process_group()
