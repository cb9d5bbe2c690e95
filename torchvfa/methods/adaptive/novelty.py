"""What `AdaptiveQ` learns from while its data give every policy the same value."""

import torch

from torchvfa.data import Transitions
from torchvfa.nn.gaussians import Gaussians

NOVELTY_GAMMA = 0.98
_LANDMARKS = 300
_WIDTH = 0.5  # for two coordinates, in standard deviations


def common_value(data: Transitions, gamma: float) -> float | None:
    """The value that every state and action has according to ``data``, if they all have the same."""
    reward = float(data.reward[0])
    if (data.reward != reward).any() or (reward and (gamma == 1 or data.terminated.any())):
        return None
    return reward and reward / (1 - gamma)


def with_crowding_costs(data: Transitions, generator: torch.Generator) -> Transitions:
    """``data``, where a step costs up to 1 by how often its successor's region was visited. Ending costs the most."""
    state = data.next_state
    landmarks = state[torch.randint(len(state), (_LANDMARKS,), generator=generator)]
    deviation = state.std(0, correction=0)
    widths = _WIDTH * deviation * (deviation.count_nonzero() / 2).sqrt()
    gaussians = Gaussians(landmarks, widths.reciprocal().nan_to_num_(posinf=0))
    crowding = torch.cat([gaussians(chunk, torch.float32).mean(1) for chunk in state.split(1024)]).double().sqrt()
    cost = (crowding / crowding.max()).masked_fill(data.terminated, 1 / (1 - NOVELTY_GAMMA))
    return Transitions._trusted(data.columns() | {"reward": -cost}, data.spaces)
