"""A kernel density estimate of the visited states, for exploration that favours rare states."""

import torch
from torch import Tensor

from torchvfa.data.states import Scaling
from torchvfa.nn.gaussians import Gaussians

_LANDMARKS = 300  # states sampled as the centres of the density estimate
_WIDTH = 0.5  # of that estimate's kernel for two coordinates, in standard deviations


def crowding(state: Tensor, generator: torch.Generator) -> Tensor:
    """The square root of the density of ``(n, d)`` states at each of them, divided by its maximum."""
    landmarks = state[torch.randint(len(state), (_LANDMARKS,), generator=generator)]
    _, spread, varies = Scaling.of(state)
    gaussians = Gaussians(landmarks, varies / (_WIDTH * spread * (varies.sum().clamp_min(1) / 2).sqrt()))
    roots = torch.cat([gaussians(chunk, torch.float32).mean(1) for chunk in state.split(1024)]).double().sqrt()
    return roots / roots.max()
