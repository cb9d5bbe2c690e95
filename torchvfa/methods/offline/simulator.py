"""A model of the task, learned from logs, in which to test a policy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa.data import Transitions
from torchvfa.data.sampling import shuffled
from torchvfa.data.states import Scaling, row_hashes
from torchvfa.linalg import least_squares
from torchvfa.methods.offline.basis import Basis

Chooser = Callable[[Tensor, Tensor | None], Tensor]  # from states and their action masks to action indices

_GROWTH_STEPS, _UNITS, _TRANSITIONS_PER_UNIT = 2, 32, 50
_FITTED = 10_000  # transitions in the regression: hundreds for each weight
_NEIGHBOURS = 1500  # transitions that a step searches. Drawing them afresh for each step makes its outcome random
_OTHER_ACTION = 100.0  # how far a neighbour with another action counts as being, in standard deviations
_ENDS_BEYOND = 0.2  # the share of terminations beyond a limit that shows it to be their cause
_GLITCH = 20.0  # in robust standard deviations. Such transitions are replayed, but kept out of the regression
_HORIZONS, _LONGEST_HORIZON = 2, 250  # after two horizons of 1/(1 − γ) steps, the discount leaves 14% of a return
_BUDGET, _EPISODES = 8000, (80, 2000)  # discounted steps to simulate, and the fewest and most episodes
_NEAR_STARTS = 16  # enough to bridge the widest gap among a few dozen logged start states
_FEWEST_STARTS = 10  # fewer say little about where a policy will be used


class Rollouts(NamedTuple):
    """Simulated episodes of one policy.

    Attributes:
        returns: ``(episodes,)``, discounted.
        data: Their transitions, episode after episode.
        final_discount: The discount on what would follow the episodes that were cut short.
    """

    returns: Tensor
    data: Transitions
    final_discount: float


class Simulator:
    """Predicts the reward and the change of state by regression, and adds the residual of a logged transition nearby.

    That neighbour took the same action. It also says whether the episode ends, and which actions are legal next. Where
    the logs hold the very state and action, one of those transitions is replayed instead. So the model assumes no form
    for the noise, and is the empirical model on a finite task. A step of the dynamics is usually far smoother than the
    values are, so the model's errors are smaller than those of Q iteration, and unrelated to them.
    """

    def __init__(self, data: Transitions, gamma: float, generator: torch.Generator) -> None:
        assert data.action is not None
        self._data, self._gamma = data, gamma
        self._basis = Basis().to(data.state.device)
        self._basis.start(data.state)
        states = torch.cat([data.state, data.next_state])
        self._range, self._whole = states.aminmax(dim=0), (states == states.round()).all(0)
        self._points, self._action = self._basis.points(data.state), data.action
        outcomes = torch.column_stack([data.next_state - data.state, data.reward])
        self._reward_range, self._limits = data.reward.aminmax(), _terminal_limits(data)
        self._by_state_and_action = _Lookup(torch.column_stack([data.state, data.action]))
        self._by_next_state = _Lookup(data.next_state.where(~data.terminated[:, None], torch.nan))
        self._weights = self._regression(outcomes, generator)
        self._residuals = outcomes - self._features(self._points, data.action) @ self._weights
        self._keys = self._search_keys(self._points, data.action)
        self._starts, self._start_masks = self._start_states(generator)
        stretch = torch.rand(len(self._starts), min(_NEIGHBOURS, len(data)), generator=generator, device="cpu")
        self._stretch = 1 + stretch.to(data.state)  # of each episode's distances, so that no two pick alike
        self._seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))

    def rollouts(self, choose: Chooser) -> Rollouts:
        """Episodes of a policy. Every policy gets the same start states and random draws."""
        generator, state, mask = torch.Generator().manual_seed(self._seed), self._starts, self._start_masks
        episode, steps = torch.arange(len(state), device=state.device), list[dict[str, Tensor]]()
        returns, length = state.new_zeros(len(state)), math.ceil(_HORIZONS * _horizon(self._gamma))
        while len(state) and len(steps) < length:
            step = self._step(state, choose(state, mask), self._stretch[episode], generator) | {"episode": episode}
            returns.index_add_(0, episode, self._gamma ** len(steps) * step["reward"])
            live = ~step["terminated"]
            step["truncated"] = live & (len(steps) == length - 1)
            steps.append(step if mask is None else step | {"action_mask": mask})
            state, episode = step["next_state"][live], episode[live]
            mask = None if mask is None else step["next_action_mask"][live]
        columns = {name: torch.cat([step[name] for step in steps]) for name in steps[0]}
        data = Transitions.unchecked(columns, self._data.spaces)[columns["episode"].argsort(stable=True)]
        return Rollouts(returns, data, self._gamma**length)

    def _step(self, state: Tensor, action: Tensor, stretch: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        data, points = self._data, self._basis.points(state)
        drawn = torch.randint(len(data), stretch.shape[1:], generator=generator, device="cpu").to(state.device)
        distances = torch.cdist(self._search_keys(points, action), self._keys[drawn])
        nearest = drawn[distances.mul_(stretch).min(1).indices]
        outcome = self._features(points, action) @ self._weights + self._residuals[nearest]
        after = (state + outcome[:, :-1]).clamp(*self._range)
        after, reward = after.round().where(self._whole, after), outcome[:, -1].clamp(*self._reward_range)
        exact, source = self._by_state_and_action.draw(torch.column_stack([state, action]), nearest, generator)
        after, reward = data.next_state[source].where(exact[:, None], after), data.reward[source].where(exact, reward)
        step = {"state": state, "action": action, "reward": reward, "next_state": after}
        step["terminated"] = data.terminated[source] | (after != after.clamp(*self._limits)).any(1)
        if data.next_legal is not None:
            step["next_action_mask"] = data.next_legal[self._by_next_state.draw(after, source, generator)[1]]
        return step

    def _search_keys(self, points: Tensor, action: Tensor) -> Tensor:
        return torch.column_stack([points, _OTHER_ACTION * action])

    def _features(self, points: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self._basis(points), one_hot(action, self._data.spaces.n_actions or -1)], 1)

    def _regression(self, outcomes: Tensor, generator: torch.Generator) -> Tensor:
        """The weights that predict ``(n, d + 1)`` outcomes, on units that are grown to fit them."""
        rows = _ordinary(torch.cat([self._points, Scaling.of(outcomes).standardize(outcomes)], 1))
        rows = rows[shuffled(len(rows), generator, rows.device)[:_FITTED]]
        points, action, outcomes = self._points[rows], self._action[rows], outcomes[rows]
        count = min(len(rows) // _TRANSITIONS_PER_UNIT, _UNITS) // _GROWTH_STEPS
        for _ in range(_GROWTH_STEPS if count else 0):
            phi = self._features(points, action)
            errors = outcomes - phi @ least_squares(phi, outcomes)
            self._basis.grow(points, errors / (outcomes.std(0) + 1e-100), count, generator)
        mean = outcomes.mean(0)
        weights = least_squares(self._features(points, action), outcomes - mean)
        weights[0] += mean
        return weights

    def _start_states(self, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
        """States at which logged trajectories begin, each moved a random part of the way to a neighbouring one.

        A policy that was fitted to the logs does better from exactly their start states than from any others.
        """
        data = self._data
        horizon = _horizon(float(data.discount(self._gamma).mean()))
        episodes = min(max(round(_BUDGET / horizon), _EPISODES[0]), _EPISODES[1])
        first = (~data.continues.roll(1)).nonzero()[:, 0]
        first = first if len(first) >= _FEWEST_STARTS else torch.arange(len(data), device=first.device)
        first = first[_ordinary(self._points[first])]
        first = first[shuffled(len(first), generator, first.device)[:episodes]]
        distances = torch.cdist(self._points[first], self._points[first])
        closest = distances.topk(min(_NEAR_STARTS + 1, len(first)), largest=False).indices
        own = torch.arange(episodes, device=first.device) % len(first)
        other = closest[own, torch.randint(closest.shape[1], own.shape, generator=generator, device="cpu").to(own)]
        share = torch.rand(episodes, 1, generator=generator, device="cpu").to(data.state) * ~self._whole
        start = data.state[first[own]].lerp(data.state[first[other]], share)
        return start, None if data.action_mask is None else data.action_mask[first[own]]


class _Lookup:
    """Finds the rows of a table that equal a given one."""

    def __init__(self, table: Tensor) -> None:
        self._hashes, self._order = row_hashes(table).sort(stable=True)

    def draw(self, rows: Tensor, otherwise: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Whether each row is in the table, and the index of a random copy of it, or else ``otherwise``."""
        hashes = row_hashes(rows)
        low, high = (torch.searchsorted(self._hashes, hashes, right=right) for right in (False, True))
        share = torch.rand(len(rows), generator=generator, device="cpu").to(rows)
        place = (low + share * (high - low)).long().clamp_max(len(self._order) - 1)
        return high > low, self._order[place].where(high > low, otherwise)


def _terminal_limits(data: Transitions) -> tuple[Tensor, Tensor]:
    """The ``(d,)`` limits beyond which every logged state was terminal, if many were. Others are infinite."""
    low, high = torch.cat([data.state, data.next_state[~data.terminated]]).aminmax(dim=0)
    ends = data.next_state[data.terminated]
    many = _ENDS_BEYOND * len(ends)
    return low.where((ends < low).sum(0) > many, -torch.inf), high.where((ends > high).sum(0) > many, torch.inf)


def _ordinary(standardized: Tensor) -> Tensor:
    """The indices of the rows that hold no glitch, or of the least extreme row if all do."""
    sizes = standardized.abs().amax(1)
    return (sizes <= sizes.min().clamp_min(_GLITCH)).nonzero()[:, 0]


def _horizon(discount: float) -> float:
    return 1 / max(1 - discount, 1 / _LONGEST_HORIZON)
