"""Off-policy evaluation with no given features, no logged probabilities and no simulator."""

import copy
import warnings
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions, action_probabilities
from torchvfa.data.masks import masks_at
from torchvfa.data.sampling import shuffled, spread_rows
from torchvfa.data.splits import assign_folds, segments
from torchvfa.data.states import find_rows
from torchvfa.functional import return_bounds, taken
from torchvfa.inputs import check_callable
from torchvfa.linalg import root_mean_square
from torchvfa.methods.base import GreedyPolicy, Method
from torchvfa.methods.iteration import policy_iteration
from torchvfa.methods.offline.base import CautiousMethod
from torchvfa.methods.offline.estimate import CannotEstimateError, Estimate, Linearized
from torchvfa.methods.offline.start_values import StartValues, start_values
from torchvfa.methods.offline.support import Support

_MAX_ROWS = 100_000  # their features take half a gigabyte, and by then the features' bias exceeds the sampling error
_MAX_STARTS = 20_000
_UNSEEN_STEPS, _UNSEEN_STARTS = 0.03, 0.1  # the shares of a policy's steps, and first steps, that the logs may lack
_NEGLIGIBLE = 1e-3  # a share of unseen steps too small to be worth estimating the logged policy
_TRACE = 0.5  # an action counts as seen if about this many transitions nearby take it
_FEWEST_EFFECTIVE = 10.0  # the least effective sample size from which a variance can be estimated
_ENDLESS = 1e5  # steps: with no discount, a longer episode is one that never ends


class Judge:
    """Estimates the returns of policies from one set of logs, which it cuts into independent segments.

    Args:
        data: The logs.
        start_states: By default the first state of each episode. The intervals then include their sampling error.
        gamma: The discount.
        seed: For the features, the folds and the resamples.
    """

    def __init__(self, data: Transitions, start_states: Any, *, gamma: float, seed: int) -> None:
        if data.action is None or data.spaces.n_actions is None:
            raise CannotEstimateError("Evaluating a policy needs data with an action column, of numbered actions.")
        self.data = data if data.episode is None else data[data.episode.argsort(stable=True)]
        self.gamma, self.seed, self.n_actions = gamma, seed, data.spaces.n_actions
        self.first = first_rows(self.data) if start_states is None else None
        starts = self.data.state[self.first] if start_states is None else data.spaces.as_states(start_states)
        self.starts = starts.reshape(-1, data.state.shape[1]).to(data.reward)
        if not len(self.starts):
            raise ValueError("start_states must hold at least one state, got none.")
        self.segment = segments(self.data)
        if not self.segment.any():
            raise CannotEstimateError("An interval needs at least two rows of data, got one.")
        self.bounds = return_bounds(data.reward, data.discount(gamma))

    def estimate(self, policy: Policy, *, confidence: float = 0.95, resamples: int = 200) -> Estimate:
        """The return of ``policy``. Transitions that its method learned from are held out or cross-fitted."""
        method = policy.method if isinstance(policy, GreedyPolicy) else None
        usable = torch.ones_like(self.data.terminated)
        if isinstance(method, CautiousMethod) and method.spaces is not None:
            seen, total = method.learned_from(self.data)
            if seen.sum() > len(seen) / 2:
                if len(seen) < total / 2:
                    raise CannotEstimateError(
                        "The policy learned from these transitions, among many more, so they would overrate it. "
                        "Pass all that it learned from, or other logs."
                    )
                return self.cross_fitted(method, confidence=confidence, resamples=resamples)
            usable = ~seen
        usable = self._thinned(usable)
        return self._summary([self.linearized(policy, usable)], self.linearized(None, usable), confidence, resamples)

    def cross_fitted(self, method: Method, *, confidence: float = 0.95, resamples: int = 200) -> Estimate:
        """The return of a method that learned from these logs.

        A copy is fitted to each half and evaluated on the other, which tends to underestimate the return. The method
        itself is evaluated on all the logs, which tends to overestimate it. The estimate is the former, and the
        interval spans both.
        """
        everything = self._thinned(torch.ones_like(self.data.terminated))
        own, fold = self.linearized(method.policy, everything), assign_folds(self.segment, 2, self._generator()) == 0
        first, second = (
            self.linearized(_refitted(method, self.data[half]).policy, self._thinned(~half)) for half in (fold, ~fold)
        )
        return self._summary([first.midway(second), own], self.linearized(None, everything), confidence, resamples)

    def logged(self, group: Tensor | None = None) -> Linearized:
        """The logged policy's return, with the influence of each segment or of each transition's ``group``."""
        return self.linearized(None, self._thinned(torch.ones_like(self.data.terminated)), group)

    def check_support(self, policy: Policy) -> None:
        """Raise `CannotEstimateError` if ``policy`` too often takes an action that the logs lack."""
        self._solved(policy, self.data[self._thinned(torch.ones_like(self.data.terminated))], self.starts)

    def start_probs(self, policy: Policy, starts: Tensor) -> Tensor:
        """The ``(m, n_actions)`` probabilities of ``policy`` at start states."""
        return action_probabilities(check_callable("policy", policy), starts, self.n_actions, self._masks_at(starts))

    def linearized(self, policy: Policy | None, usable: Tensor, group: Tensor | None = None) -> Linearized:
        """The return of ``policy``, or of the logged policy if it is None, from the ``usable`` transitions."""
        group, chosen = (
            self.segment if group is None else group,
            spread_rows(len(self.starts), _MAX_STARTS, usable.device),
        )
        fit, unseen = self._solved(policy, self.data[usable], self.starts[chosen])
        effective = float(fit.occupancy.sum().square() / fit.occupancy.square().sum())
        if policy is not None and effective < _FEWEST_EFFECTIVE:
            raise CannotEstimateError(
                f"The logs seldom go where the policy does: its return would rest on about {max(effective, 1):.0f} of "
                f"their {len(fit.errors):,} transitions."
            )
        influence = fit.values.new_zeros(int(group.max()) + 1).index_add_(0, group[usable], fit.occupancy * fit.errors)
        value = float(fit.values.mean())
        if self.first is not None:
            influence.index_add_(0, group[self.first[chosen]], (fit.values - value) / len(fit.values))
        stake = fit.spread + root_mean_square(fit.errors[fit.occupancy != 0])
        doubt, counted = unseen * stake, usable.nonzero()[:, 0][fit.occupancy != 0]
        if not self.data.terminated[counted].any() and self.data.reward[counted].diff().count_nonzero() == 0:
            # The sample variance is zero, yet any other logged reward may occur once in ``effective`` steps.
            doubt += float(fit.occupancy.sum()) / effective * (self.bounds.high - self.bounds.low)
        return Linearized(value, influence, value - fit.coarse, doubt)

    def _solved(self, policy: Policy | None, data: Transitions, starts: Tensor) -> tuple[StartValues, float]:
        """The values, and the discounted number of steps at which the logs lack the policy's action."""
        if policy is None:
            return start_values(data, None, starts, self.gamma, self._generator(), self._propensities), 0.0
        assert data.action is not None
        first = self.start_probs(policy, starts)
        probs = action_probabilities(policy, data.state, self.n_actions, data.action_mask)
        if not (agrees := taken(probs, data.action) > 0).any():
            raise CannotEstimateError(_unseen_message(data, 1.0, "steps", probs.sum(0)))
        fit = start_values(data, probs, starts, self.gamma, self._generator(), self._propensities)
        horizon = float(fit.occupancy.sum())
        if self.gamma == 1 and not (data.terminated[agrees].any() and 0 < horizon < _ENDLESS):
            raise CannotEstimateError("With gamma=1 a return needs an end, but in the logs this policy has none.")
        visits = torch.cat([torch.ones_like(first[:, 0]) / len(first), fit.occupancy.abs() * data.discount(self.gamma)])
        later = action_probabilities(policy, data.next_state, self.n_actions, data.next_legal)
        masks = None if data.next_legal is None else torch.cat([self._masks_at(starts), data.next_legal])  # type: ignore[list-item]
        wanted = visits[:, None] * torch.cat([first, later])
        unseen = self._unseen(data, torch.cat([starts, data.next_state]), masks, wanted)
        steps, first_steps = float(unseen.sum() / visits.sum()), float(unseen[: len(starts)].sum())
        if steps > _UNSEEN_STEPS:
            raise CannotEstimateError(_unseen_message(data, steps, "steps", unseen.sum(0)))
        if first_steps > _UNSEEN_STARTS:
            raise CannotEstimateError(_unseen_message(data, first_steps, "first steps", unseen[: len(starts)].sum(0)))
        return fit, steps * horizon

    def _unseen(self, data: Transitions, state: Tensor, mask: Tensor | None, wanted: Tensor) -> Tensor:
        """The ``(n, n_actions)`` weights ``wanted``, zeroed where the logs take the action in or near the state."""
        tried = torch.zeros(len(data) + 1, self.n_actions, dtype=torch.bool, device=state.device)
        tried[find_rows(data.state, data.state), data.action] = True
        unseen = wanted * ~tried[find_rows(state, data.state)]
        if data.spaces.one_hot or unseen.sum() < _NEGLIGIBLE * wanted.sum():
            return unseen
        evidence = self.support(state, mask)
        return unseen * ~(evidence.usual | (evidence.counts >= _TRACE))

    def _propensities(self, data: Transitions) -> Tensor:
        assert data.action is not None
        return taken(self.support(data.state, data.action_mask).shares, data.action)

    @cached_property
    def support(self) -> Support:
        """The logged policy, and where the logs tried each action."""
        support = Support().to(self.starts.device)
        support.fit(self.data[spread_rows(len(self.data), _MAX_ROWS, self.starts.device)], self._generator())
        return support

    def _summary(self, returns: list[Linearized], logged: Linearized, confidence: float, resamples: int) -> Estimate:
        """The first of ``returns``, with intervals that span those of all."""
        ends = [end for one in returns for end in one.interval(confidence)]
        gains = [end for one in returns for end in one.less(logged).interval(confidence)]
        value, influence = returns[0][:2]
        draws = value + influence.norm() * torch.randn(resamples, generator=self._generator()).to(influence)
        estimate = Estimate(value, min(ends), max(ends), draws, logged.value, min(gains), max(gains))
        estimate, (low, high) = estimate.within(self.bounds), self.bounds
        if min(max(ends) - min(ends), 2 * (estimate.high - estimate.low)) > (high - low) > 1e-6 * self.bounds.magnitude:
            raise CannotEstimateError(
                "The logs follow the policy for too few steps at a time. They say no more than the rewards do: that "
                f"its return lies between {low:.4g} and {high:.4g}."
            )
        return estimate

    def _thinned(self, usable: Tensor) -> Tensor:
        """``usable``, with random whole segments dropped if it is too large for memory."""
        if usable.sum() <= _MAX_ROWS:
            return usable
        place = shuffled(int(self.segment.max()) + 1, self._generator(), usable.device)[self.segment]
        order = place.argsort(stable=True)
        return torch.zeros_like(usable).index_fill_(0, order[usable[order]][:_MAX_ROWS], True)

    def _masks_at(self, state: Tensor) -> Tensor | None:
        return None if self.data.action_mask is None else masks_at(state, self.data.state, self.data.action_mask)[0]

    def _generator(self) -> torch.Generator:
        """A generator with a fixed seed, so that two policies that take the same actions get the same features."""
        return torch.Generator().manual_seed(self.seed)


def first_rows(data: Transitions) -> Tensor:
    """The index of each episode's first transition, in data that are sorted by episode."""
    if data.episode is None:
        raise ValueError("data has no episode column, so its start states are unknown. Pass start_states.")
    begins = data.episode.diff(prepend=data.episode[:1] - 1) != 0
    if not (begins | (data.continues | data.truncated).roll(1)).all():
        raise ValueError(
            "The rows of an episode do not follow on from each other, so its start is unknown. Pass start_states."
        )
    return begins.nonzero()[:, 0]


def _refitted(method: Method, data: Transitions) -> Method:
    twin = copy.deepcopy(method)
    with warnings.catch_warnings(action="ignore"):  # its policy is evaluated whether or not it converged
        policy_iteration(twin, data)
    return twin


def _unseen_message(data: Transitions, share: float, steps: str, weights: Tensor) -> str:
    return (
        f"At {share:.0%} of its {steps} the policy takes an action that the logs never take in or near that state, so "
        f"they cannot value it. Most often it takes action {data.spaces.actions.name(int(weights.argmax()))} there."
    )
