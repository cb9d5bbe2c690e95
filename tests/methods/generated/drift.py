"""A continuous, stochastic task whose value is known in closed form."""

import torch

from torchvfa import Transitions

GAMMA = 0.9
STATES = torch.linspace(-1.5, 1.5, 200, dtype=torch.float64)


def value(x):
    return 5 + (2 * x).sin()


def drift(n):
    """x′ = 0.8x + N(0, 0.6²), which keeps N(0, 1). The reward is whatever makes `value` the value."""
    x = torch.randn(n, dtype=torch.float64)
    expected = 5 + (1.6 * x).sin() * torch.tensor(-2 * 0.6**2).exp()
    next_x = 0.8 * x + 0.6 * torch.randn(n)
    return Transitions(state=x, reward=value(x) - GAMMA * expected, next_state=next_x, terminated=torch.zeros(n))


def error(method):
    """The root-mean-square error, where that of the best constant is 0.72."""
    return float((method(STATES) - value(STATES)).square().mean().sqrt())
