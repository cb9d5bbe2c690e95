"""The data of the kernel benchmarks."""

import torch
from torch import Tensor

from torchvfa import Transitions
from torchvfa.functional import discounted_sums

GAMMA, NOISE, LENGTH = 0.9, 0.1, 20


def episodes(n: int, d: int, seed: int) -> tuple[Transitions, Tensor]:
    """Terminating walks with a standard normal state, and their returns."""
    generator = torch.Generator().manual_seed(seed)
    path = torch.randn(n // LENGTH, LENGTH + 1, d, generator=generator, dtype=torch.float64)
    for t in range(LENGTH):
        path[:, t + 1] = 0.9 * path[:, t] + 0.19**0.5 * path[:, t + 1]
    state, next_state = path[:, :-1].flatten(0, 1), path[:, 1:].flatten(0, 1)
    reward, terminated = 0.1 * (state[:, 0].sin() + state[:, -1].cos()), torch.arange(n) % LENGTH == LENGTH - 1
    data = Transitions(state=state, next_state=next_state, reward=reward, terminated=terminated)
    return data, discounted_sums(reward, data.discount(GAMMA))
