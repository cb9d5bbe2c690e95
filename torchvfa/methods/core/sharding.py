"""Dividing a data set among the ranks of a distributed run, each of which reads all of it."""

import itertools
import zlib
from collections.abc import Iterable, Iterator

import torch

from torchvfa.data import Transitions
from torchvfa.distributed import Communicator

_BLOCK_ROWS = 128  # small, so that ranks get equal work, and even, so that double samples stay in pairs


class Sharding:
    """Assigns blocks of consecutive transitions to the ranks in turn.

    Args:
        whole_trajectories: Whether a trajectory goes whole to the rank of its first block, as eligibility traces need.
    """

    def __init__(self, communicator: Communicator, *, whole_trajectories: bool) -> None:
        self.communicator, self.whole_trajectories = communicator, whole_trajectories
        self._compared = False

    def __call__(self, batches: Iterable[Transitions]) -> Iterator[Transitions]:
        """This rank's share of each batch. The first pass checks that all ranks read the same data."""
        seen = start = checksum = 0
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
                batch.truncated = ~joined  # or two trajectories could join once those between them are removed
            yield batch[position // _BLOCK_ROWS % self.communicator.size == self.communicator.rank]
        if not self._compared:  # later passes may be made by some ranks only
            self._compared = True
            self.communicator.check_same((seen, checksum))
