"""Dividing one data set among the processes of torch.distributed."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.methods.linear.table import Chunk, FeatureTable

_BLOCK_ROWS = 128


class SharedTable(FeatureTable):
    """This process's share of data that all processes see. Blocks of rows go to each in turn.

    Attributes:
        whole_trajectories: Whether a trajectory stays with the block in which it starts, as traces need.
    """

    whole_trajectories = False
    _compared = False

    def add_up(self, totals: Iterable[Tensor]) -> None:
        for total in totals:
            dist.all_reduce(total)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def _compute(self, sources: list[Iterable[Transitions]]) -> Iterator[Chunk]:
        return super()._compute([self._share(itertools.chain(*sources))])

    def _share(self, batches: Iterable[Transitions]) -> Iterator[Transitions]:
        seen, start, checksum = 0, 0, 0
        for batch, following in itertools.pairwise(itertools.chain(batches, [None])):
            assert batch is not None
            checksum = zlib.crc32(batch.state[:: 1 + len(batch) // 64].cpu().numpy().tobytes(), checksum)
            position = seen + torch.arange(len(batch), device=batch.state.device)
            seen += len(batch)
            if self.whole_trajectories:
                joined = batch.continues
                if following is not None:
                    joined[-1] = Transitions.cat([batch[-1:], following[:1]], renumber=False).continues[0]
                position[0] = start
                position[1:] *= ~joined[:-1]
                position = position.cummax(0).values
                start = int(position[-1]) if joined[-1] else seen
                batch = batch[:]
                batch.truncated = ~joined  # or trajectories might join once the rows between them are gone
            yield batch[position // _BLOCK_ROWS % dist.get_world_size() == dist.get_rank()]
        first, self._compared = not self._compared, True  # later passes may be made by some processes only
        if first and len(set(self.gather((seen, checksum)))) > 1:
            raise ValueError(
                "Every process must be given the same data in the same order, and takes its own share. "
                "Turn off shuffling and any distributed sampler."
            )
