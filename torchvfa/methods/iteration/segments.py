"""Cutting data into parts that can be held out or resampled as if independent."""

import torch
from torch import Tensor

from torchvfa.data import Transitions

_MIN_EPISODES = 10
_PIECES = 50


def segments(data: Transitions) -> Tensor:
    """Each row's segment, numbered from 0: its episode, or with fewer than ten of those a stretch of its trajectory.

    A stretch is at most a fiftieth of the data, and a row that joins no other is one by itself.
    """
    if data.episode is not None:
        ids, numbers = data.episode.unique(return_inverse=True)
        if len(ids) >= _MIN_EPISODES:
            return numbers
    rows = torch.arange(len(data), device=data.state.device)
    begins = ~data.continues.roll(1)
    position = rows - (rows * begins).cummax(0).values
    return (position % max(len(data) // _PIECES, 1) == 0).cumsum(0) - 1


def deal(segment: Tensor, hands: int, generator: torch.Generator) -> Tensor:
    """Each row's hand when the segments are shuffled and dealt to ``hands`` in turn."""
    order = torch.randperm(int(segment.max()) + 1, generator=generator, device=generator.device)
    return (order % hands).to(segment.device)[segment]
