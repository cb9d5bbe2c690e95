"""What `AdaptiveQ` does with Discrete observations, where no state says anything about another."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions
from torchvfa.functional import td_errors
from torchvfa.functional.actions import best_actions
from torchvfa.methods.base import Diagnostics
from torchvfa.methods.fixed_point import iterate
from torchvfa.methods.targets import root_mean_square, state_value
from torchvfa.parts import FittedModule

_SWEEPS, _MAX_LEAPS, _TOLERANCE = 10, 300, 1e-10
_PATIENCE, _WORTH_A_DETOUR = 0.97, 0.3  # so a detour to a seldom tried action takes 40 steps at most
_SELDOM, _STANDARD_ERRORS = 0.3, 2.0


class Table(FittedModule):
    """The finite model that one-hot transitions imply, and its action values. It keeps totals, not rows.

    Attributes:
        values: ``(states, n_actions)``.
        outcomes: ``(m,)``: a number for each distinct state, action, successor and ending that was seen.
        totals: ``(2, m)``: how often each was seen, and the sum of its rewards.
    """

    values: Tensor
    outcomes: Tensor
    totals: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_fitted("values", "totals")
        self.register_fitted("outcomes", dtype=torch.int64)

    def clear(self, states: int, n_actions: int) -> None:
        """Forget everything, and take this shape."""
        self.values, self.totals = self.values.new_zeros(states, n_actions), self.totals.new_zeros(2, 0)
        self.outcomes = self.outcomes.new_zeros(0)

    def learn(self, batches: Iterable[Transitions], policy: Policy | None, gamma: float) -> Diagnostics:
        """Count more transitions, then find the values of ``policy``, or else the best."""
        for batch in batches:
            self._add(batch)
        return self._solve(policy, gamma)

    def exploring_policy(self, gamma: float) -> Policy:
        """Heads for an untried action, else for a near one that was tried too seldom, else where values may be highest.

        Too seldom goes by the square root of the mean count. So every count grows, yet detours grow ever rarer.
        """
        model, q = _Model(self, gamma), self.values.double()
        usual = float(model.tries.sum()) / max(int(model.tries.count_nonzero()), 1)
        untried, seldom = model.tries == 0, model.tries < max(_SELDOM * math.sqrt(usual), 1)
        variance = model.mean(model.errors(q, q.amax(1)).square()).mean(1, keepdim=True)
        appeal = q + _STANDARD_ERRORS * (variance / model.tries.clamp_min(1)).sqrt()
        for targets, patience in (seldom, _PATIENCE), (untried, 1 - 1 / len(q)):
            nearness = model.nearness(targets, patience)
            appeal = nearness.where(nearness.amax(1, keepdim=True) > _WORTH_A_DETOUR, appeal)
        return _LeastTried(model.tries.where(best_actions(appeal) | seldom.any(1, keepdim=True), torch.inf))

    def _add(self, data: Transitions) -> None:
        assert data.action is not None
        states, n_actions = self.values.shape
        pair = _numbers("state", data.state) * n_actions + data.action
        outcomes = 2 * (pair * states + _numbers("next_state", data.next_state)) + data.terminated
        self.outcomes, places = torch.cat([self.outcomes, outcomes]).unique(return_inverse=True)
        rows = torch.cat([self.totals, torch.stack([torch.ones_like(data.reward), data.reward])], 1).double()
        self.totals = rows.new_zeros(2, len(self.outcomes)).index_add_(1, places, rows)

    def _solve(self, policy: Policy | None, gamma: float) -> Diagnostics:
        """Value iteration, which takes nothing on trust.

        An untried action is worth a little less than the worst that was tried in its state. In the search for the best
        policy, a state that was reached but never left is worth as little as the worst that was.
        """
        model, q = _Model(self, gamma), self.values.double()
        tried, scale = model.tries > 0, float(model.reward.abs().max()) or 1.0
        visited, reached = tried.any(1, keepdim=True), model.successor[model.goes_on > 0]
        unknown = torch.zeros_like(visited).index_fill_(0, reached, policy is None) & ~visited
        value = state_value(policy, torch.eye(0 if policy is None else len(q)).to(q), q.shape[1])

        def backup(q: Tensor) -> Tensor:
            q = q + model.mean(model.errors(q, value(q)))
            lowest = q.masked_fill(~tried, torch.inf).amin(1, keepdim=True) - 1e-6 * scale
            worst = q.masked_fill(~tried, -torch.inf).amax(1, keepdim=True).where(visited, torch.inf).min()
            return q.where(tried, lowest.where(visited, worst * unknown))

        # Without a discount there may be many fixed points, and a leap or a warm start could land on a wrong one.
        q, change = _settle(backup, q if gamma < 1 else torch.zeros_like(q), _TOLERANCE * scale, leap=gamma < 1)
        self.values = q
        error = (model.errors(q, value(q)).square() @ model.count / model.count.sum()).sqrt()
        return {
            "value/bellman_error": float(error),
            "value/change": change / (root_mean_square(q) or 1),
            "basis/n_active": int(visited.sum()),
        }


class _LeastTried:
    """A policy that takes the action with the fewest ``tries``, and adds its own. So no untried action can trap it."""

    def __init__(self, tries: Tensor) -> None:
        self._tries = tries.tolist()

    def __call__(self, state: Tensor) -> list[int]:
        return [self.choose(row) for row in state]

    def choose(self, state: Tensor | np.ndarray) -> int:
        tries = self._tries[state.argmax()]
        action = tries.index(min(tries))
        tries[action] += 1
        return action


class _Model:
    """A table's outcomes, in columns.

    Attributes:
        pair: Each outcome's state and action, as an index into flattened values.
        tries: ``(states, n_actions)``: how often each action was taken in each state.
    """

    def __init__(self, table: Table, gamma: float) -> None:
        moves, states = table.outcomes // 2, len(table.values)
        self.pair, self.successor, self.goes_on = moves // states, moves % states, (table.outcomes % 2 == 0).double()
        self.count, rewards = table.totals.double()
        self.reward = rewards / self.count
        self.tries = self.count.new_zeros(table.values.shape).put_(self.pair, self.count, accumulate=True)
        self._chance, self._discount = self.count / self.tries.take(self.pair), gamma * self.goes_on

    def errors(self, q: Tensor, value: Tensor) -> Tensor:
        """Each outcome's TD error, given the values of actions and of states."""
        own, next_value = q.take(self.pair), value[self.successor]
        return td_errors(own, reward=self.reward, discount=self._discount, next_value=next_value)

    def nearness(self, targets: Tensor, patience: float) -> Tensor:
        """``(states, n_actions)``: the best chance of reaching one of ``targets``, times ``patience`` for each step."""

        def backup(nearness: Tensor) -> Tensor:
            return self.mean(patience * self.goes_on * nearness.amax(1)[self.successor]).masked_fill_(targets, 1)

        return _settle(backup, targets.double(), 1e-3, leap=False)[0]

    def mean(self, outcomes: Tensor) -> Tensor:
        """``(states, n_actions)``: the expectation of a number for each outcome."""
        return torch.zeros_like(self.tries).put_(self.pair, self._chance * outcomes, accumulate=True)


def _settle(
    backup: Callable[[Tensor], Tensor], values: Tensor, tolerance: float, *, leap: bool
) -> tuple[Tensor, float]:
    for _ in range(_MAX_LEAPS):
        values, change = iterate(backup, values, _SWEEPS, leap=leap)
        if change <= tolerance:
            break
    return values, change


def _numbers(name: str, one_hot: Tensor) -> Tensor:
    peaks, numbers = one_hot.max(1)
    if not ((peaks == 1).all() and one_hot.count_nonzero() == len(one_hot)):
        raise ValueError(f"{name} must hold one-hot rows, because the observations are Discrete.")
    return numbers
