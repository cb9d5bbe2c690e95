"""Batch Q(λ) iteration on a network of Gaussian units that grows and prunes itself."""

import math
from typing import Any

import torch
from torch import Tensor

from torchvfa.adapt.units import Units
from torchvfa.data import Batches, Exploration, Policy, ReplayBuffer, Spaces, Transitions
from torchvfa.data.warp import Warp
from torchvfa.inputs import check_count, check_memory, check_number
from torchvfa.linalg import root_mean_square
from torchvfa.methods.adaptive.action_ridge import ActionPrior, next_firmness
from torchvfa.methods.adaptive.explorer import Explorer
from torchvfa.methods.adaptive.focus import Focus, fit_reward_noise, precisions, widening_limit
from torchvfa.methods.adaptive.network import GaussianNetwork
from torchvfa.methods.adaptive.novelty import novelty_returns
from torchvfa.methods.adaptive.reshaping import GROWTH, Reshaping
from torchvfa.methods.adaptive.returns import Returns
from torchvfa.methods.adaptive.snapshot import Snapshot
from torchvfa.methods.adaptive.sweeps import Fit, Regression, converge, outputs, polish_level, sweep
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.methods.tabular import TabularQ

_UNITS_PER_ROOT_ROW, _FEWEST_UNITS = 2.0, 50  # so that the data for each unit grow with the data
_MAX_FIT_ROUNDS = 30  # enough to replace every unit of a full network twice
_PATIENCE, _PROGRESS = 3, 0.01  # a fit stops after so many rounds that lower its error by less than this share
_SETTLED = 0.003  # the relative change of V in a round that comes from replacing units alone
_MOVING = 0.1  # above this change, values are still propagating, and the error may rise
_PRIOR_ROWS = 2500  # transitions from which the prior over actions is estimated, to a few percent
_MOST_REPEATS = 5  # of the sweeps, so that short traces still carry values back from the end of a long episode
MAX_COORDINATES = 4096


class NetworkQ(GaussianNetwork, abstract=True):
    """Batch Q(λ) iteration on a network of Gaussian units that grows and prunes itself. Use it as `AdaptiveQ`.

    `update` adds the new transitions to the replay buffer and makes one round: it tunes the units by gradient steps,
    adds the candidates that best explain the Bellman residual, prunes the least useful units, and runs ``sweeps`` of
    least-squares Q(λ) iteration. `fit` repeats rounds while they lower the error, then iterates until the values
    converge. A transition gets less weight where values are far below the policy's own, or rewards are noisy.

    Online, it also learns a policy for reaching rarely visited states, on the same units. See `Explorer`.

    Args:
        gamma: The discount, in [0, 1].
        lam: The trace parameter λ, in [0, 1]. Online it is an upper limit, and falls while noise keeps the network
            below its size limit.
        gap: The coefficient of advantage learning, which widens action gaps by up to 1/(1 − gap). It affects only
            training: ``agent(state)`` returns ordinary Q-values.
        shrinkage: The ridge that pulls each action's value toward the actions' common value, in transitions. It is
            lowered while it causes over a tenth of the TD errors' variance.
        sweeps: Q(λ) iterations in a round. An episodic task gets more while λ is lowered.
        capacity: The largest number of units. Up to that, the limit is 2√n for n transitions, and at least 50.
        memory: The size of the replay buffer. When it is full, random trajectory segments are dropped.
        cautious: Whether `AdaptiveQ.fit` departs from the logged policy only where the data support that.
        n_actions, seed: As for `Method`. ``n_actions`` is inferred by default.
    """

    controls = True

    firmness: Tensor  # (1,): the share of ``shrinkage`` in use
    noise_weights: Tensor  # on the units: how noisy each action's rewards are, from `fit_reward_noise`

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
        cautious: bool = True,
        n_actions: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, model=None, capacity=capacity, periods=None, seed=seed)
        self.lam = check_number("lam", lam, 0, 1)
        self.gap = check_number("gap", gap, 0, 0.99)
        self.shrinkage = check_number("shrinkage", shrinkage, 0, strict=True)
        self.sweeps = check_count("sweeps", sweeps)
        self.memory = check_count("memory", memory)
        self.cautious = cautious
        self.register_fitted("noise_weights", "firmness")
        self.replay_buffer = ReplayBuffer()
        self.explorer = Explorer()
        self._offset = 0.0  # added to every value

    @property
    def exploration(self) -> Exploration:  # type: ignore[override]
        return TabularQ.exploration if self._counts_visits() else self.explorer.random_actions(len(self.replay_buffer))

    @property
    def exploring_policy(self) -> Policy:
        if not len(self.replay_buffer):
            return self.policy
        if self._counts_visits():
            table = TabularQ(gamma=self.gamma, cautious=False).to(self.device)
            table.update(self.replay_buffer.read(self.bound_spaces))
            return table.exploring_policy
        novelty = Snapshot(self.layer, self.explorer.weights, self.input_warp) if len(self.explorer.weights) else None
        return self.explorer.policy(self._snapshot(), novelty, self.seed)

    @property
    def round_steps(self) -> int:  # type: ignore[override]
        return self.explorer.round_steps(self.memory)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"offset": self._offset}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._offset = state["offset"]

    def bind(self, spaces: Spaces) -> None:
        if spaces.state_size > MAX_COORDINATES:
            raise ValueError(
                f"AdaptiveQ takes states of at most {MAX_COORDINATES:,} variables, got {spaces.state_size:,}. "
                "For images, put torchvfa.nn.AdaptiveRBF on top of an encoder."
            )
        super().bind(spaces)

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def _reset(self) -> None:
        super()._reset()
        self.replay_buffer.write(None)
        self.explorer.reset()
        self.noise_weights, self.firmness = self.noise_weights.new_empty(0), self.firmness.new_empty(0)
        self._offset = 0.0

    @property
    def _value_scale(self) -> float:
        return abs(self._offset)

    def _values(self, state: Tensor) -> Tensor:
        return super()._values(state) + self._offset

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        self._remember(batches)
        return self._settle(policy)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        self.explorer.steps += len(data)
        self.replay_buffer.add(data, limit=self.memory, generator=self._generator())
        replayed = self._replayed()
        if self._prepare(replayed, policy):
            return self._round(replayed, policy, recent=len(data), online=True)
        return self._search(replayed)

    def _remember(self, batches: Batches) -> None:
        """Reset the agent, and fill the replay buffer with an equal share of each batch."""
        self._reset()
        self.explorer.steps += sum(map(len, batches))
        share = self.memory / int(self.explorer.steps)
        for batch in batches:
            self.replay_buffer.add(batch, keep=share, limit=self.memory, generator=self._generator())

    def _replayed(self) -> Transitions:
        """The transitions that rounds learn from."""
        return self.replay_buffer.read(self.bound_spaces)

    def _settle(self, policy: Policy | None, max_rounds: int = _MAX_FIT_ROUNDS) -> Diagnostics:
        """Make rounds while they improve the network, then a last one that iterates until the values converge."""
        data = self._replayed()
        if not self._prepare(data, policy):
            return {"value/bellman_error": 0.0, "value/change": 0.0, "basis/n_active": self.n_active, CONVERGED: 1.0}
        least, idle = math.inf, 0
        for _ in range(max_rounds - 1):
            report = self._round(data, policy, recent=len(data))
            error, change = report["value/bellman_error"], report["value/change"]
            helped = change > _MOVING or (change > _SETTLED and error < (1 - _PROGRESS) * least)
            least, idle = (error, 0) if helped else (least, idle + 1)
            if idle == _PATIENCE:
                break
        return self._round(data, policy, recent=len(data), last=True)

    def _counts_visits(self) -> bool:
        return len(self.replay_buffer) > 0 and self.explorer.counts(self.replay_buffer.read(self.bound_spaces))

    def _size_limit(self) -> int:
        return min(self.capacity, max(int(_UNITS_PER_ROOT_ROW * math.sqrt(len(self.replay_buffer))), _FEWEST_UNITS))

    def _prepare(self, data: Transitions, policy: Policy | None) -> bool:
        """Prepare for rounds on ``data``. Return False if their rewards give every policy the same value."""
        spaces, n, k = self.bound_spaces, len(data), self._size_limit() + GROWTH
        entries = n * (2 * k + 4 * spaces.state_size) + 4 * (spaces.n_actions or 1) * (k**2 + n)
        check_memory("A round of AdaptiveQ", entries, "Lower memory or capacity.", device=self.device)
        assert data.action is not None
        tried = data.action.bincount(minlength=self.n_actions or 1) > 0
        self.tried = tried[:0] if tried.all() else tried
        self._widening = self.gap if policy is None else 0.0
        if not self.n_active:
            self.input_warp = Warp.of(data.state)
        elif self.input_warp.bends:
            self._review_warp(data.state)
        if len(self.explorer.noise) or self.weights.any():
            return True
        endless, reward = self.gamma < 1 and not data.terminated.any(), data.reward
        self._offset = float(reward.mean()) / (1 - self.gamma if endless else 1)
        return bool((reward != reward[0]).any() or (reward[0] and not endless))

    def _review_warp(self, state: Tensor) -> None:
        """Stop warping the state variables that only looked crowded in the first transitions, as near a start state."""
        needed = Warp.of(state)
        unneeded = (self.input_warp.knee > 0) & (needed.knee == 0 if needed.bends else True)
        if unneeded.any():
            layer, slots = self.layer, self.layer.slots
            centers, widths = self.input_warp.straighten(unneeded, layer.centers[slots], layer.widths[slots])
            layer.centers[slots], layer.inverse_widths[slots] = centers, 1 / widths

    def _fullness(self) -> float:
        """The number of units, as a share of the size limit. Pruning keeps it low where the TD errors are noise."""
        return min(self.n_active / self._size_limit(), 1) or 1

    def _round(
        self, data: Transitions, policy: Policy | None, *, recent: int, online: bool = False, last: bool = False
    ) -> Diagnostics:
        """Adapt the units, then run the sweeps. The last ``recent`` transitions show where the policy goes."""
        # Long traces add variance to remove the bias from having too few units, of which a small network has little.
        share = self._fullness() if online else 1
        returns = Returns(data, policy, gamma=self.gamma, lam=share * self.lam, gap=self._widening, offset=self._offset)
        if len(self.widening_limit):
            returns.limit = float(self.widening_limit) / returns.scale
        phi, slots = self._features(returns), self.layer.slots
        weights = self.weights[slots] / returns.scale
        before = outputs(phi, weights)
        importance = torch.ones_like(returns.reward)
        if weights.any():
            importance = Focus.of(returns, before, recent).weights(returns.chosen(before))
        if len(self.noise_weights):
            importance *= precisions(returns.chosen(outputs(phi, self.noise_weights[slots])))
        if weights.any():
            returns.limit = widening_limit(returns, before, importance)
            self.widening_limit = self.widening_limit.new_tensor([returns.limit * returns.scale])
        target = returns.targets(before)
        novelty = self.explorer.weights[slots] if len(self.explorer.weights) else torch.zeros_like(weights)
        novelty = outputs(phi, novelty)
        del phi

        regression, report = self._reshape(returns, weights, before, target, importance)
        repeats = 1 if returns.endless else min(int(1 / share), _MOST_REPEATS)
        fit = sweep(regression, returns, target, repeats * self.sweeps)
        if last:
            fit, end = converge(regression, returns, fit)
            report |= end.diagnostics
        # Once episodes terminate, directed exploration, softmax choices and a weaker prior interrupt the long greedy
        # trajectories that the agent learns from. With them, it never learns to land on LunarLander.
        steady = online and bool(data.terminated.any())
        self._adopt(polish_level(regression, returns, fit), returns, regression, recent, steady=steady)
        self.explorer.weights = self.explorer.weights.new_empty(0)
        if online and not (steady or self.explorer.strays or self._counts_visits()):
            trips = novelty_returns(data, self.explorer.lost, self._generator(), lam=self.lam, gap=self.gap)
            self._learn_novelty(regression, trips, trips.targets(novelty / trips.scale), self.sweeps // 2)
        change = returns.values(fit.q) - returns.values(before)
        change -= change.mean() if returns.endless else 0  # the constant term is solved for anew in each round
        return report | {
            "value/bellman_error": regression.error(returns.errors(fit.q)) * returns.scale,
            "value/change": root_mean_square(change) / (float(fit.q.std(correction=0)) or 1),
        }

    def _search(self, data: Transitions) -> Diagnostics:
        """A round on data that give every policy the same value. It learns only to reach rarely visited states."""
        nothing_lost, slots = torch.zeros_like(data.terminated), self.layer.slots
        returns = novelty_returns(data, nothing_lost, self._generator(), lam=self.lam, gap=self.gap)
        weights = (self.explorer.weights if len(self.explorer.weights) else self.weights)[slots] / returns.scale
        before = outputs(self._features(returns), weights)
        target = returns.targets(before)
        regression, report = self._reshape(returns, weights, before, target, torch.ones_like(target))
        self._learn_novelty(regression, returns, target, self.sweeps)
        return report | {"value/bellman_error": 0.0, "value/change": 0.0}

    def _firmness(self) -> float:
        return float(self.firmness) if len(self.firmness) else 1.0

    def _units(self) -> Units:
        return Units(self.layer.centers[self.layer.slots], self.layer.inverse_widths[self.layer.slots])

    def _features(self, returns: Returns) -> Tensor:
        return self._units().features(self.input_warp(returns.states))

    def _reshape(
        self, returns: Returns, weights: Tensor, q: Tensor, target: Tensor, importance: Tensor
    ) -> tuple[Regression, Diagnostics]:
        """Tune, grow and prune the units, whose ``weights`` give ``q``, so that they fit ``target`` better."""
        generator, grid = self._generator(), self.bound_spaces.action_grid
        rows = torch.multinomial(importance.cpu(), _PRIOR_ROWS, replacement=True, generator=generator)
        prior = ActionPrior.of(q[rows], self.shrinkage, grid).scaled(self._firmness())
        reshaping = Reshaping(returns, self.input_warp(returns.states), target, importance, generator)
        units, regression, added = reshaping(self._units(), weights, prior, self._size_limit())
        self.layer.prune(self.layer.slots)
        self.layer.grow(units.centers, 1 / units.inverse_widths)
        removed = len(weights) + added - self.n_active
        return regression, {"basis/added": added, "basis/removed": removed, "basis/n_active": self.n_active}

    def _adopt(self, fit: Fit, returns: Returns, regression: Regression, recent: int, *, steady: bool) -> None:
        """Store ``fit`` as the agent's values, and set the next round's prior and exploration from its TD errors."""
        slots, value = self.layer.slots, returns.values(fit.q)
        self._set_weights(slots, fit.weights * returns.scale)
        self._offset += fit.bias * returns.scale
        self.value_weights = self.value_weights.new_empty(0)
        if returns.masked and self._widening:
            weights = regression.fit_state_values(value[: returns.n] - fit.bias)
            self.value_weights = self._in_slots(slots, weights * returns.scale)
        hidden = regression.hidden_share(returns.errors(fit.q))
        self.firmness = self.firmness.new_tensor([next_firmness(self._firmness(), hidden, steady=steady)])
        focus = Focus.of(returns, fit.q, recent)
        self.explorer.noise = self.explorer.noise.new_tensor([0 if steady else focus.noise * returns.scale])
        self.noise_weights = self.noise_weights.new_empty(0)
        if not steady:
            self.noise_weights = self._in_slots(slots, fit_reward_noise(regression, returns, focus.noise))
        self.explorer.lost = value[returns.successor] < focus.floor

    def _learn_novelty(self, regression: Regression, returns: Returns, target: Tensor, sweeps: int) -> None:
        """Fit the values of exploring. With no intercept, unvisited states have no cost, and so attract."""
        weights = sweep(regression, returns, target, sweeps, bias=False).weights
        self.explorer.weights = self._in_slots(self.layer.slots, weights * returns.scale)
