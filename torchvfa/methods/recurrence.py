"""Telling data of a finite task from data of a continuous one, whatever the units."""

import torch

from torchvfa.data import Transitions
from torchvfa.nn.interpolators.points import distinct_rows


def states_recur(data: Transitions) -> bool:
    """Whether the states come from a finite set: by declaration, or because most rows lead to a state left twice."""
    if data.spaces.one_hot:
        return True
    first, number = distinct_rows(torch.cat([data.state, data.next_state]))
    state, next_state = number.chunk(2)
    departures = state.bincount(minlength=len(first))
    recurring = departures[next_state.where(~data.terminated, state)] > 1
    return bool(recurring.double().mean() > 0.8)
