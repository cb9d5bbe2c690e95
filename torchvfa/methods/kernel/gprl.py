"""Gaussian processes in reinforcement learning (Rasmussen & Kuss, 2004)."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces, action_probabilities
from torchvfa.inputs import check_number
from torchvfa.methods.base import Diagnostics
from torchvfa.methods.kernel.base import KernelMethod, gloomy_value
from torchvfa.methods.kernel.dynamics import Dynamics, Outcome
from torchvfa.methods.kernel.rollouts import Regressions
from torchvfa.methods.kernel.steps import spread_rows, spread_sample, state_points
from torchvfa.methods.kernel.tuning import Widths
from torchvfa.methods.targets import root_mean_square
from torchvfa.nn.kernels import GaussianKernel

_MODEL_ROWS = 4000
_MODEL_CENTERS = 300
_MAX_ITERATIONS = 30
_ZOOMS = (1 / 4, 1 / 16)  # the steps of the search for an action, in spacings of the grid
_SETTLED = 1e-3
_SPACINGS = 1.7  # the default width, in distances between neighbouring support states
_NOISE = 0.05


class GPRL(KernelMethod):
    """Learn GP dynamics, then iterate policies in that model, with V a second GP through support states.

    An evaluation solves w = (K + σ²I − γW)⁻¹r, where W = E[k(s′, ·)] is in closed form. An improvement maximises
    Q(s, a) = r(s, a) + γ·E[V(s′)] at each support state, over all of a Box action space. Data without actions give V.

    Args:
        kernel: The `GaussianKernel` of V. A width of None follows the spacing of the support states. The dynamics
            tune their own kernels.
        gamma, seed: As for `Method`.
        noise: σ² of V's GP, raised if the rollouts would diverge. None is 0.05, and also moves V's prior mean from zero
            to a pessimistic value.
        n_actions: By default, inferred from the data.
        max_centers: The most support states. Each GP of the dynamics has at most 300 centres.
    """

    controls = True

    def __init__(
        self,
        kernel: GaussianKernel | None = None,
        *,
        gamma: float,
        noise: float | None = None,
        n_actions: int | None = None,
        max_centers: int | None = 500,
        seed: int = 0,
    ) -> None:
        if not isinstance(kernel, GaussianKernel | None) or (kernel and any(kernel.periods or ())):
            raise TypeError(f"kernel must be a GaussianKernel without periods, for its closed form. Got {kernel}.")
        super().__init__(kernel, gamma=gamma, n_actions=n_actions, max_centers=max_centers, seed=seed)
        self.noise = None if noise is None else check_number("noise", noise, 0, strict=True)

    def state_values(self, state: Any) -> Tensor:
        """The mean of V's GP, ``(...,)``."""
        return self._at(self._state_values, state)

    def best_actions(self, state: Any) -> Tensor:
        """The actions that maximise Q, as ``(..., a)`` vectors: anywhere in a Box space, or else indices."""
        return self._at(lambda rows: self._improve(rows, self._outcomes(rows)), state)

    def act(self, observation: Any) -> Any:
        """The best action, which in a Box space need not lie on the grid."""
        grid = self._bound().action_grid
        if grid is None or not len(self.weights):
            return super().act(observation)
        action = self.best_actions(self._bound().encode(observation)).numpy(force=True)
        return action.astype(grid.dtype).reshape(grid.shape[1:])

    def _infers_actions(self, spaces: Spaces) -> bool:
        return spaces.n_actions is not None

    def _build(self, spaces: Spaces) -> None:
        with self.device:
            self.dynamics = Dynamics(spaces.state_size, min(self._capacity, _MODEL_CENTERS))

    def _state_values(self, state: Tensor) -> Tensor:
        return self.prior_mean + self.dictionary.values(state, self.weights)[:, 0]

    def _values(self, state: Tensor) -> Tensor:
        if not len(self.weights):
            return super()._values(state)
        if not self.n_actions:
            return self._state_values(state)
        return self._backups(self._outcomes(state), len(state))

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        data, actions = spread_sample(batches, max(_MODEL_ROWS, self._capacity)), self._actions()
        support = data.state[spread_rows(len(data), self._capacity, self.device)].double()
        self._check_room(len(support), 8)
        self.dynamics.fit(data, actions.expand(len(data), -1) if data.action is None else actions[data.action])
        self.prior_mean = gloomy_value(data.reward, data.terminated, self.gamma) * (self.noise is None)
        self.dictionary = self._candidates()[0].on_states()
        self.dictionary.centers = state_points(support)
        n, d = support.shape
        Widths(self.fitted_kernel, support, _SPACINGS * math.sqrt(12) * n ** (-1 / d))

        outcomes = self._outcomes(support)
        chances = support.new_ones(n, len(actions)) / len(actions)
        chances = chances if policy is None else action_probabilities(policy, support, len(actions))
        values, diagnostics = self._evaluate(outcomes, chances)
        iterations = 1
        while policy is None and len(actions) > 1 and iterations < _MAX_ITERATIONS:
            before, iterations = values, iterations + 1
            greedy = self.dynamics(support, self._improve(support, outcomes))
            values, diagnostics = self._evaluate(greedy, torch.ones_like(chances[:, :1]))
            if (values - before).abs().mean() <= _SETTLED * values.std(correction=0):
                break
        return diagnostics | {"basis/n_active": n, "policy/iterations": iterations}

    def _outcomes(self, state: Tensor, actions: Tensor | None = None) -> Outcome:
        """The predictions for ``(k, n, a)`` actions, by default those of the grid, in k blocks of n states."""
        actions = self._actions()[:, None].expand(-1, len(state), -1) if actions is None else actions
        return self.dynamics(state.repeat(len(actions), 1), actions.flatten(0, 1))

    def _expected_kernel(self, outcome: Outcome) -> Tensor:
        """W, with zero rows where the episode ends."""
        assert isinstance(self.fitted_kernel, GaussianKernel)
        return outcome.alive[:, None] * self.fitted_kernel.expected(outcome.mean, outcome.variance, self.centers)

    def _backups(self, outcomes: Outcome, n: int) -> Tensor:
        """Q, ``(n, k)``, from k blocks of n predictions."""
        expected = torch.cat([self._expected_kernel(part) @ self.weights for part in outcomes.split(512)])
        return (outcomes.reward + self.gamma * (outcomes.alive * self.prior_mean + expected)).view(-1, n).T

    def _evaluate(self, outcomes: Outcome, chances: Tensor) -> tuple[Tensor, Diagnostics]:
        """Set V to the value of meeting ``outcomes`` with the given chances, and return it less its prior mean."""
        gram = self.fitted_kernel.gram(self.centers, self.centers)
        expected, reward = torch.zeros_like(gram), -self.prior_mean.expand(len(gram))
        for outcome, chance in zip(outcomes.split(len(gram)), chances.T, strict=True):
            expected.addcmul_(chance[:, None], self._expected_kernel(outcome))
            reward = reward + chance * (outcome.reward + self.gamma * outcome.alive * self.prior_mean)
        rollout = Regressions(gram, expected, reward).roll_out(self.gamma, None, self.noise or _NOISE, below=1 - 1e-9)
        self.weights, noise = rollout.weights, float(rollout.noise)
        errors = {"value/bellman_error": root_mean_square(noise * self.weights)}
        return gram @ self.weights, errors | {"model/noise": noise, "model/spectral_radius": rollout.radius}

    def _improve(self, state: Tensor, outcomes: Outcome) -> Tensor:
        """The best actions: the best on the grid, and in a Box space a search from there along each coordinate."""
        grid, spaces = self._actions(), self._bound()
        chosen, low, high = grid[self._backups(outcomes, len(state)).argmax(1)], grid.amin(0), grid.amax(0)
        if spaces.action_grid is None or spaces.action_space is None:
            return chosen
        spacings = torch.diag((high - low) / (spaces.action_space["points"] - 1))
        for zoom, spacing in itertools.product(_ZOOMS, spacings):
            trials = (chosen + zoom * spacing * spacing.new_tensor([0, -1, 1, -2, 2])[:, None, None]).clamp(low, high)
            best = self._backups(self._outcomes(state, trials), len(state)).argmax(1)
            chosen = trials[best, torch.arange(len(state), device=best.device)]
        return chosen
