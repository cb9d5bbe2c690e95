"""The finite model that counts of outcomes imply."""

import torch
from torch import Tensor

from torchvfa.functional import greedy_actions, state_values, taken, td_errors

_BORROWED = 2.0  # samples: enough that a single try does not look free of noise


class EmpiricalModel:
    """The distinct outcomes of each state and action, with their frequencies and mean rewards.

    Args:
        outcomes, totals, masks: As `TabularQ` keeps them.
        shape: The numbers of states and of actions.
        gamma: The discount.

    Attributes:
        successor, goes_on, count, reward: ``(m,)``, for each outcome.
        tries: ``(states, n_actions)``: how often each action was taken in each state.
    """

    def __init__(self, outcomes: Tensor, totals: Tensor, masks: Tensor, shape: torch.Size, gamma: float) -> None:
        state, action, self.successor, terminated, mask = outcomes.T.contiguous()
        self._pair = state * shape[1] + action  # an index into flattened values
        self._next_mask = masks[mask] if len(masks) > 1 else None
        self.goes_on = 1 - terminated.double()
        self.count, rewards = totals.double()
        self.reward = rewards / self.count
        self.tries = self.count.new_zeros(shape).put_(self._pair, self.count, accumulate=True)
        self._probability = self.count / self.tries.take(self._pair)
        self._discount = gamma * self.goes_on

    def next_values(self, q: Tensor, probs: Tensor | None = None) -> Tensor:
        """V at each outcome's successor: the mean under ``probs``, or else the best of the actions legal that time."""
        if probs is None and self._next_mask is not None:
            return state_values(q[self.successor], mask=self._next_mask)
        return state_values(q, probs=probs)[self.successor]

    def errors(self, q: Tensor, probs: Tensor | None = None, scores: Tensor | None = None) -> Tensor:
        """Each outcome's TD error: under ``probs``, under the policy that maximises ``scores``, or else the best."""
        next_value = self.next_values(q, probs) if scores is None else self.chosen_values(q, scores)
        return td_errors(q.take(self._pair), reward=self.reward, discount=self._discount, next_value=next_value)

    def chosen_values(self, q: Tensor, scores: Tensor) -> Tensor:
        """The action of ``q`` at each outcome's successor that has the highest score among those legal that time."""
        return taken(q[self.successor], greedy_actions(scores[self.successor], self._next_mask))

    def deviations(self, q: Tensor, scatter: Tensor) -> Tensor:
        """``(states, n_actions)``: the standard deviation of r + γV(s′), given each outcome's ``scatter`` of rewards.

        For a seldom tried action it is shrunk toward that of its state, or of all states if that is larger.
        """
        squares = self.tries * self.mean(self.errors(q).square() + scatter / self.count)
        freedom = (self.tries - 1).clamp_min(0)
        in_state = squares.sum(1, keepdim=True) / freedom.sum(1, keepdim=True).clamp_min(1)
        borrowed = in_state.clamp_min(squares.sum() / freedom.sum().clamp_min(1))
        return ((squares + _BORROWED * borrowed) / (freedom + _BORROWED)).sqrt()

    def mean(self, outcomes: Tensor) -> Tensor:
        """``(states, n_actions)``: the expectation of a number for each outcome."""
        return torch.zeros_like(self.tries).put_(self._pair, self._probability * outcomes, accumulate=True)
