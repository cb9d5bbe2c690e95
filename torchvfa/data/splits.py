"""Splitting transitions into nearly independent trajectory segments, for cross-validation and the bootstrap."""

import torch
from torch import Tensor

from torchvfa.data.sampling import shuffled
from torchvfa.data.transitions import Transitions
from torchvfa.inputs import check_number

_MIN_EPISODES = 10  # fewer cannot fill five folds twice
_PIECES = 50  # enough segments for a bootstrap


def segments(data: Transitions) -> Tensor:
    """The number of each transition's segment, from 0.

    With ten episodes or more, each episode is a segment. Otherwise trajectories are cut into pieces of at most a
    fiftieth of the data, and a transition that belongs to no trajectory is a segment by itself. Splitting by single
    transitions would hide overfitting, because consecutive transitions are so alike.
    """
    if data.episode is not None:
        ids, numbers = data.episode.unique(return_inverse=True)
        if len(ids) >= _MIN_EPISODES:
            return numbers
    rows = torch.arange(len(data), device=data.state.device)
    begins = ~data.continues.roll(1)
    position = rows - (rows * begins).cummax(0).values
    return (position % max(len(data) // _PIECES, 1) == 0).cumsum(0) - 1


def assign_folds(segment: Tensor, n_folds: int, generator: torch.Generator) -> Tensor:
    """Each transition's fold, when whole segments are assigned to ``n_folds`` cross-validation folds at random."""
    return (shuffled(int(segment.max()) + 1, generator, segment.device) % n_folds)[segment]


def hold_out(data: Transitions, share: float, generator: torch.Generator) -> Tensor:
    """A mask that holds out about ``share`` of the `segments`. If there are two or more, neither side is empty."""
    share, segment = check_number("share", share, 0, 1, strict=True), segments(data)
    count = int(segment.max()) + 1
    return assign_folds(segment, count, generator) < min(max(round(share * count), 1), count - 1)
