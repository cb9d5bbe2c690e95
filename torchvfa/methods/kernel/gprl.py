"""Gaussian processes in reinforcement learning (Rasmussen & Kuss, 2004)."""

import math
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces, action_probabilities
from torchvfa.data.policies import UniformPolicy
from torchvfa.data.sampling import spread_rows, spread_sample
from torchvfa.data.states import distinct_rows
from torchvfa.data.warp import Warp
from torchvfa.functional import greedy_actions
from torchvfa.inputs import check_number
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.methods.core.support import Support
from torchvfa.methods.kernel.base import KernelMethod, pessimistic_prior_mean, prior_shift
from torchvfa.methods.kernel.dynamics import Dynamics, Forecast
from torchvfa.methods.kernel.model_value import Regressions
from torchvfa.methods.kernel.steps import state_points
from torchvfa.methods.kernel.tuning import Widths, open_parts
from torchvfa.nn.kernels import GaussianKernel

_MODEL_ROWS = 4000  # transitions for the dynamics, which are smooth and need far fewer than the values...
_MODEL_CENTERS = 300  # ...and fewer centres too. Every prediction evaluates d + 3 of these GPs
_MAX_ITERATIONS = 30  # ends a cycle of policies, with a warning
_SETTLED = 1e-3  # the mean change at which it has converged, as a share of the values' standard deviation
_SPACINGS = 1.7  # the default width, in distances between neighbouring support states, so that V is smooth across gaps
_FINITE_SPACINGS = 0.7  # the same on a finite task, so that each state can have a value of its own
_FINEST = 30  # the most spacings across a state variable. Narrower kernels fall into the gaps of a random sample
_NOISE = 0.05  # lets V smooth over a jump rather than oscillate around it


class GPRL(KernelMethod):
    """Learn GP dynamics, then run policy iteration in that model, with V a second GP on a set of support states.

    An evaluation solves w = (K + σ²I − γW)⁻¹r, where W = E[k(s′, ·)] is in closed form. An improvement maximises
    Q(s, a) = r(s, a) + γ·E[V(s′)] at each support state, over all of a Box action space. Data without actions give V.

    Args:
        kernel: The `GaussianKernel` of V. A width of None follows the spacing of the support states. The dynamics
            tune their own kernels.
        gamma, seed: As for `Method`.
        noise: σ² of V's GP, raised if the rollouts would diverge. None is 0.05, and also moves V's prior mean from zero
            to the low end of the values.
        n_actions: By default, inferred from the data.
        max_centers: The most support states. Each GP of the dynamics has at most 300 centres.

    Attributes:
        warp: The transform of the states before V's kernel and the dynamics, unless a width was given.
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
        self.warp = Warp()

    def units(self) -> tuple[Tensor, Tensor] | None:
        units = super().units()
        return units and self.warp.unwarp_units(*units)

    def state_values(self, state: Any) -> Tensor:
        """The mean of V's GP, ``(...,)``."""
        return self._at(self._state_values, state)

    def best_actions(self, state: Any) -> Tensor:
        """The actions that maximise Q, as ``(..., a)`` vectors: anywhere in a Box space, or else indices."""
        return self._at(lambda rows: self._improve(rows, self._outcomes(rows), None), state)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The best legal action. In a real Box space it need not lie on the grid, unless there is a mask."""
        if action_mask is not None or not (self.bound_spaces.actions.is_real and len(self.weights)):
            return super().act(observation, action_mask)
        action = self.best_actions(self.bound_spaces.encode(observation)).numpy(force=True)
        return self.bound_spaces.decode(action.tolist())

    def _infers_actions(self, spaces: Spaces) -> bool:
        return spaces.n_actions is not None

    def _build(self, spaces: Spaces) -> None:
        with self.device:
            self.dynamics = Dynamics(spaces.state_size, min(self._capacity, _MODEL_CENTERS))

    def _state_values(self, state: Tensor) -> Tensor:
        return self.prior_mean + self.dictionary.values(self.warp(state), self.weights)[:, 0]

    def _values(self, state: Tensor) -> Tensor:
        if not len(self.weights):
            return super()._values(state)
        if not self.n_actions:
            return self._state_values(state)
        return self.support.lower(self._backups(self._outcomes(state), len(state)), state)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        data, actions = spread_sample(batches, max(_MODEL_ROWS, self._capacity)), self._actions()
        sample = data[spread_rows(len(data), self._capacity, self.device)]
        support, mask = sample.state.double(), sample.action_mask
        self._check_room(len(support), 8)
        self.dictionary = self._candidates()[0].on_states()
        self.warp = (Warp.of(data.state) if open_parts(self.fitted_kernel) else Warp()).to(self.device)
        self.support = Support.of(
            data.state, None if self.bound_spaces.actions.is_real else data.action, self.n_actions
        )
        warped = {"state": self.warp(data.state.double()), "next_state": self.warp(data.next_state.double())}
        taken = actions.expand(len(data), -1) if data.action is None else actions[data.action]
        self.dynamics.fit(data.unchecked(data.columns() | warped, data.spaces), taken)
        self.prior_mean = pessimistic_prior_mean(data.reward, data.terminated, self.gamma) * (self.noise is None)
        self.dictionary.centers = state_points(self.warp(support))
        n, d = len(distinct_rows(support)[0]), support.shape[1]
        spacings = _FINITE_SPACINGS if data.is_tabular() else _SPACINGS
        Widths(self.fitted_kernel, self.centers, spacings * math.sqrt(12) / min(n ** (1 / d), _FINEST), warped=False)

        outcomes = self._outcomes(support)
        legal = self.support.legal(support, mask) if policy is None else mask
        probs = action_probabilities(policy or UniformPolicy(len(actions)), support, len(actions), legal)
        values, diagnostics = self._evaluate(outcomes, probs)
        iterations, converged = 1, policy is not None or len(actions) == 1
        while not converged and iterations < _MAX_ITERATIONS:
            before = values
            greedy = self.dynamics(self.centers, self._improve(support, outcomes, mask))
            values, diagnostics = self._evaluate(greedy, torch.ones_like(probs[:, :1]))
            converged = bool((values - before).abs().mean() <= _SETTLED * values.std(correction=0))
            iterations += 1
        return diagnostics | {
            "value/bellman_error": self.bellman_error(data, policy),
            "basis/n_active": len(support),
            "policy/iterations": iterations,
            CONVERGED: float(converged),
        }

    def _outcomes(self, state: Tensor, actions: Tensor | None = None) -> Forecast:
        """The predictions for ``(k, n, a)`` actions, by default those of the grid, as k blocks of n states."""
        actions = self._actions()[:, None].expand(-1, len(state), -1) if actions is None else actions
        return self.dynamics(self.warp(state).repeat(len(actions), 1), actions.flatten(0, 1))

    def _expected_kernel(self, outcome: Forecast) -> Tensor:
        """W = E[k(s′, ·)], times the probability that the episode goes on."""
        assert isinstance(self.fitted_kernel, GaussianKernel)
        return outcome.alive[:, None] * self.fitted_kernel.expected(outcome.mean, outcome.variance, self.centers)

    def _backups(self, outcomes: Forecast, n: int) -> Tensor:
        """Q, ``(n, k)``, from k blocks of n predictions."""
        expected = torch.cat([self._expected_kernel(part) @ self.weights for part in outcomes.split(512)])
        return (outcomes.reward + self.gamma * (outcomes.alive * self.prior_mean + expected)).view(-1, n).T

    def _evaluate(self, outcomes: Forecast, probs: Tensor) -> tuple[Tensor, Diagnostics]:
        """Set V to the value of a policy that reaches ``outcomes`` with ``probs``. Return it at the support states."""
        gram = self.fitted_kernel.gram(self.centers, self.centers)
        expected, rewards = torch.zeros_like(gram), gram.new_zeros(len(gram), 2)
        for outcome, chance in zip(outcomes.split(len(gram)), probs.T, strict=True):
            expected.addcmul_(chance[:, None], self._expected_kernel(outcome))
            response = 1 - self.gamma * outcome.alive  # the reward under which every value would be 1
            rewards.addcmul_(chance[:, None], torch.stack([outcome.reward - self.prior_mean * response, response], 1))
        rollout = Regressions(gram, expected, rewards).solve(self.gamma, None, self.noise or _NOISE, below=1 - 1e-9)
        shift = prior_shift(*(gram @ rollout.weights).T) * (self.noise is None)
        self.weights, self.prior_mean = rollout.weights[:, 0] - shift * rollout.weights[:, 1], self.prior_mean + shift
        report = {"model/noise": float(rollout.noise), "model/spectral_radius": rollout.radius}
        return gram @ self.weights + self.prior_mean, report

    def _improve(self, state: Tensor, outcomes: Forecast, mask: Tensor | None) -> Tensor:
        """The best legal actions on the grid, refined between its points if the action space is continuous."""
        actions = self.bound_spaces.actions
        chosen = self._actions()[greedy_actions(self._backups(outcomes, len(state)), self.support.legal(state, mask))]
        if mask is not None or not actions.is_real:
            return chosen
        return actions.refine(chosen, lambda trials: self._backups(self._outcomes(state, trials), len(state)))
