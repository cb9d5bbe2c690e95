"""How a batch bootstraps under the policy being evaluated: the one way from V to Q."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions, action_probabilities, importance_ratios
from torchvfa.functional import td_errors


@dataclass(frozen=True)
class Backup:
    """The per-row coefficients of a TD backup. V is treated as Q with a single action.

    Attributes:
        action: ``(n,)``, the output that each row trains. Zero for V.
        next_weights: ``(n, outputs)``, the target policy's probabilities at the successor. Ones for V.
        discount: ``(n,)``, γ, and zero where the episode terminated.
        ratio: ``(n,)`` importance ratios. They differ from one only when V is learned off-policy.
        carry: ``(n,)``, how much of the next row's error reaches this one: γλ where the trajectory goes on, times,
            for Q, the target policy's probability of the next action (tree backup; Watkins's rule if it is greedy).
    """

    action: Tensor
    next_weights: Tensor
    discount: Tensor
    ratio: Tensor
    carry: Tensor

    @classmethod
    def of(cls, data: Transitions, policy: Policy | None, *, gamma: float, lam: float, n_actions: int | None) -> Self:
        """The backup of ``data`` for ``policy``. None stands for the data's own policy, and is for V only."""
        if n_actions is not None and policy is not None:
            return cls.toward(data, action_probabilities(policy, data.next_state, n_actions), gamma=gamma, lam=lam)
        discount, ones = data.discount(gamma), torch.ones_like(data.reward)
        ratio = ones if policy is None else importance_ratios(policy, data)
        action = torch.zeros_like(ones, dtype=torch.int64)
        return cls(action, ones[:, None], discount, ratio, lam * discount * data.continues)

    @classmethod
    def toward(cls, data: Transitions, next_weights: Tensor, *, gamma: float, lam: float) -> Self:
        """The backup of Q, given the target policy's ``(n, n_actions)`` probabilities at the successors."""
        assert data.action is not None
        discount, followed = data.discount(gamma), taken(next_weights, data.action.roll(-1))
        return cls(
            data.action, next_weights, discount, torch.ones_like(discount), lam * discount * data.continues * followed
        )

    def errors(self, values: Tensor, next_values: Tensor, reward: Tensor) -> Tensor:
        """The ``(n,)`` TD errors, before importance weighting, from ``(n, outputs)`` values."""
        next_value = (next_values * self.next_weights).sum(1)
        return td_errors(taken(values, self.action), reward=reward, discount=self.discount, next_value=next_value)


def state_value(policy: Policy | None, state: Tensor, n_actions: int) -> Callable[[Tensor], Tensor]:
    """The map from Q at these states to V: the maximum, or the mean under ``policy``."""
    if policy is None:
        return lambda q: q.amax(1)
    probabilities = action_probabilities(policy, state, n_actions)
    return lambda q: (q * probabilities).sum(1)


def taken(values: Tensor, action: Tensor) -> Tensor:
    """Each row's entry of ``(n, n_actions)`` values at its ``(n,)`` action."""
    return values.gather(1, action[:, None])[:, 0]


def root_mean_square(errors: Tensor) -> float:
    """The figure that methods report as ``value/bellman_error``, from TD errors."""
    return float(errors.square().mean().sqrt())
