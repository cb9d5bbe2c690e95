"""The regression targets of `NetworkQ`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa.data import Policy, Transitions, action_probabilities
from torchvfa.data.states import quantile_sample, stack_states
from torchvfa.functional import (
    Bounds,
    advantage_learning,
    lambda_returns,
    return_bounds,
    state_values,
    taken,
    tree_backup,
    undo_advantage_learning,
    watkins_q_lambda,
)
from torchvfa.functional.actions import narrow

_CLIPPED = 0.01  # the share of the values that a change of level may push beyond what the rewards allow


class Returns:
    """Transitions, laid out so that their λ-returns can be recomputed cheaply in each sweep.

    Values are measured from ``offset`` in units of ``scale``, so that float32 suffices for any rewards. They have the
    shape ``(len(states), n_actions)``, and are fastest as the transpose of a contiguous tensor. Maxima skip illegal
    actions, and actions that the data never take.

    Attributes:
        states: The transitions' states, followed by the next states that are not among them.
        successor: Each transition's next state, as an index into ``states``.
        starts: ``(n,)``, whether a transition begins a trajectory.
        taken: ``(n_actions, n)``, the one-hot actions.
        masked: Whether the data have action masks.
        reward, terminated: ``(n,)``. The rewards are scaled as the values are.
        endless: Whether the task is continuing: discounted, and with no terminal transition.
        limit: As for `advantage_learning`, scaled as the values are. The caller may set it.
        terminal_value: The value of a terminal state, or None if no transition reaches one.
    """

    def __init__(
        self, data: Transitions, policy: Policy | None, *, gamma: float, lam: float, gap: float, offset: float = 0.0
    ) -> None:
        assert data.action is not None and data.spaces.n_actions is not None
        self.n, self.action, self.gap, self.offset = len(data), data.action, gap, offset
        self.limit = math.inf
        continues = data.continues
        self.starts = ~continues.roll(1)
        self.states, self.successor = stack_states(data.state, data.next_state, continues, ~continues)
        self.taken = one_hot(data.action, data.spaces.n_actions).T.float().contiguous()
        self._tried = self.taken.amax(1) > 0
        legal = None
        if data.action_mask is not None and data.next_legal is not None:
            legal = stack_states(data.action_mask, data.next_legal, continues, ~continues)[0]
        self.masked, self._mask = legal is not None, self._usable(legal)
        self._next_mask = None if self._mask is None else self._mask[self.successor]
        self._probs = None
        if policy is not None:
            self._probs = action_probabilities(policy, self.states, len(self.taken), legal).float()

        discount = data.discount(gamma)
        reward = data.reward - (1 - discount) * offset
        self.scale = float(reward.abs().max()) or 1.0
        self.reward, self._discount = (reward / self.scale).float(), discount.float()
        self.terminated, self.endless = data.terminated, gamma < 1 and not data.terminated.any()
        self._trace, self._gamma = lam * continues.float(), gamma
        self._next_probs = None if self._probs is None else self._probs[self.successor]
        self.terminal_value = -offset / self.scale if data.terminated.any() else None
        bounds = return_bounds(data.reward, discount).union(Bounds(offset, offset))
        self._bounds = Bounds(*((side - offset) / self.scale for side in bounds))

    def probs(self, q: Tensor) -> Tensor:
        """The policy's probabilities at ``states``, or else the greedy one's."""
        if self._probs is not None:
            return self._probs
        best = q == self.values(q)[:, None]
        return best.to(q.dtype) / best.sum(1, keepdim=True)

    def on_policy(self, q: Tensor) -> Tensor:
        """The ``(n,)`` probability of each transition's action under the policy, or else the greedy one."""
        if self._probs is not None:
            return self.chosen(self._probs)
        return (self.chosen(q) == self.values(q)[: self.n]).float()

    def targets(self, q: Tensor, on_policy: Tensor | None = None) -> Tensor:
        """The ``(n,)`` targets of advantage learning on Watkins's Q(λ), or of tree backup if there is a policy.

        Watkins's traces jump when the greedy action changes. Given ``on_policy``, they follow that fixed policy
        instead, which makes the targets continuous in ``q`` so that iteration can converge.
        """
        columns: dict[str, Any] = {"reward": self.reward, "discount": self._discount}
        if on_policy is None or self._next_probs is not None:
            columns |= {"action": self.action, "trace": self._trace, "bounds": self._bounds}
            next_q = q.T.index_select(1, self.successor).T
            if self._next_probs is not None:
                return tree_backup(next_q, next_probs=self._next_probs, **columns)
            returns = watkins_q_lambda(next_q, next_mask=self._next_mask, **columns)
        else:
            value = self.values(q)
            next_value = value[self.successor].clamp_(*self._bounds)
            next_taken = next_value + (self._ordinary(q, value) - value[: self.n]).roll(-1)
            trace = self._trace * on_policy.roll(-1)
            returns = lambda_returns(next_value=next_value, next_taken=next_taken, trace=trace, **columns)
        mask = None if self._mask is None else self._mask[: self.n]
        return advantage_learning(
            returns, q[: self.n], action=self.action, gap=self.gap, limit=self.limit, mask=mask, bounds=self._bounds
        )

    def errors(self, q: Tensor) -> Tensor:
        """The ``(n,)`` one-step TD errors of the ordinary action values behind ``q``."""
        value = self.values(q)
        return torch.addcmul(self.reward, self._discount, value[self.successor]) - self._ordinary(q, value)

    def missing_level(self, q: Tensor, weight: Tensor) -> float:
        """In a continuing task, the constant to add to ``q`` so that its TD errors have a weighted mean of zero.

        A sweep shrinks an error in this constant only by a factor of γ, and any bias of the regression adds up in it.
        """
        if not (self.endless and weight.any()):
            return 0.0
        level = float(self.errors(q) @ weight / weight.sum()) / (1 - self._gamma)
        sample = quantile_sample(self.values(q)[:, None])
        low, high = sample.quantile(sample.new_tensor([_CLIPPED, 1 - _CLIPPED])).tolist()
        return min(max(level, self._bounds.low - low), self._bounds.high - high)

    def chosen(self, q: Tensor) -> Tensor:
        """Each transition's value for the action that it took."""
        return taken(q[: self.n], self.action)

    def values(self, q: Tensor) -> Tensor:
        """V at ``states``."""
        return state_values(q, probs=self._probs, mask=self._mask)

    def _ordinary(self, q: Tensor, value: Tensor) -> Tensor:
        """`chosen`, without the widening of advantage learning."""
        return undo_advantage_learning(self.chosen(q), value[: self.n], gap=self.gap, limit=self.limit)

    def _usable(self, legal: Tensor | None) -> Tensor | None:
        """The actions that are legal and tried, or just legal in a state that has none such."""
        if self._tried.all():
            return legal
        if legal is None:
            return self._tried.expand(len(self.states), -1)
        return narrow(legal, self._tried)
