"""A small random decision process with its exact answers, for the methods that build their own features."""

import torch
from torch.nn.functional import one_hot

from torchvfa import Transitions

STATES, ACTIONS, OUTCOMES = 12, 3, 4


def random_process(encoding="index"):
    """Each (state, action) has four equally likely rows, so means over the rows are exact."""
    generator, n = torch.Generator().manual_seed(0), STATES * ACTIONS * OUTCOMES
    state, action, _ = torch.cartesian_prod(*map(torch.arange, (STATES, ACTIONS, OUTCOMES))).T
    encode = ENCODINGS[encoding]
    return Transitions(
        state=encode(state),
        action=action,
        reward=torch.randn(n, generator=generator, dtype=torch.float64) - 1,
        next_state=encode(torch.randint(STATES, (n,), generator=generator)),
        terminated=torch.rand(n, generator=generator) < 0.05,
        action_probability=torch.full((n,), 1 / ACTIONS, dtype=torch.float64),
    )


ENCODINGS = {
    "index": lambda state: state[:, None].double(),
    "one-hot": lambda state: one_hot(state, STATES).double(),
    "other units": lambda state: 1e6 + 1e-3 * torch.stack([state // 4, state % 4], 1).double(),
}


def all_states(encoding="index"):
    return ENCODINGS[encoding](torch.arange(STATES))


def exact_q(gamma, probabilities=None):
    """Q*, or Q of a ``(STATES, ACTIONS)`` table of probabilities, by plain value iteration."""
    data, q = random_process(), torch.zeros(STATES, ACTIONS, dtype=torch.float64)
    for _ in range(1500):
        value = q.amax(1) if probabilities is None else (q * probabilities).sum(1)
        targets = data.reward + data.discount(gamma) * value[data.next_state[:, 0].long()]
        q = targets.view(STATES, ACTIONS, OUTCOMES).mean(2)
    return q


def leaning_policy(state):
    """The same probabilities in every state."""
    return torch.tensor([0.6, 0.3, 0.1], dtype=torch.float64).expand(len(state), -1)


def one_row(*, terminated):
    return Transitions(state=[0.0], action=[0], reward=[1.0], next_state=[0.0], terminated=[terminated])
