"""Kernel least-squares policy iteration (Xu, Hu & Lu, 2007)."""

import math
from functools import partial, reduce
from typing import NamedTuple

from torch import Tensor

from torchvfa.data import Batches, MaskedPolicy, Policy, Spaces
from torchvfa.data.policies import UniformPolicy
from torchvfa.data.states import distinct_rows
from torchvfa.functional import Bounds, clip_in_order, greedy_actions, return_bounds
from torchvfa.inputs import check_number
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.methods.core.support import Support
from torchvfa.methods.kernel.base import KernelMethod, Kernels, pessimistic_prior_mean
from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.lspi import DictionaryLSPI
from torchvfa.methods.kernel.model_selection import choose_kernel
from torchvfa.methods.kernel.steps import Steps, state_points
from torchvfa.methods.kernel.tuning import TUNING_ROWS, open_parts, scaled_widths
from torchvfa.nn.kernels import Kernel

_NOISES = (1, 0.3, 0.1, 0.03, 0.01)  # times k(s, s). Close enough for each policy to start the next
_EVALUATION_NOISE = 0.1  # a given policy's next actions may lie off the data, and it has no optimality error
_NARROWING = 0.65  # about doubles the number of centres on a two-dimensional task
_MAX_NARROWINGS = 16  # for one dictionary: a factor of 1,000, which undoes the widest kernel that tuning can give
_GROWTH = 1.4, 4  # a narrower dictionary has this times the centres, plus this many. Fewer may add only useless terms
_CLEAR_GAIN = 0.95  # a narrower kernel must get below this share of the error, since more weights always gain a little
_LARGE_GAIN = 0.75  # below this share, the error is mostly the kernel's, and a still narrower one is worth its time
_TRANSITIONS_PER_WEIGHT = 2  # with fewer, the optimality error on the data falls merely because the fit interpolates
_ERROR = "value/optimality_error"


class _Solution(NamedTuple):
    """The result of policy iteration on one dictionary.

    Attributes:
        weights: ``(m, n_actions)``, on the dictionary's features.
        stage: The regulariser's place in the sequence that was tried.
    """

    dictionary: Dictionary
    weights: Tensor
    prior_mean: Tensor
    stage: int
    diagnostics: Diagnostics

    def improves_on(self, other: "_Solution", share: float) -> bool:
        """Whether this one has converged, with less than ``share`` of the other's optimality error."""
        return bool(self.diagnostics[CONVERGED]) and self.diagnostics[_ERROR] < share * other.diagnostics[_ERROR]


class _GreedyPolicy(MaskedPolicy):
    """The greedy policy of a solution."""

    def __init__(self, solution: _Solution) -> None:
        self._solution = solution

    def __call__(self, state: Tensor, action_mask: Tensor | None = None) -> Tensor:
        features = self._solution.dictionary.features(state_points(state))
        return greedy_actions(features @ self._solution.weights, action_mask)


class KLSPI(KernelMethod):
    """`policy_iteration` with `LSTD`, on the features of a dictionary of states. Each action has its own weights.

    Args:
        kernel, gamma, seed: As for `KernelMethod`. Widths that are None are tuned as by `KernelModel` for the uniform
            policy. Optimal values have sharper ridges, so the widths then shrink while the optimality error falls.
        noise: The regulariser. Each evaluation is a `KernelModel` with both regularisers at this value. None starts
            with a strong one, because greedy successors lie off the data, and lowers it while the optimality error
            falls. None also moves Q's prior mean from zero to the low end of the values.
        n_actions: By default, inferred from the data.
        max_centers: The most states in the dictionary.
        tolerance: A state joins the dictionary only if the centres miss more than this share of its k(s, s).

    Attributes:
        weights: ``(m, n_actions)``.
        bounds: The range of returns that the rewards allow, to which Q is clipped. Empty if ``noise`` is given.
    """

    controls = True

    bounds: Tensor

    def __init__(
        self,
        kernel: Kernels = None,
        *,
        gamma: float,
        noise: float | None = None,
        n_actions: int | None = None,
        max_centers: int | None = 300,
        tolerance: float | None = 1e-3,
        seed: int = 0,
    ) -> None:
        super().__init__(
            kernel, gamma=gamma, n_actions=n_actions, max_centers=max_centers, tolerance=tolerance, seed=seed
        )
        self.noise = None if noise is None else check_number("noise", noise, 0)
        self._check_state_kernel("keeps separate weights for each action")
        self.register_fitted("bounds")

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def _estimates(self, state: Tensor) -> Tensor:
        if not len(self.weights):
            return super()._estimates(state)
        q = self.fitted_kernel.gram(state, self.centers) @ self.weights + self.prior_mean
        return clip_in_order(q, *self.bounds) if len(self.bounds) else q

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        n_actions = len(self._actions())
        count, sample = self._survey(self._stream(batches, policy or UniformPolicy(n_actions)), batches.communicator)
        candidates, small = self._candidates(), sample.thinned(TUNING_ROWS)
        choice = choose_kernel(candidates, small, self.gamma, self._capacity, centered=sample.never_ends(self.gamma))
        self._check_room(min(self._capacity, count) * n_actions, 4)
        self.support = Support.of(sample.state, sample.action, self.n_actions)
        data = Batches(
            batches.whole() if count == len(sample) else batches,
            self.support.restrict if policy is None else lambda batch: batch,
            communicator=batches.communicator,
        )
        data.in_memory = count == len(sample)  # otherwise only as many features are cached as for a stream
        bounds = reduce(Bounds.union, (return_bounds(batch.reward, batch.discount(self.gamma)) for batch in data))
        solve = partial(self._solve, data=data, count=count, sample=sample, bounds=bounds, policy=policy)

        best, given = solve(self._covering(candidates[choice].kernel, sample)), self._state_kernel(choice)
        narrows, most = policy is None and bool(open_parts(given)), count // (_TRANSITIONS_PER_WEIGHT * n_actions)
        while narrows and (narrower := self._narrower(best.dictionary, given, sample, most)):
            trial = solve(narrower, best)
            narrows, best = (
                trial.improves_on(best, _LARGE_GAIN),
                trial if trial.improves_on(best, _CLEAR_GAIN) else best,
            )
        self.dictionary, self._choice = best.dictionary, choice
        self.weights, self.prior_mean = best.dictionary.unwhiten(best.weights), best.prior_mean
        self.bounds = self.weights.new_tensor(bounds if self.noise is None else [])
        return best.diagnostics

    def _covering(self, kernel: Kernel, sample: Steps) -> Dictionary:
        """A dictionary of states whose centres cover the sample."""
        points = state_points(sample.state)
        dictionary = Dictionary(kernel, points.new_ones(1, 1))
        size = float(dictionary.diagonal(points).mean())
        least_noise = _NOISES[-1] * size if self.noise is None else self.noise
        dictionary.cover(points, self._tolerance_for(least_noise, dictionary, points), self._capacity)
        return dictionary

    def _narrower(self, dictionary: Dictionary, given: Kernel, sample: Steps, most: int) -> Dictionary | None:
        """A dictionary with narrower tuned widths and clearly more centres, if there is one of at most ``most``."""
        wanted = min(_GROWTH[0] * len(dictionary) + _GROWTH[1], len(distinct_rows(sample.state)[0]))
        if not len(dictionary) < wanted <= min(most, self._capacity):
            return None
        for _ in range(_MAX_NARROWINGS):
            dictionary = self._covering(scaled_widths(dictionary.kernel, given, _NARROWING), sample)
            if len(dictionary) >= wanted:
                return dictionary if len(dictionary) <= most else None
        return None

    def _solve(
        self,
        dictionary: Dictionary,
        start: _Solution | None = None,
        *,
        data: Batches,
        count: int,
        sample: Steps,
        bounds: Bounds,
        policy: Policy | None,
    ) -> _Solution:
        """Evaluate ``policy``, or else run policy iteration under ever weaker regularisers.

        That starts from the policy and the regulariser of ``start``, or else from the uniform policy.
        """
        size = float(dictionary.diagonal(state_points(sample.state)).mean())
        shares = _NOISES[start.stage if start else 0 :] if policy is None else [_EVALUATION_NOISE]
        noises = [size * share for share in shares] if self.noise is None else [self.noise]
        prior_mean = pessimistic_prior_mean(sample.reward, ~sample.alive, self.gamma) if self.noise is None else None
        with self.device:
            lspi = DictionaryLSPI(dictionary, data, sample.thinned(TUNING_ROWS), self.gamma, prior_mean, bounds)

        def solution(diagnostics: Diagnostics, noise: float) -> _Solution:
            stage = noises.index(noise) + (start.stage if start else 0)
            return _Solution(
                dictionary, lspi.lstd.weights, lspi.prior_mean, stage, diagnostics | {"model/noise": noise}
            )

        first = policy or (_GreedyPolicy(start) if start else UniformPolicy(sample.n_outputs))
        best, least = solution(lspi.evaluate(first, noises[0] / count), noises[0]), (math.inf, math.inf)
        for noise in noises if policy is None else ():
            last = lspi.improve(noise / count)
            # Flat values have small errors too, so the error is measured against the spread of the values.
            score = -last[CONVERGED], last[_ERROR] / max(lspi.spread, 1e-300)
            if score >= least:
                break
            best, least = solution(last, noise), score
        return best
