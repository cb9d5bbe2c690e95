"""The default agent."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.adapt import eliminate
from torchvfa.data import Batches, Exploration, Policy, Spaces, Transitions
from torchvfa.functional import greedy_actions
from torchvfa.inputs import check_count, check_memory, check_number
from torchvfa.methods.adaptive.action_ridge import ActionRidge, action_grams
from torchvfa.methods.adaptive.memory import Memory
from torchvfa.methods.adaptive.network import GaussianNetwork
from torchvfa.methods.adaptive.novelty import NOVELTY_GAMMA, common_value, with_crowding_costs
from torchvfa.methods.adaptive.relevance import unpredictable, without_noise
from torchvfa.methods.adaptive.returns import Returns
from torchvfa.methods.adaptive.table import Table
from torchvfa.methods.adaptive.units import Units, choose, propose, shape
from torchvfa.methods.base import Diagnostics
from torchvfa.methods.targets import root_mean_square

_CANDIDATES, _SCORING_ROWS, _GROWTH = 250, 2500, 30
_SHAPING_STEPS, _ROWS_PER_SHAPING_STEP = 60, 30
_UNITS_PER_ROOT_ROW = 2.0
_WORTH = 4.0  # a unit stays while it explains this many times the mean squared error
_RANDOM_STEPS, _SHORTEST_ROUND = 1000, 500
_LONGEST_HOLD, _SHORTEST_HOLD, _LONG_HOLD_ROWS = 60, 4, 10_000
_EPSILON, _EPSILON_ROWS = 0.09, 5000
_MAX_FIT_ROUNDS = 30
MAX_COORDINATES = 4096


class AdaptiveQ(GaussianNetwork):
    """Batch Q iteration on a Gaussian network that sizes and shapes itself. It needs no features and no tuning.

    An update adds the new rows to its memory, then makes one round: it shapes the units by gradient steps, adds the
    candidates that best explain the Bellman residual, removes the units that no longer pay, and runs ``sweeps`` of
    least-squares Q(λ) iteration. ``fit`` repeats rounds until the values settle.

    While the data give every policy the same value, as before a sparse reward is found, the network learns the way to
    rarely visited states instead, and the policy breaks its ties by that.

    Discrete observations get a `Table` in place of units and memory, which solves the model that the data imply.

    Args:
        gamma: The discount, in [0, 1].
        lam: The trace parameter λ, in [0, 1].
        gap: Training widens the gaps between actions by 1/(1 − gap). The values that it returns are not widened.
        shrinkage: How strongly actions are pulled toward their common value, in samples.
        sweeps: Q(λ) iterations in a round.
        capacity: The most units. It also keeps to twice the square root of the number of rows, or 50.
        memory: The most transitions that it keeps. Beyond that it drops stretches of them at random.
        n_actions, seed: As for `Method`. ``n_actions`` is inferred by default.
    """

    controls = True

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        lam: float = 0.9,
        gap: float = 0.8,
        shrinkage: float = 12.0,
        sweeps: int = 6,
        capacity: int = 400,
        memory: int = 60_000,
        n_actions: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, model=None, capacity=capacity, periods=None, seed=seed)
        self.lam = check_number("lam", lam, 0, 1)
        self.gap = check_number("gap", gap, 0, 0.99)
        self.shrinkage = check_number("shrinkage", shrinkage, 0, strict=True)
        self.sweeps = check_count("sweeps", sweeps)
        self.memory = check_count("memory", memory)
        self.remembered = Memory()
        self.table: Table | None = None
        self._common_value: float | None = None
        self._seen = 0

    @property
    def exploration(self) -> Exploration:  # type: ignore[override]
        """Random at first. Once rewards tell actions apart, random actions grow rarer and shorter with experience."""
        if self.table:
            return Exploration(0.0)  # its exploring policy needs no help
        rows = len(self.remembered)
        if rows < _RANDOM_STEPS:
            return Exploration(1.0, max_hold=_LONGEST_HOLD)
        if self._common_value is not None:
            return Exploration(_EPSILON, max_hold=_LONGEST_HOLD)
        hold = max(round(_LONGEST_HOLD * min(_LONG_HOLD_ROWS / rows, 1) ** 2), _SHORTEST_HOLD)
        return Exploration(_EPSILON * math.sqrt(_EPSILON_ROWS / rows), max_hold=hold)

    @property
    def exploring_policy(self) -> Policy:
        return self.table.exploring_policy(self.gamma) if self.table else self.policy

    @property
    def round_steps(self) -> int:  # type: ignore[override]
        """A tenth of what the network has seen, up to a quarter of its memory, so that a step's cost does not grow."""
        return max(min(self._seen // 10, self.memory // 4), _SHORTEST_ROUND)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"common_value": self._common_value, "seen": self._seen}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._common_value, self._seen = state["common_value"], state["seen"]

    def bind(self, spaces: Spaces) -> None:
        if spaces.state_size > MAX_COORDINATES:
            raise ValueError(
                f"AdaptiveQ takes states of at most {MAX_COORDINATES:,} coordinates, got {spaces.state_size:,}. "
                "For images, put torchvfa.nn.AdaptiveRBF on top of an encoder."
            )
        super().bind(spaces)

    def histograms(self) -> dict[str, Tensor]:
        return {"basis/weights": self.table.values} if self.table else super().histograms()

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def _build(self, spaces: Spaces) -> None:
        self.table = Table().to(self.device) if spaces.one_hot else None
        super()._build(spaces)

    def _reset(self) -> None:
        super()._reset()
        self.remembered.write(None)
        self._common_value, self._seen = None, 0
        if self.table:
            self.table.clear(self._bound().state_size, self.weights.shape[1])

    def _outputs(self, state: Tensor) -> Tensor:
        return state @ self.table.values.double() if self.table else super()._outputs(state)

    def _choose(self, state: np.ndarray) -> int:
        return int(self._greedy(state)) if self.table else super()._choose(state)

    def _values(self, state: Tensor) -> Tensor:
        q = super()._values(state)
        return q if self._common_value is None else 0 * q + self._common_value

    def _greedy(self, state: Any) -> Tensor:
        return greedy_actions(self._at(self._outputs, state))

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        self._reset()
        if self.table:
            return self.table.learn(batches, policy, self.gamma)
        self._seen = sum(map(len, batches))
        share = self.memory / self._seen
        for batch in batches:
            self.remembered.add(batch, keep=share, limit=self.memory, generator=self._generator())
        returns, history = self._returns(policy), []
        for _ in range(_MAX_FIT_ROUNDS):
            history.append(self._round(returns))
            if len(history) > 3 and all(report["value/change"] < 0.003 for report in history[-2:]):
                break
        return history[-1]

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        if self.table:
            return self.table.learn([data], policy, self.gamma)
        self._seen += len(data)
        self.remembered.add(data, limit=self.memory, generator=self._generator())
        return self._round(self._returns(policy))

    def _returns(self, policy: Policy | None) -> Returns:
        spaces, rows, k = self._bound(), len(self.remembered), self._size_limit() + _GROWTH
        entries = rows * (2 * k + 4 * spaces.state_size) + 4 * (spaces.n_actions or 1) * (k**2 + rows)
        check_memory("A round of AdaptiveQ", entries, "Lower memory or capacity.", device=self.device)
        self._widening = self.gap if policy is None else 0.0
        data, gamma = self.remembered.read(spaces), self.gamma
        was_searching, self._common_value = self._common_value is not None, common_value(data, gamma)
        if self._common_value is not None:
            data, gamma = with_crowding_costs(data, self._generator()), NOVELTY_GAMMA
        elif was_searching:
            self._set_weights(self.layer.slots, 0 * self.weights[self.layer.slots])
        return Returns(data, policy, gamma=gamma, lam=self.lam, gap=self._widening)

    def _size_limit(self) -> int:
        return min(self.capacity, max(int(_UNITS_PER_ROOT_ROW * math.sqrt(len(self.remembered))), 50))

    def _round(self, returns: Returns) -> Diagnostics:
        n, points, generator, slots = returns.n, returns.points, self._generator(), self.layer.slots
        centers, inverse_widths = self.layer.centers[slots], self.layer.inverse_widths[slots]
        units = Units((centers - returns.mean) / returns.deviation, inverse_widths * returns.deviation)
        weights = self.weights[slots] / returns.reward_scale
        before = _outputs(units.features(points), weights)
        target = returns.targets(before)
        if len(slots):
            steps = min(n // _ROWS_PER_SHAPING_STEP, _SHAPING_STEPS)
            units, weights = shape(units, weights, points[:n], returns.action, target, steps, generator)

        rows = torch.randperm(n, generator=generator)[:_SCORING_ROWS]
        present = units.features(points[rows])
        errors = returns.taken[:, rows] * (target[rows] - _outputs(present, weights))
        candidates = propose(points[rows], errors.sum(0), units, _CANDIDATES, generator)
        units = units.join(candidates.select(choose(candidates.features(points[rows]), present, errors.T, _GROWTH)))
        suspects = unpredictable(points[rows], points[returns.successor[rows]])
        units = without_noise(units, suspects, points[rows], returns.taken[:, rows], target[rows], n)

        phi = units.features(points)
        grams = action_grams(phi[:n], returns.action, len(returns.taken))
        kept = self._worth_keeping(phi[:n], grams, returns, target)
        units, phi, grams = units.select(kept), phi.index_select(1, kept), grams[:, kept][:, :, kept]

        regression = self._regression(grams)
        for _ in range(self.sweeps + 1):
            weights = regression((returns.taken * target) @ phi[:n])
            q = _outputs(phi, weights)
            target = returns.targets(q)

        self.layer.prune(slots)
        grown = self.layer.grow(
            units.centers * returns.deviation + returns.mean, returns.deviation / units.inverse_widths
        )
        self._set_weights(grown, weights * returns.reward_scale)
        added, error = int((kept >= len(slots)).sum()), root_mean_square(returns.errors(q)) * returns.reward_scale
        return {
            "value/bellman_error": error if self._common_value is None else 0.0,
            "value/change": root_mean_square(q.amax(0) - before.amax(0)) / (root_mean_square(q) or 1),
            "basis/added": added,
            "basis/removed": len(slots) + added - len(kept),
            "basis/n_active": len(kept),
        }

    def _regression(self, grams: Tensor) -> ActionRidge:
        grid = self._bound().action_grid
        return ActionRidge(grams, self.shrinkage, None if grid is None else torch.as_tensor(grid))

    def _worth_keeping(self, phi: Tensor, grams: Tensor, returns: Returns, target: Tensor) -> Tensor:
        """The indices of the units that fit the size limit and explain more of ``target`` than noise would."""
        weights = self._regression(grams)((returns.taken * target) @ phi)
        noise = root_mean_square(target - returns.chosen(_outputs(phi, weights))) ** 2
        gram = grams.mean(0)
        gram.diagonal().add_(0.1 / len(grams))
        removed, _ = eliminate(gram, weights, at_least=len(gram) - self._size_limit(), tolerance=_WORTH * noise)
        return (~removed).nonzero()[:, 0]


def _outputs(phi: Tensor, weights: Tensor) -> Tensor:
    """``(n_actions, n)`` values."""
    return weights.T.float() @ phi.T
