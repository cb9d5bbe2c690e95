"""Certainty-equivalent control: value iteration on the finite model that the data imply."""

import copy
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Batches, Exploration, Policy, Spaces, Transitions, action_probabilities
from torchvfa.data.states import distinct_rows, find_rows
from torchvfa.functional import fill_untried, state_values
from torchvfa.functional.actions import greedy_action
from torchvfa.linalg import root_mean_square
from torchvfa.methods.core import Diagnostics, FixedPoint, fixed_point
from torchvfa.methods.core.fixed_point import step_tolerance
from torchvfa.methods.offline.base import CautiousMethod
from torchvfa.methods.offline.caution import rarity
from torchvfa.methods.tabular.exploration import DirectedPolicy
from torchvfa.methods.tabular.model import EmpiricalModel
from torchvfa.nn.gaussians import is_batched

MAX_ONE_HOT_STATES = 4096  # a transition takes two rows of this length
MAX_STATES = 100_000  # beyond this, a round's backups take seconds

_ERROR = 1e-12  # relative: the model is solved exactly, but for rounding
_MAX_BACKUPS = 3000  # with extrapolation, discounted tasks take a few hundred
_STANDARD_ERRORS = 2.0  # of a rare action's value: with one, the luckiest of several such actions would often win


class TabularQ(CautiousMethod):
    """Counts the outcomes of each state and action, and solves the finite model that they imply.

    It stores counts, not transitions. Its greedy policy takes only actions that were tried, and avoids states that
    the data enter but never leave. A separate policy, `exploring_policy`, does directed exploration.

    Args:
        gamma: The discount, in [0, 1].
        cautious: Whether, on fixed data, an action that is rare in its state must be better by two standard errors.
        n_actions: By default, inferred from the data.

    Attributes:
        values: ``(states, n_actions)``.
        states: The distinct states so far, in the order of ``values``. Empty for Discrete observations, which are
            their own indices.
        preferences: After a cautious fit, the scores that the policy maximises in each state. The last row is for
            unknown states.
    """

    controls = True
    exploration = Exploration(0.0)  # its exploring policy needs no random actions
    round_steps = 500

    values: Tensor
    states: Tensor
    preferences: Tensor
    outcomes: Tensor  # (m, 5): each distinct state, action, successor, termination and index of the successor's mask
    totals: Tensor  # (2, m): how often each outcome was seen, and the sum of its rewards
    scatter: Tensor  # (m,): the sum of its rewards' squared distances from their mean
    masks: Tensor  # the distinct action masks, of which the first allows every action
    offered: Tensor  # (states, n_actions): the actions that some mask of each state allowed

    def __init__(self, *, gamma: float = 0.99, cautious: bool = True, n_actions: int | None = None) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions)
        self.cautious = cautious
        self.register_fitted("values", "states", "preferences", "totals", "scatter")
        self.register_fitted("outcomes", dtype=torch.int64)
        self.register_fitted("masks", "offered", dtype=torch.bool)

    @property
    def n_active(self) -> int:
        """The number of states in which an action was tried."""
        return len(self.outcomes[:, 0].unique()) if len(self.outcomes) else 0

    @property
    def holds_back(self) -> bool:
        return len(self.preferences) > 0

    @property
    def exploring_policy(self) -> Policy:
        if self.spaces is None or not len(self.values):
            return self.policy
        numbers = {tuple(state): number for number, state in enumerate(self.states.tolist())}

        def key(state: np.ndarray) -> Hashable:
            return numbers.get(coordinates := tuple(state.tolist()), coordinates) if numbers else int(state.argmax())

        return DirectedPolicy(self._model(), self.values.double(), self._legal(), key)

    def choose(self, state: np.ndarray, mask: np.ndarray | None = None) -> int:
        if self.holds_back:
            return self._cautious_choice(state, mask)
        if len(self.states) or state.shape != self.values.shape[:1] or np.count_nonzero(state) != 1 or state.max() != 1:
            return super().choose(state, mask)
        return greedy_action(self.values[int(state.argmax())].tolist(), None if mask is None else mask.tolist())

    def scores(self, state: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._look_up(state, self.preferences.double()) if self.holds_back else self._values(state)

    def learned_from(self, data: Transitions) -> tuple[Tensor, int]:
        """Counts do not identify transitions, so ``data`` count as seen if they make up most of the counts."""
        total, seen = int(self.totals[0].sum()), False
        if len(data) <= total <= 2 * len(data):
            twin = copy.deepcopy(self)
            twin.update(data)
            if len(twin.outcomes) == len(self.outcomes):
                counts, rewards = twin.totals - self.totals
                seen = bool((counts <= self.totals[0]).all())
                seen = seen and (len(data) < total or torch.allclose(rewards, self.totals[1]))
        return torch.full_like(data.terminated, seen), total

    def histograms(self) -> dict[str, Tensor]:
        return {"basis/weights": self.values}

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def _build(self, spaces: Spaces) -> None:
        if spaces.one_hot and spaces.state_size > MAX_ONE_HOT_STATES:
            raise ValueError(
                f"Discrete observations may have at most {MAX_ONE_HOT_STATES:,} states, got {spaces.state_size:,}. "
                "Observe the state's number as a Box, of which TabularQ keeps only the values that occur."
            )
        self._reset()

    def _reset(self) -> None:
        spaces = self.bound_spaces
        self.values = self.values.new_zeros(spaces.state_size if spaces.one_hot else 0, self.n_actions or 1)
        self.states, self.offered = self.states.new_empty(0), self.values.bool()
        self.outcomes, self.totals = self.outcomes.new_zeros(0, 5), self.totals.new_zeros(2, 0)
        self.preferences, self.scatter = self.preferences.new_empty(0), self.scatter.new_empty(0)
        self.masks = self.masks.new_ones(1, self.values.shape[1])

    def _values(self, state: Tensor) -> Tensor:
        values = self.values.double()
        if not len(values):
            return state.new_zeros(len(state), values.shape[1])
        return self._look_up(state, torch.cat([values, state_values(values).min().expand_as(values[:1])]))

    def _look_up(self, state: Tensor, table: Tensor) -> Tensor:
        """Each state's row of ``table``, whose last row is for the states that are not known."""
        if self.bound_spaces.one_hot:
            return state @ table[:-1]
        if not is_batched(state[0]):
            return table[find_rows(state.detach(), self.states)]
        matches = (state.float()[:, None] == self.states.float()).all(2)  # as `export` traces it, for float32 input
        return table[torch.cat([matches, torch.ones_like(matches[:, :1])], 1).int().argmax(1)]

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        self._reset()
        for batch in batches:
            self._count(batch)
        return self._solve(policy, cautious=self._may_hold_back(policy))

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        self._count(data)
        return self._solve(policy, cautious=self.holds_back and self._may_hold_back(policy))

    def _count(self, data: Transitions) -> None:
        assert data.action is not None
        state, successor = self._number(data)
        mask = torch.zeros_like(state)
        if data.action_mask is not None and (next_legal := data.next_legal) is not None:
            first, numbers = distinct_rows(known := torch.cat([self.masks, next_legal]))
            self.masks, mask = known[first], numbers[-len(data) :]
            offers = torch.cat([data.action_mask, next_legal & ~data.terminated[:, None]]).long()
            self.offered = self.offered.long().index_add_(0, torch.cat([state, successor]), offers).bool()
        rows = torch.stack([state, data.action, successor, data.terminated.long(), mask], 1)
        first, places = distinct_rows(rows := torch.cat([self.outcomes, rows]))
        totals = torch.cat([self.totals, torch.stack([torch.ones_like(data.reward), data.reward])], 1).double()
        self.outcomes, self.totals = rows[first], totals.new_zeros(2, len(first)).index_add_(1, places, totals)
        shifts = totals[1] / totals[0] - (self.totals[1] / self.totals[0])[places]
        scatter = totals[0] * shifts.square() + torch.nn.functional.pad(
            self.scatter, (0, len(rows) - len(self.scatter))
        )
        self.scatter = scatter.new_zeros(len(first)).index_add_(0, places, scatter)

    def _number(self, data: Transitions) -> tuple[Tensor, Tensor]:
        """The indices of the states and of the successors. New ones join the table."""
        if self.bound_spaces.one_hot:
            return _one_hot_indices("state", data.state), _one_hot_indices("next_state", data.next_state)
        states = torch.cat([self.states.view(-1, data.state.shape[1]), data.state, data.next_state])
        first, numbers = distinct_rows(states)
        if len(first) > MAX_STATES or not (
            torch.equal(states, states.round()) or len(self.states) or data.is_tabular()
        ):
            raise ValueError(
                f"TabularQ needs states that recur, at most {MAX_STATES:,} of them, and these data have {len(first):,} "
                "distinct ones. Use AdaptiveQ, which generalises between states."
            )
        new = self.values.new_zeros(len(first) - len(self.values), self.values.shape[1])
        self.states = states[first]
        self.values, self.offered = torch.cat([self.values, new]), torch.cat([self.offered, new.bool()])
        state, successor = numbers[-2 * len(data) :].chunk(2)
        return state, successor

    def _model(self) -> EmpiricalModel:
        return EmpiricalModel(self.outcomes, self.totals, self.masks, self.values.shape, self.gamma)

    def _legal(self) -> Tensor:
        """The actions that each state has offered, or all of them if it came with no mask."""
        return self.offered | ~self.offered.any(1, keepdim=True)

    def _solve(self, policy: Policy | None, *, cautious: bool) -> Diagnostics:
        model, probs = self._model(), None
        if policy is not None:
            states = self.states if len(self.states) else torch.eye(len(self.values)).to(self.values)
            probs = action_probabilities(policy, states, self.values.shape[1], self._legal())
        result = self._iterate(model, lambda q: model.mean(model.errors(q, probs)), seeking=policy is None)
        self.values, self.preferences = result.values, self.preferences.new_empty(0)
        if cautious:
            result = self._hold_back(model, result)
        errors = model.errors(self.values, probs, self.preferences[:-1] if cautious else None)
        return result.diagnostics | {
            "value/bellman_error": float((errors.square() @ model.count / model.count.sum()).sqrt()),
            "value/change": result.change / (root_mean_square(self.values) or 1),
            "basis/n_active": int(model.tries.any(1).sum()),
        }

    def _hold_back(self, model: EmpiricalModel, best: FixedPoint) -> FixedPoint:
        """Find the best policy when rare actions are penalised by their standard errors, then evaluate it."""
        deviations = model.deviations(self.values, self.scatter)
        penalty = _STANDARD_ERRORS * deviations * rarity(model.tries, model.tries.amax(1, keepdim=True))
        scores, result = self.values, best
        if (penalty * model.tries).any():
            scores = self._iterate(model, lambda q: model.mean(model.errors(q)) - penalty).values
            result = self._iterate(model, lambda q: model.mean(model.errors(q, scores=scores)))
        popularity = model.tries.sum(0, keepdim=True)
        self.preferences = torch.cat([scores.where(model.tries.any(1, keepdim=True), popularity), popularity])
        self.values = result.values
        return result

    def _iterate(self, model: EmpiricalModel, step: Callable[[Tensor], Tensor], *, seeking: bool = True) -> FixedPoint:
        """Value iteration over the tried actions only, where ``step`` gives the change in their values.

        When ``seeking`` a good policy, a state that was reached but never left is worth as little as the worst one
        that was.
        """
        q, tried, scale = self.values.double(), model.tries > 0, float(model.reward.abs().max()) or 1.0
        visited, reached = tried.any(1, keepdim=True), model.successor[model.goes_on > 0]
        unknown = torch.zeros_like(visited).index_fill_(0, reached, seeking) & ~visited

        def backup(q: Tensor) -> Tensor:
            q = fill_untried(q + step(q), tried, scale)
            return q.where(visited, state_values(q)[:, None].where(visited, torch.inf).min() * unknown)

        # Without a discount there may be many fixed points, and a warm start could lead to a wrong one.
        start, tolerance = q if self.gamma < 1 else torch.zeros_like(q), step_tolerance(self.gamma, _ERROR)
        return fixed_point(backup, start, tolerance=tolerance, max_steps=_MAX_BACKUPS, extrapolate=self.gamma < 1)


def _one_hot_indices(name: str, one_hot: Tensor) -> Tensor:
    peaks, numbers = one_hot.max(1)
    if not ((peaks == 1).all() and one_hot.count_nonzero() == len(one_hot)):
        raise ValueError(f"{name} must hold one-hot rows, because the observations are Discrete.")
    return numbers
