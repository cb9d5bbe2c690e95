"""TD backups: how a transition bootstraps, given terminations, truncations, action masks and the target policy."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa.data import Policy, Transitions, action_probabilities, importance_ratios
from torchvfa.functional import Bounds, discounted_sums, greedy_actions, state_values, taken, td_errors


@dataclass(frozen=True)
class Backup:
    """The coefficients of a TD(λ) backup under a fixed policy. V is treated as Q with a single action.

    An "output" is one of the value function's results for a state: an action's value for Q, or the only value for V.

    Attributes:
        action: ``(n,)``, the output that each transition trains. Zero for V.
        next_probs: ``(n, outputs)``, the target policy's probabilities at the successor. Ones for V.
        discount: ``(n,)``, γ, and zero where the episode terminated.
        ratio: ``(n,)`` importance ratios. They differ from one only when V is learned off-policy.
        carry: ``(n,)``, the trace decay from this transition to the next. It is γλ while the trajectory continues, and
            zero at its end. For Q it is multiplied by the target policy's probability of the next action, as in tree
            backup, which for a greedy policy is Watkins's Q(λ).
    """

    action: Tensor
    next_probs: Tensor
    discount: Tensor
    ratio: Tensor
    carry: Tensor

    @classmethod
    def of(
        cls, data: Transitions, policy: Policy | None, *, gamma: float, lam: float = 0.0, n_actions: int | None
    ) -> Self:
        """The backup of ``data`` for ``policy``. For V, None stands for the behaviour policy."""
        if n_actions is not None and policy is not None:
            return cls.toward(data, next_probs(policy, data, n_actions), gamma=gamma, lam=lam)
        discount, ones = data.discount(gamma), torch.ones_like(data.reward)
        ratio = ones if policy is None else importance_ratios(policy, data)
        action = torch.zeros_like(ones, dtype=torch.int64)
        return cls(action, ones[:, None], discount, ratio, lam * discount * data.continues if lam else 0 * ones)

    @classmethod
    def greedy(cls, data: Transitions, next_q: Tensor, *, gamma: float, lam: float = 0.0) -> Self:
        """The backup of Q for the policy that is greedy in the successors' ``(n, n_actions)`` values ``next_q``."""
        probs = one_hot(greedy_actions(next_q.contiguous(), data.next_legal), next_q.shape[1])
        return cls.toward(data, probs.double(), gamma=gamma, lam=lam)

    @classmethod
    def sarsa(
        cls, data: Transitions, at_cuts: Policy | Tensor, *, gamma: float, lam: float = 0.0, n_actions: int
    ) -> Self:
        """The SARSA backup, from the action that was taken next.

        Where a trajectory is cut it follows ``at_cuts``: a policy, or its ``(n, n_actions)`` probabilities.
        """
        assert data.action is not None
        probs, cuts = one_hot(data.action.roll(-1), n_actions).double(), ~data.continues
        if isinstance(at_cuts, Tensor):
            probs = at_cuts.where(cuts[:, None], probs)
        else:
            probs[cuts] = next_probs(at_cuts, data[cuts], n_actions)
        return cls.toward(data, probs, gamma=gamma, lam=lam)

    @classmethod
    def toward(cls, data: Transitions, probs: Tensor, *, gamma: float, lam: float = 0.0) -> Self:
        """The backup of Q, given the target policy's ``(n, n_actions)`` probabilities at the successors."""
        assert data.action is not None
        discount = data.discount(gamma)
        carry = lam * discount * data.continues * taken(probs, data.action.roll(-1)) if lam else 0 * discount
        return cls(data.action, probs, discount, torch.ones_like(discount), carry)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """The ``(n, outputs)`` weights of the values at the state and at the successor in Q(s, a) − γV(s′)."""
        return one_hot(self.action, self.next_probs.shape[1]).double(), self.discount[:, None] * self.next_probs

    def errors(self, values: Tensor, next_values: Tensor, reward: Tensor) -> Tensor:
        """The ``(n,)`` TD errors, before importance weighting, from ``(n, outputs)`` values."""
        next_value = state_values(next_values, probs=self.next_probs)
        return td_errors(taken(values, self.action), reward=reward, discount=self.discount, next_value=next_value)

    def lambda_errors(self, errors: Tensor, *, max_ratio: float = math.inf, joined: Tensor | bool = True) -> Tensor:
        """The λ-returns minus the values, from ``(n,)`` or ``(n, m)`` TD errors.

        Args:
            max_ratio: The cap on the importance ratios in the trace. Retrace caps them at 1.
            joined: For a subset of a batch, whether each transition is still followed by its original successor.
        """
        weighted = errors * self.ratio.view(-1, *[1] * (errors.ndim - 1))
        return discounted_sums(weighted, self.carry * self.ratio.clamp_max(max_ratio) * joined)


@dataclass(frozen=True)
class TDTargets:
    """The one-step targets r + γ·V(s′), as a function of the successors' values, for sweeps of value iteration.

    V is the mean under ``next_probs`` if those are given, and otherwise the maximum over the actions in ``next_mask``.
    """

    reward: Tensor
    discount: Tensor
    next_probs: Tensor | None = None
    next_mask: Tensor | None = None

    @classmethod
    def of(cls, data: Transitions, policy: Policy | None = None, *, gamma: float, n_actions: int | None) -> Self:
        """The targets of ``data`` for ``policy``, or for the greedy policy if that is None. V ignores ``policy``."""
        if n_actions is None:
            return cls(data.reward, data.discount(gamma))
        probs = None if policy is None else next_probs(policy, data, n_actions)
        return cls(data.reward, data.discount(gamma), probs, data.next_legal)

    def __call__(self, next_q: Tensor, bounds: Bounds | None = None) -> Tensor:
        """The ``(n,)`` targets from ``(n, outputs)`` values. V is clipped to ``bounds``, if they are given."""
        value = state_values(next_q, probs=self.next_probs, mask=self.next_mask)
        return torch.addcmul(self.reward, self.discount, value if bounds is None else value.clamp_(*bounds))

    def split(self, size: int) -> list[Self]:
        """The same targets, in pieces of ``size`` transitions."""
        count = math.ceil(len(self.reward) / size)
        columns: list[Any] = [[None] * count if part is None else part.split(size) for part in vars(self).values()]
        return [type(self)(*part) for part in zip(*columns, strict=True)]


def next_probs(policy: Policy, data: Transitions, n_actions: int) -> Tensor:
    """The ``(n, n_actions)`` probabilities of ``policy`` at the successors. An illegal choice is an error."""
    return action_probabilities(policy, data.next_state, n_actions, data.next_legal)
