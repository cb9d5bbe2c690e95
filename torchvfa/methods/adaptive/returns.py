"""The regression targets of `AdaptiveQ`."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa.data import Policy, Transitions, action_probabilities
from torchvfa.functional import lambda_returns, td_errors


class Returns:
    """Remembered transitions, laid out so that targets can be recomputed cheaply, sweep after sweep.

    Values and rewards are float32, in units of ``reward_scale``. Values have actions along their first axis.

    Attributes:
        points: The standardised states, followed by the successors that are not among them.
        successor: Each row's next state, as an index into ``points``.
        mean, deviation: What standardised them.
        taken: ``(n_actions, n)``, one for the action taken.
    """

    def __init__(self, data: Transitions, policy: Policy | None, *, gamma: float, lam: float, gap: float) -> None:
        assert data.action is not None and data.spaces.n_actions is not None
        self.n, self.action, self.gap, continues = len(data), data.action, gap, data.continues
        states = torch.cat([data.state, data.next_state[~continues]])
        rows = torch.arange(self.n, device=states.device)
        self.successor = torch.where(continues, rows + 1, self.n - 1 + (~continues).cumsum(0))
        constant = (states == states[0]).all(0)
        self.mean = torch.where(constant, states[0], states.mean(0))
        self.deviation = states.std(0).masked_fill(constant, 1)
        self.points = (states - self.mean) / self.deviation
        self.taken = one_hot(data.action, data.spaces.n_actions).T.float().contiguous()
        self._policy = None if policy is None else action_probabilities(policy, states, len(self.taken)).T.float()

        self.reward_scale = float(data.reward.abs().max()) or 1.0
        self._reward, self._discount = (data.reward / self.reward_scale).float(), data.discount(gamma).float()
        self._trace = lam * continues.float()
        # No return can lie outside what repeating one reward for ever, or ending on one, would give.
        extremes = self._reward / (1 - self._discount).clamp_min(1e-6)
        self._limits = min(float(extremes.min()), 0), max(float(extremes.max()), 0)

    def targets(self, q: Tensor) -> Tensor:
        """The ``(n,)`` λ-returns of the values ``q`` at ``points``, less a share of each action's shortfall.

        Returns follow the data for as long as it takes the action that the target policy is sure to take (Watkins).
        The subtraction widens the gaps between actions by 1/(1 − gap), so that errors flip fewer of them (Bellemare
        et al., 2016).
        """
        value, own = self._value(q), self.chosen(q)
        followed = own == value[: self.n] if self._policy is None else self.chosen(self._policy) == 1
        value = value.clamp(*self._limits)  # in the shortfall too, or an overrated action and its rival drift apart
        trace, next_value = self._trace * followed.roll(-1), value[self.successor]
        returns = lambda_returns(reward=self._reward, discount=self._discount, next_value=next_value, trace=trace)
        return returns - self.gap * (value[: self.n] - own).clamp_min(0)

    def errors(self, q: Tensor) -> Tensor:
        """The ``(n,)`` one-step TD errors, with the gaps of ``q`` narrowed again."""
        value = self._value(q)
        own = self.chosen(q).lerp(value[: self.n], self.gap)
        return td_errors(own, reward=self._reward, discount=self._discount, next_value=value[self.successor])

    def chosen(self, q: Tensor) -> Tensor:
        """Each row's value for the action that it took."""
        return q.gather(0, self.action[None])[0]

    def _value(self, q: Tensor) -> Tensor:
        return q.amax(0) if self._policy is None else (q * self._policy).sum(0)
