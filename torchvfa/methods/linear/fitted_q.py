"""Fitted Q-iteration with linear least squares."""

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces
from torchvfa.inputs import check_count
from torchvfa.methods.base import Diagnostics, DivergenceError, Method
from torchvfa.methods.linear.batch import Target, room_for
from torchvfa.methods.linear.contraction import PRIOR_ROWS
from torchvfa.methods.linear.least_squares import Prior
from torchvfa.methods.linear.lspe import LSPE, TRIAL_STEPS
from torchvfa.methods.linear.table import Chunk, FeatureTable
from torchvfa.methods.targets import taken
from torchvfa.nn.features import Features

_TOLERANCE = 1e-9
_FIRST_JUMP = 16
_JUMP_POLICIES = 4
_OVERSHOOT = 10


class FittedQ(LSPE):
    """Fitted Q-iteration (Ernst, Geurts & Wehenkel, 2005): from zero, regress Q on r + γ·max Q′ until it settles.

    Whenever the number of sweeps doubles, it tries to jump to their limit. It accepts weights that evaluate their own
    greedy policy and attract the sweeps around them. Given a policy, or data without actions, it evaluates as `LSPE`.

    Args:
        features, gamma: As for `LinearMethod`.
        ridge: By default, the least of a few small ones with which the values do not run away.
        n_actions: By default, inferred from the data.
        max_sweeps: Where it stops if the values keep moving. ``policy/converged`` is then 0.
    """

    controls = True
    additive = False
    _update = Method._update

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        ridge: float | None = None,
        n_actions: int | None = None,
        max_sweeps: int = 1000,
    ) -> None:
        super().__init__(features, gamma=gamma, ridge=ridge, n_actions=n_actions)
        self.max_sweeps = check_count("max_sweeps", max_sweeps)

    def _infers_actions(self, spaces: Spaces) -> bool:
        return spaces.n_actions is not None

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        table = FeatureTable(self._phi, batches, room=room_for(batches))
        return self._learn(table, self._target(policy, table.k))

    def _learn(self, table: FeatureTable, target: Target, *, iterating: bool = False) -> Diagnostics:
        if not isinstance(target, Tensor):
            return super()._learn(table, target)
        self._accumulate(table, torch.zeros_like(target))
        for prior_rows in PRIOR_ROWS if self.ridge is None else [0]:
            progress = self._iterate(table, self._prior(table, target, prior_rows))
            if progress:
                return self._report(table, self.weights) | progress | {"solver/prior_rows": prior_rows}
        raise DivergenceError(
            f"FittedQ diverged: its values grew to {_OVERSHOOT} times the largest possible return. "
            "Raise the ridge, or use an averager such as KBRL, which always converges."
        )

    def _iterate(self, table: FeatureTable, prior: Prior | None) -> Diagnostics | None:
        """Sweep from zero, or from the prior's weights, and keep the result. None means that the values ran away."""
        regress, n = self._regression(prior), self.moments.scales.count
        reach = max(float(chunk.data.reward.abs().max()) for chunk in table)
        previous = torch.zeros_like(self.moments.targets)
        weights, bound = (previous.T + prior.weights[:, None], abs(prior.level)) if prior else (previous.T, 0.0)
        for sweeps in range(1, self.max_sweeps + 1):
            moments, largest = self._sweep(table, weights)
            bound = reach + self.gamma * bound
            if not largest <= _OVERSHOOT * bound:
                return None
            weights = regress((moments / n).view(-1, 1)).view(-1, table.k).T
            settled = bool(((moments - previous).abs() <= _TOLERANCE * moments.abs()).all())
            if not settled and sweeps >= _FIRST_JUMP and sweeps.bit_count() == 1:
                limit = self._limit(table, weights, prior)
                weights, settled = (weights, False) if limit is None else (limit, True)
            if settled:
                break
            previous = moments
        self._set_weights(weights)
        return {"solver/steps": sweeps, "policy/converged": float(settled)}

    def _sweep(self, table: FeatureTable, weights: Tensor) -> tuple[Tensor, float]:
        """Φᵀy for each action, ``(n_actions, k)``, where y = r + γ·max Q′, and the largest |y|."""
        moments, largest = weights.new_zeros(weights.T.shape), 0.0
        for chunk in table:
            data = chunk.data
            assert data.action is not None
            targets = torch.addcmul(data.reward, data.discount(self.gamma), chunk.predict(weights).next_values.amax(1))
            by_action = weights.new_zeros(len(moments), len(data)).scatter_(0, data.action[None], targets[None])
            moments += (chunk.phi.t() @ by_action.T).T if chunk.phi.is_sparse else by_action @ chunk.phi
            largest = max(float(targets.abs().max()), largest)
        return moments, largest

    def _limit(self, table: FeatureTable, weights: Tensor, prior: Prior | None) -> Tensor | None:
        """An attracting fixed point of the sweeps, if a few policy evaluations from ``weights`` find one."""
        for _ in range(_JUMP_POLICIES):
            self._accumulate(table, weights)
            policy, weights = weights, self._fixed_point(prior).view(-1, table.k).T
            if all(_agree(chunk, policy, weights) for chunk in table):
                return weights if self._contracts(self.grams, prior, TRIAL_STEPS) else None
        return None


def _agree(chunk: Chunk, policy: Tensor, weights: Tensor) -> bool:
    """Whether the actions that are greedy in the weights ``policy`` are also greedy in ``weights``, up to rounding."""
    followed, values = chunk.predict(policy).greedy, chunk.predict(weights).next_values
    loss = values.amax(1) - taken(values, followed)
    return bool((loss * ~chunk.data.terminated).max() <= _TOLERANCE * values.abs().max())
