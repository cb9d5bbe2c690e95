"""Finding the transitions that two logs share, so that a policy is not evaluated on its training data."""

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.data.states import row_hashes

_DISTINCT = 0.99  # if this share of transitions is distinct, two equal ones are taken to be the same record
_RUN = 24  # consecutive transitions: even on a small task, so long a run is unlikely to occur twice by chance


def shared_rows(data: Transitions, memory: Transitions) -> Tensor:
    """Which transitions of ``data`` are in ``memory``. If transitions recur by chance, only long runs count."""
    mine, theirs = _hashes(data), _hashes(memory)
    if len(mine.unique()) > _DISTINCT * len(mine):
        return torch.isin(mine, theirs)
    if len(mine) == len(theirs) and mine.sum() == theirs.sum():  # all of them, in any order
        return torch.ones_like(data.terminated)
    if min(len(mine), len(theirs)) < _RUN:
        return torch.zeros_like(data.terminated)
    runs, number, counts = _runs(mine).unique(return_inverse=True, return_counts=True)
    begins = (torch.isin(runs, _runs(theirs)) & (counts == 1))[number]
    return torch.nn.functional.pad(begins, (_RUN - 1, _RUN - 1)).unfold(0, _RUN, 1).any(1)


def _hashes(data: Transitions) -> Tensor:
    assert data.action is not None
    return row_hashes(torch.column_stack([data.state, data.action, data.reward, data.next_state]).float())


def _runs(hashes: Tensor) -> Tensor:
    """A hash of the run of transitions that begins at each index."""
    count = len(hashes) - _RUN + 1
    return sum((hashes[place : place + count] * (2 * place + 1) for place in range(1, _RUN)), hashes[:count])
