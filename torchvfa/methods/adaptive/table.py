"""What `AdaptiveQ` does with Discrete observations, where no state says anything about another."""

import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions, action_probabilities
from torchvfa.functional import td_errors
from torchvfa.methods.fixed_point import iterate

_SWEEPS, _MAX_LEAPS, _TOLERANCE = 10, 300, 1e-10


class Table:
    """The finite model that one-hot transitions imply.

    Attributes:
        counts: ``(states, n_actions)``: how often each action was taken in each state.
    """

    def __init__(self, data: Transitions, policy: Policy | None, gamma: float) -> None:
        assert data.action is not None and data.spaces.n_actions is not None
        size, actions = data.spaces.state_size, data.spaces.n_actions
        self._pair, self._successor = data.state.argmax(1) * actions + data.action, data.next_state.argmax(1)
        self._reward, self._discount = data.reward, data.discount(gamma)
        self.counts = self._pair.bincount(minlength=size * actions).view(size, actions)
        self._policy = None if policy is None else action_probabilities(policy, torch.eye(size).to(data.state), actions)

    def untried(self) -> float:
        """The share of actions that were never taken, in the states that were visited."""
        return float((self.counts[self.counts.any(1)] == 0).double().mean())

    def solve(self, q: Tensor, *, hopeful: bool) -> Tensor:
        """Value iteration from ``q``. Untried actions are worth zero if ``hopeful``, and else less than any tried."""
        tried, scale = self.counts > 0, float(self._reward.abs().max())

        def backup(q: Tensor) -> Tensor:
            q = q + self._mean(self.errors(q))
            if hopeful:
                return q * tried
            lowest = q.masked_fill(~tried, torch.inf).amin(1, keepdim=True) - 1e-6 * scale
            return q.where(tried, lowest.nan_to_num_(posinf=0))

        for _ in range(_MAX_LEAPS):
            q, change = iterate(backup, q, _SWEEPS, leap=True)
            if change <= _TOLERANCE * scale:
                break
        return q

    def errors(self, q: Tensor) -> Tensor:
        """Each row's TD error."""
        value = q.amax(1) if self._policy is None else (q * self._policy).sum(1)
        own, next_value = q.flatten()[self._pair], value[self._successor]
        return td_errors(own, reward=self._reward, discount=self._discount, next_value=next_value)

    def _mean(self, rows: Tensor) -> Tensor:
        totals = rows.new_zeros(self.counts.numel()).index_add_(0, self._pair, rows)
        return totals.view_as(self.counts) / self.counts.clamp_min(1)
