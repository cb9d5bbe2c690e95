"""An intrinsic reward for reaching rarely visited states."""

import torch
from torch import Tensor

from torchvfa.adapt.crowding import crowding
from torchvfa.data import Transitions
from torchvfa.methods.adaptive.returns import Returns

_GAMMA = 0.98  # a horizon of 50 steps: the costs change each round, so a longer one would not settle


def novelty_returns(data: Transitions, lost: Tensor, generator: torch.Generator, *, lam: float, gap: float) -> Returns:
    """The returns of ``data`` if each step cost between 0 and 1, by how often its next state's region was visited.

    A step that is ``lost`` costs 1, and ending the episode costs as much as 1 for ever.
    """
    cost = crowding(data.next_state, generator).masked_fill(lost, 1).masked_fill(data.terminated, 1 / (1 - _GAMMA))
    return Returns(data.with_reward(-cost), None, gamma=_GAMMA, lam=lam, gap=gap)
