"""KLSPI's policy iteration on a fixed dictionary."""

from functools import partial

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Transitions
from torchvfa.functional import Bounds, taken
from torchvfa.linalg import add_gram, root_mean_square
from torchvfa.methods.core import Chunk, Diagnostics, FeatureTable, TDTargets
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.methods.core.fixed_point import fixed_point, step_tolerance
from torchvfa.methods.core.moments import action_sums
from torchvfa.methods.iteration import Iteration
from torchvfa.methods.kernel.base import prior_shift
from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.matrices import cholesky
from torchvfa.methods.kernel.steps import Steps, state_points
from torchvfa.methods.linear import LSTD
from torchvfa.methods.linear.batch import room_for

_MAX_ITERATIONS = 15  # few, because each is a full solve, and value iteration takes over from a policy that wavers
_PRIOR_MOVES = 3  # each move of the prior mean is exact for its policy, and the policy hardly depends on the last one
_MAX_SWEEPS = 1200  # twelve horizons at γ = 0.99, without extrapolation
_PATIENCE = 200  # sweeps in which the step has not shrunk: two horizons at γ = 0.99
_STEP = 0.7  # partial steps damp the oscillations of least-squares value iteration
_SETTLED = 0.01  # how far from their limit the sweeps may leave the values, as a share of their size


class DictionaryLSPI:
    """Policy iteration on a dictionary's features. The weights represent Q minus a prior mean.

    Args:
        sample: Some of the ``data``, at which the prior mean is compared with the values.
        prior_mean: A first guess, which then follows the low end of the values. None keeps it at zero.
        bounds: The range of returns that the rewards allow.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        data: Batches,
        sample: Steps,
        gamma: float,
        prior_mean: Tensor | None,
        bounds: Bounds,
    ) -> None:
        self._data, self._sample, self._follows = data, sample, prior_mean is not None
        self._bounds = bounds
        self._features = dictionary.features(state_points(sample.state))
        self._new_lstd = partial(
            LSTD, lambda state: dictionary.features(state_points(state)), gamma=gamma, n_actions=sample.n_outputs
        )
        self.lstd, self.prior_mean = self._new_lstd(), torch.zeros(()).double() if prior_mean is None else prior_mean
        self.lstd.avoids_gaps = False  # the low prior mean and the masks already keep the policy off untried actions
        self._iteration: Iteration | None = None

    @property
    def spread(self) -> float:
        """The standard deviation of the present values at the sample."""
        return float(self._at_sample(self.lstd.weights).std(correction=0))

    def evaluate(self, policy: Policy, ridge: float) -> Diagnostics:
        """Find the values of ``policy``."""
        self.lstd.ridge = ridge
        diagnostics = self.lstd.fit(self._rewarded(1.0, -self.prior_mean), policy)
        self._move_prior(policy)
        return diagnostics

    def improve(self, ridge: float) -> Diagnostics:
        """Run policy iteration from the present policy, and again if the result moves the prior mean."""
        self.lstd.ridge = ridge
        weights, prior_mean = self.lstd.weights, self.prior_mean
        for _ in range(_PRIOR_MOVES):
            if self._iteration is None:
                data = self._rewarded(1.0, -self.prior_mean)
                self._iteration = Iteration(self.lstd, data, max_iterations=_MAX_ITERATIONS)
            self._iteration.restart()
            diagnostics = self._iteration.run()[-1]
            if self._follows and not diagnostics[CONVERGED]:
                if self.prior_mean is not prior_mean:  # undo the move, since it followed values that did not converge
                    self.prior_mean, self._iteration = prior_mean, None
                return self._sweep(weights, ridge)
            if not self._move_prior(self.lstd.policy):
                break
        return diagnostics

    def _sweep(self, weights: Tensor, ridge: float) -> Diagnostics:
        """Find the same fixed point by value iteration, whose clipped targets change smoothly where policies cycle."""
        data, gamma, n_actions = self._rewarded(1.0, -self.prior_mean), self.lstd.gamma, weights.shape[1]
        table = FeatureTable(self.lstd.features, data, room=room_for(data))
        bounds = Bounds(*(bound - float(self.prior_mean) for bound in self._bounds))
        grams, count = weights.new_zeros(n_actions, len(weights), len(weights)), 0
        for chunk in table:
            count += len(chunk.data)
            for action, gram in enumerate(grams):
                add_gram(gram, chunk.phi[chunk.data.action == action])
        lower = torch.stack([cholesky(gram, ridge * count) for gram in grams])
        inverse = torch.linalg.inv(lower)  # iterate in an orthonormal basis, where a step is as large as Q's change

        def to_weights(values: Tensor) -> Tensor:
            return (inverse.mT @ values)[..., 0].T

        def targets(chunk: Chunk, weights: Tensor) -> Tensor:
            return TDTargets.of(chunk.data, gamma=gamma, n_actions=n_actions)(chunk.next_phi @ weights, bounds)

        def backup(values: Tensor) -> Tensor:
            weights = to_weights(values)
            sums = torch.stack([action_sums(chunk, targets(chunk, weights), n_actions) for chunk in table]).sum(0)
            return values.lerp(inverse @ sums[..., None], _STEP)

        tolerance = _STEP * step_tolerance(gamma, _SETTLED)
        result = fixed_point(
            backup,
            lower.mT @ weights.T[..., None],
            tolerance=tolerance,
            max_steps=_MAX_SWEEPS,
            patience=_PATIENCE,
            extrapolate=gamma < 1,
        )
        self.lstd.weights = weights = to_weights(result.values).contiguous()
        errors = [targets(chunk, weights) - taken(chunk.phi @ weights, chunk.data.action) for chunk in table]  # type: ignore[arg-type]
        error = root_mean_square(torch.cat(errors))
        report = {"value/bellman_error": error, "value/optimality_error": error, "basis/n_active": len(weights)}
        return report | result.diagnostics

    def _at_sample(self, weights: Tensor) -> Tensor:
        return taken(self._features @ weights, self._sample.action)

    def _move_prior(self, policy: Policy) -> bool:
        """Move the prior mean to the low end of the values, unless it is near there. Return whether it moved."""
        values = self._at_sample(self.lstd.weights)
        low, span = prior_shift(values, torch.ones_like(values)), values.max() - values.min()
        if not self._follows or -span / 4 <= low <= span:
            return False
        kept = self._new_lstd(ridge=self.lstd.ridge).to(values.device)
        kept.fit(self._rewarded(0.0, 1.0), policy)
        shift = prior_shift(values, self._at_sample(kept.weights))
        self.lstd.weights, self.prior_mean = self.lstd.weights - shift * kept.weights, self.prior_mean + shift
        self._iteration = None
        return True

    def _rewarded(self, scale: float, shift: Tensor | float) -> Batches:
        """The data with transformed rewards, under which Q is ``scale`` times the true one, plus ``shift``."""

        def rewarded(batch: Transitions) -> Transitions:
            return batch.with_reward(scale * batch.reward + shift * (1 - batch.discount(self.lstd.gamma)))

        data = Batches(self._data, rewarded, communicator=self._data.communicator)
        data.in_memory = self._data.in_memory
        return data
