"""Policies: functions from ``(n, d)`` states to ``(n,)`` action indices or ``(n, n_actions)`` probabilities.

For continuous actions with no grid, a policy returns ``(n, m)`` action vectors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data.actions import Action, ActionSpace
from torchvfa.data.masks import check_legal
from torchvfa.data.spaces import Spaces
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
from torchvfa.serialization import Serializable

Policy = Callable[[Tensor], Any]

_HOLD_EXPONENT = 1.7  # of the power law of repeat lengths: below 2, their mean depends on ``max_hold``


class MaskedPolicy:
    """A policy that is given action masks as well as states, like ``method.policy``. Others are given only states."""

    @property
    def spaces(self) -> Spaces | None:
        """The spaces that it acts in, if they are known. `collect` checks them against its environment."""
        return None

    def __call__(self, state: Any, action_mask: Any = None) -> Any:
        """The actions, or their probabilities, at ``(n, d)`` states with ``(n, n_actions)`` masks."""
        raise NotImplementedError

    def choose(self, state: np.ndarray, action_mask: np.ndarray | None = None) -> Action | None:
        """An optional fast path for one flat state. Returning None makes the caller use ``__call__`` instead."""
        return None


def query(policy: Policy, state: Tensor, n_actions: int, mask: Tensor | None = None) -> Tensor:
    """Call ``policy`` and return its checked answer: int64 indices, or float64 probabilities."""
    name, n, answer = "policy's output", len(state), _call(policy, state, mask)
    if answer.ndim < 2 or (answer.shape[1] == 1 < n_actions):
        answer = as_indices(name, torch.atleast_1d(answer), length=n, below=n_actions)
    else:
        answer = as_matrix(name, answer, rows=n, columns=n_actions)
        total = answer.sum(1, keepdim=True)
        valid = (answer >= 0) & ((total - 1).abs() < 1e-4)
        check_entries(name, answer, valid, "probabilities that sum to 1 in each row")
        answer = answer / total
    if mask is not None:
        check_legal("policy", answer, mask)
    return answer


def query_vectors(policy: Policy, state: Tensor, actions: ActionSpace) -> Tensor:
    """Call a policy of continuous actions, and return its checked ``(n, m)`` answer, clipped to the bounds."""
    low, high = (side.to(state.device) for side in actions.bounds)
    answer = _call(policy, state, None)
    answer = answer.flatten(1) if answer.ndim > 2 else answer
    return as_matrix("policy's output", answer, rows=len(state), columns=len(low)).clamp(low, high)


def _call(policy: Policy, state: Tensor, mask: Tensor | None) -> Tensor:
    state = state.to(input_dtype(check_callable("policy", policy), state.dtype))
    try:
        with torch.no_grad():
            answer = policy(state, mask) if isinstance(policy, MaskedPolicy) else policy(state)
    except Exception as error:
        error.add_note(f"The policy was called on a batch of states, as a tensor of shape {tuple(state.shape)}.")
        raise
    return as_tensor("policy's output", answer, dtype=torch.float64, device=state.device)


def action_probabilities(policy: Policy, state: Tensor, n_actions: int, mask: Tensor | None = None) -> Tensor:
    """The ``(n, n_actions)`` probabilities of a deterministic or stochastic policy, checked against any ``mask``."""
    answer = query(policy, state, n_actions, mask)
    return answer if answer.ndim == 2 else torch.nn.functional.one_hot(answer, n_actions).double()


def importance_ratios(policy: Policy, data: Transitions) -> Tensor:
    """π(a | s) / μ(a | s) for each transition, where μ is the behaviour policy of ``data``."""
    if data.action is None or data.action_probability is None or data.spaces.n_actions is None:
        raise ValueError(
            "Evaluating another policy's state values needs data with action and action_probability. "
            "Record them, or learn action values by passing n_actions."
        )
    probabilities = action_probabilities(policy, data.state, data.spaces.n_actions, data.action_mask)
    return probabilities.gather(1, data.action[:, None])[:, 0] / data.action_probability


class UniformPolicy(MaskedPolicy):
    """The uniformly random policy over the legal actions."""

    def __init__(self, n_actions: int) -> None:
        self.n_actions = n_actions

    def __call__(self, state: Tensor, action_mask: Tensor | None = None) -> Tensor:
        legal = state.new_ones(len(state), self.n_actions) if action_mask is None else action_mask
        return legal.double() / legal.sum(1, keepdim=True)


class Exploration(Serializable):
    """Temporally extended ε-greedy exploration (Dabney, Ostrovski & Barreto, 2021).

    Args:
        epsilon: The probability, at each step, of taking a random legal action.
        max_hold: The maximum number of steps for which a random action is repeated. The number follows a power law, so
            most repeats are short and a few are long. 1 gives plain ε-greedy. A repeat ends if the action is illegal.
    """

    def __init__(self, epsilon: float = 0.05, *, max_hold: int = 1) -> None:
        self.epsilon = check_number("epsilon", epsilon, 0, 1)
        self.max_hold = check_count("max_hold", max_hold)

    def draw(self, rng: np.random.Generator, actions: ActionSpace, mask: np.ndarray | None = None) -> list[Action]:
        """The random actions to take next, in order. Empty when the policy should choose."""
        if rng.random() >= self.epsilon:
            return []
        return [actions.sample(rng, mask)] * min(int(rng.zipf(_HOLD_EXPONENT)), self.max_hold)
