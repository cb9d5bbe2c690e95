"""Policies: functions from ``(n, d)`` states to ``(n,)`` action indices or ``(n, n_actions)`` probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data.transitions import Transitions
from torchvfa.inputs import (
    as_indices,
    as_matrix,
    as_tensor,
    check_callable,
    check_count,
    check_entries,
    check_number,
    input_dtype,
)
from torchvfa.parts import Part

Policy = Callable[[Tensor], Any]


def query(policy: Policy, state: Tensor, n_actions: int) -> Tensor:
    """Call ``policy`` and return its checked answer: int64 indices, or float64 probabilities."""
    with torch.no_grad():
        answer = check_callable("policy", policy)(state.to(input_dtype(policy, state.dtype)))
    name, n = "policy's output", len(state)
    answer = as_tensor(name, answer, dtype=torch.float64, device=state.device)
    if answer.ndim < 2 or (answer.shape[1] == 1 < n_actions):
        return as_indices(name, torch.atleast_1d(answer), length=n, below=n_actions)
    answer = as_matrix(name, answer, rows=n, columns=n_actions)
    total = answer.sum(1, keepdim=True)
    check_entries(name, answer, (answer >= 0) & ((total - 1).abs() < 1e-4), "probabilities that sum to 1 in each row")
    return answer / total


def action_probabilities(policy: Policy, state: Tensor, n_actions: int) -> Tensor:
    """The ``(n, n_actions)`` probabilities of either kind of policy."""
    answer = query(policy, state, n_actions)
    return answer if answer.ndim == 2 else torch.nn.functional.one_hot(answer, n_actions).double()


def importance_ratios(policy: Policy, data: Transitions) -> Tensor:
    """π(a | s) / μ(a | s) for each row, where μ is the policy that gathered ``data``."""
    if data.action is None or data.action_probability is None or data.spaces.n_actions is None:
        raise ValueError(
            "Evaluating another policy's state values needs data with action and action_probability. "
            "Record them, or learn action values by passing n_actions."
        )
    probabilities = action_probabilities(policy, data.state, data.spaces.n_actions)
    return probabilities.gather(1, data.action[:, None])[:, 0] / data.action_probability


class Exploration(Part):
    """Temporally extended ε-greedy exploration (Dabney, Ostrovski & Barreto, 2021).

    Args:
        epsilon: The chance, at each step, of taking a random action.
        max_hold: The longest that a random action is held. Holds follow a power law, so most are short but a few
            carry the agent far. 1 gives plain ε-greedy.
    """

    def __init__(self, epsilon: float = 0.05, *, max_hold: int = 1) -> None:
        self.epsilon = check_number("epsilon", epsilon, 0, 1)
        self.max_hold = check_count("max_hold", max_hold)

    def draw(self, rng: np.random.Generator, n_actions: int) -> list[int]:
        """The random actions to take next, in order. Empty when the policy should choose."""
        if rng.random() >= self.epsilon:
            return []
        return [int(rng.integers(n_actions))] * min(int(rng.zipf(1.7)), self.max_hold)
