"""Fitted Q-iteration with linear least squares."""

import contextlib
import itertools
import math

import torch
from torch import Tensor

from torchvfa.data import Batches, Spaces
from torchvfa.functional import effective_horizon, taken
from torchvfa.inputs import check_count, check_number
from torchvfa.methods.core import Chunk, Diagnostics, DivergenceError, FeatureTable, Moments, TDTargets, fixed_point
from torchvfa.methods.core.coverage import find_gaps
from torchvfa.methods.core.feature_table import Target
from torchvfa.methods.core.moments import action_sums, add_switches
from torchvfa.methods.linear.batch import BatchMethod, room_for
from torchvfa.methods.linear.contraction import PRIOR_ROWS, TRIAL_STEPS, Projection
from torchvfa.methods.linear.equations import Prior, solve_moments
from torchvfa.methods.linear.lspe import LSPE
from torchvfa.nn.features import Features

_TOLERANCE = 1e-9  # relative. Regressions on overlapping features have rounding errors of about a hundredth of this
_FIRST_JUMP = 16  # sweeps. By then the greedy policy is usually close enough for policy iteration to finish the job
_JUMP_POLICIES = 16  # the most policies in a jump, about twice what LSPI takes when it converges
_OVERSHOOT = 10  # times the largest possible return: a converging iteration stays well below this


class _Runaway(Exception):
    """The targets are so far outside the range of the returns that the iteration must be diverging."""


class _GreedyMoments:
    """The moments of successive greedy policies. Each is updated from the last, over the transitions that differ."""

    def __init__(self, table: FeatureTable, weights: Tensor, gamma: float) -> None:
        self.table, self._weights, self._gamma = table, weights, gamma
        self.moments = Moments.of(table, weights, gamma=gamma, n_actions=weights.shape[1])
        self._gaps: Tensor | None = None

    def follow(self, weights: Tensor, gaps: Tensor) -> int:
        """Switch to the policy that is greedy in ``weights``. Returns the number of successors where it is better."""
        improved = 0
        for chunk in self.table:
            old, now = chunk.predict(self._weights, self._gaps).greedy, chunk.predict(weights, gaps)
            add_switches(self.moments.sums, chunk, old, now.greedy, self._gamma)
            gains = (taken(now.next_values, now.greedy) - taken(now.next_values, old)) * ~chunk.data.terminated
            improved += int((gains > _TOLERANCE * now.next_values.abs().max()).sum())
        self._weights, self._gaps = weights, gaps
        return improved


class FittedQ(BatchMethod):
    """Fitted Q-iteration (Ernst, Geurts & Wehenkel, 2005): from zero, regress Q on r + γ·max Q′ until it converges.

    Each time the number of sweeps doubles, it tries to jump to their limit by policy iteration. It accepts the result
    only if that is a fixed point that attracts the sweeps. Given a policy, or data without actions, it evaluates as
    `LSPE` does.

    Args:
        features, gamma: As for `LinearMethod`.
        ridge: By default, the smallest of a few small ridges with which the values do not diverge.
        n_actions: By default, inferred from the data.
        max_sweeps: The limit on sweeps. If it is reached, ``fit`` warns and ``policy/converged`` is 0.
    """

    controls = True
    prior_rows: tuple[float, ...] = PRIOR_ROWS  # the default ridges, which are tried in turn

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        ridge: float | None = None,
        n_actions: int | None = None,
        max_sweeps: int = 1000,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions)
        self.ridge = None if ridge is None else check_number("ridge", ridge, 0)
        self.max_sweeps = check_count("max_sweeps", max_sweeps)

    def _infers_actions(self, spaces: Spaces) -> bool:
        return spaces.n_actions is not None

    def tabulate(self, batches: Batches) -> FeatureTable:
        return FeatureTable(self._phi, batches, room=room_for(batches))

    def learn(self, table: FeatureTable, target: Target) -> Diagnostics:
        if not isinstance(target, Tensor):
            lspe = LSPE(self._phi, gamma=self.gamma, ridge=self.ridge, n_actions=self.n_actions).to(self.device)
            diagnostics = lspe.learn(table, target)
            self._adopt(lspe)
            return diagnostics
        greedy = _GreedyMoments(table, torch.zeros_like(target), self.gamma)
        projection = Projection.of(table, greedy.moments, self.ridge)
        self.gaps = find_gaps(projection.scales)
        for prior_rows in self.prior_rows if self.ridge is None else [0]:
            with contextlib.suppress(_Runaway):
                progress = self._iterate(greedy, projection, projection.prior(prior_rows))
                return self.report(table, self.weights) | progress | {"solver/prior_rows": prior_rows}
        raise DivergenceError(
            f"FittedQ diverged: its values grew to {_OVERSHOOT} times the largest possible return. "
            "Raise the ridge, or use an averager such as KBRL, which always converges."
        )

    def _iterate(self, greedy: _GreedyMoments, projection: Projection, prior: Prior | None) -> Diagnostics:
        """Sweep from zero, or from the prior's weights, and keep the result.

        Convergence is tested on each feature's weighted mean of the targets. Unlike the weights, those have the scale
        of the values, and do not magnify rounding errors.
        """
        table = greedy.table
        regress, scales = projection.regression(prior), projection.scales
        masses = (projection.grams.diagonal(0, 1, 2) / scales.heights().clamp_min(1e-150)).clamp_min(1e-300)
        reach = max(float(chunk.data.reward.abs().max()) for chunk in table)
        self._set_weights(torch.zeros_like(masses).T + (prior.weights[:, None] if prior else 0))
        sweeps = itertools.count(1)

        def sweep(_: Tensor) -> Tensor:
            bound = reach * effective_horizon(self.gamma, next(sweeps)) + (abs(prior.level) if prior else 0)
            sums = torch.stack([self._target_sums(chunk, _OVERSHOOT * bound) for chunk in table]).sum(0)
            self._set_weights(regress(sums / scales.count))
            return sums / masses

        def jump(_: Tensor, done: int) -> bool:
            return done >= _FIRST_JUMP and done.bit_count() == 1 and self._jump(greedy, projection, prior)

        start = torch.zeros_like(masses)
        return fixed_point(
            sweep, start, tolerance=_TOLERANCE, max_steps=self.max_sweeps, cycle=1, solved=jump
        ).diagnostics

    def _target_sums(self, chunk: Chunk, limit: float) -> Tensor:
        """Φᵀy for each action, ``(n_actions, k)``, where y = r + γ·max Q′ must stay within ``limit``."""
        now, data = self.predict(chunk), chunk.data
        targets = TDTargets(data.reward, data.discount(self.gamma), next_mask=now.next_mask)(now.next_values)
        if not targets.abs().max() <= limit:
            raise _Runaway
        return action_sums(chunk, targets, self.n_actions)

    def _jump(self, greedy: _GreedyMoments, projection: Projection, prior: Prior | None) -> bool:
        """Adopt an attracting fixed point of the sweeps, if policy iteration from here makes steady progress to one."""
        greedy.follow(self.weights, self.gaps)
        fewest = math.inf
        for _ in range(_JUMP_POLICIES):
            weights = solve_moments(greedy.moments, self.ridge, prior)
            if not weights.isfinite().all() or (improved := greedy.follow(weights, self.gaps)) >= fewest:
                break
            if not improved:
                if attracts := projection.contracts(greedy.moments, prior, TRIAL_STEPS):
                    self._set_weights(weights)
                return attracts
            fewest = improved
        return False
