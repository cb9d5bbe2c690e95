"""Interpolation-based Q-learning (Szepesvári & Smart, 2004)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.data import Batches, Policy, Spaces, Transitions
from torchvfa.functional import fill_untried, taken
from torchvfa.inputs import as_matrix, check_callable, check_count, check_entries, check_memory, check_number
from torchvfa.linalg import root_mean_square
from torchvfa.methods.averaging.base import Averager
from torchvfa.methods.averaging.q_learning import Batch, denoised_q_learning, q_learning
from torchvfa.methods.averaging.smoothing import Smoother, point_budget
from torchvfa.methods.core import Diagnostics, TDTargets
from torchvfa.nn.csr import compressed
from torchvfa.nn.interpolators import Interpolator, Shepard
from torchvfa.nn.interpolators.base import Stencil

_POINTS_PER_TRANSITION = 4  # in a default mini-batch, so that most of its transitions touch different points
_BATCH_SIZES = 8, 256  # below, the time goes to calling torch. Above, little more time is saved


class InterpolatedQ(Averager):
    """Q-learning on values θ held at basis points, with Q interpolated between them. It cannot diverge.

    `update` moves each point's value for the action taken towards the target, in proportion to the point's similarity
    sᵢ to the state: θᵢ ← θᵢ + αᵢ·sᵢ·(r + γ·max Q(s′) − θᵢ). `fit` solves for the limit of that rule on its data.

    Args:
        gamma: The discount, in [0, 1].
        n_actions: By default, inferred from the data.
        interpolator: By default `Shepard`, on points chosen among the visited states.
        similarity: A non-negative kernel, ``(states, points) -> (n, k)``. By default, the interpolator's weights.
        max_points: The most basis points.
        batch_size: How many transitions `update` takes before it recomputes the targets. By default, a quarter of the
            number of points, and from 8 to 256. With 1 it follows the paper's per-sample rule, and does not denoise.
        initial_value: The value of Q before `update` has seen any data.
        denoise: Whether to correct for the bias of a maximum over noisy values. `update` then uses a form of double
            Q-learning. `fit` averages the noise out of the rewards first, and uses fewer points if the targets are
            still noisy, except on a finite task or with given points or a given similarity.
        seed: As for `Method`.

    Attributes:
        weights: θ, ``(k, n_actions)``.
        visits: The summed similarity of the transitions that each entry of θ has learned from.
        noise: A sample of the noise that `update` has left in θ.
    """

    weights: Tensor
    visits: Tensor
    noise: Tensor
    rows_seen: Tensor

    def __init__(
        self,
        *,
        gamma: float,
        n_actions: int | None = None,
        interpolator: Interpolator | None = None,
        similarity: Callable[[Tensor, Tensor], Any] | None = None,
        max_points: int = 2000,
        batch_size: int | None = None,
        initial_value: float = 0.0,
        denoise: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, seed=seed)
        if not isinstance(interpolator, Interpolator | None):
            raise TypeError(f"interpolator must be an Interpolator, such as Shepard(), got {interpolator!r}.")
        self.interpolator = Shepard() if interpolator is None else interpolator
        self.similarity = None if similarity is None else check_callable("similarity", similarity)
        self.max_points = check_count("max_points", max_points)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.initial_value = check_number("initial_value", initial_value)
        self.denoise = denoise
        self.register_fitted("weights", "visits", "noise")
        self.register_buffer("rows_seen", torch.tensor(0))

    def histograms(self) -> dict[str, Tensor]:
        return {"basis/weights": self.weights, "basis/visits": self.visits}

    def _build(self, spaces: Spaces) -> None:
        basis = self.interpolator.basis
        if len(basis) and basis.shape[1] != spaces.state_size:
            raise ValueError(
                f"interpolator has points with {basis.shape[1]} coordinates, and the states have {spaces.state_size}."
            )

    def _reset(self) -> None:
        self.interpolator.reset()
        self.weights = self.visits = self.noise = self.weights.new_empty(0)
        self.rows_seen = torch.zeros_like(self.rows_seen)

    def _values(self, state: Tensor) -> Tensor:
        if not len(self.weights):
            return state.new_full((len(state), self.n_actions or 1), self.initial_value)
        return self.interpolator.stencil(state).read(self.weights)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        data = batches.whole()
        tabular, n_actions = data.is_tabular(), self.n_actions or 1
        self._reset()
        smooths = self.denoise and not (tabular or self.similarity or len(self.interpolator.basis))
        self._grow(data)
        stencils = self._stencils(data)
        fit = partial(self._fit_at, stencils, policy=policy, tabular=tabular)
        if not smooths:
            return fit(data, 1.0)[1]
        if isinstance(self.interpolator, Shepard):
            return self._fit_smoothly(data, Smoother(data, n_actions, self.interpolator, stencils[0]), fit)
        return self._fit_smoothly(data, Smoother.of(data, n_actions, self.seed), fit)

    def _fit_at(
        self,
        stencils: tuple[Stencil, Stencil],
        data: Transitions,
        coarsening: float,
        *,
        policy: Policy | None,
        tabular: bool,
    ) -> tuple[Tensor, Diagnostics]:
        """Solve on the present points, whose ``stencils`` are given, or on ``coarsening`` times fewer."""
        if coarsening > 1:
            self._reset()
            self._grow(data, coarsening)
            stencils = self._stencils(data)
        here, there = stencils
        pairs = self._similar_pairs(data, here)
        self.visits.view(-1).index_add_(0, pairs.index.flatten(), pairs.weights.flatten())
        tried = self.visits > 0
        shares = Stencil(pairs.index, pairs.weights / self.visits.where(tried, 1).view(-1)[pairs.index])
        average = compressed(shares.matrix(self.visits.numel()).t())
        interpolate = compressed(there.matrix(len(self.weights)))
        targets = TDTargets.of(data, policy, gamma=self.gamma, n_actions=self.n_actions)
        scale, all_tried = float(data.reward.abs().max()), bool(tried.all())

        def backup(weights: Tensor) -> Tensor:
            means = (average @ targets(interpolate @ weights)).view_as(weights)
            return means if all_tried else fill_untried(means, tried, scale)

        result = self._solve(backup, torch.zeros_like(self.weights), tabular=tabular)
        self.weights = result.values
        return targets(interpolate @ self.weights), self._report(data, here, there, targets) | result.diagnostics

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        self._grow(data)
        here, there = self._stencils(data)
        targets = TDTargets.of(data, policy, gamma=self.gamma, n_actions=self.n_actions)
        batch, (least, most) = Batch(self._similar_pairs(data, here), there, targets), _BATCH_SIZES
        size = self.batch_size or min(max(len(self.weights) // _POINTS_PER_TRANSITION, least), most)
        if self.denoise and policy is None and size > 1:
            signs = 2 * torch.randint(2, (len(data),), generator=self._generator(), device="cpu").to(self.weights) - 1
            denoised_q_learning(self.weights, self.noise, self.visits, batch, signs, gamma=self.gamma, batch_size=size)
        else:
            q_learning(self.weights, self.visits, batch, gamma=self.gamma, batch_size=size)
        return self._report(data, here, there, targets)

    def _grow(self, data: Transitions, coarsening: float = 1.0) -> None:
        """Add as many points as `point_budget` allows for the transitions so far, each at the present value of Q."""
        n_actions, present = self.n_actions or 1, len(self.interpolator.basis)
        self.rows_seen = self.rows_seen + len(data)
        budget = round(min(point_budget(int(self.rows_seen), n_actions), self.max_points) / coarsening)
        if max(budget, present) < self.max_points and data.is_tabular():
            budget = self.max_points
        inherited = self.interpolator.grow(
            data.state.double(), min(budget, self.max_points) - present, self._generator()
        )
        added = self.weights.new_full((len(self.interpolator.basis) - len(self.weights), n_actions), self.initial_value)
        if inherited is not None and len(self.weights):
            added = inherited.read(self.weights)
        self.weights = torch.cat([self.weights, added])
        self.visits = torch.cat([self.visits, torch.zeros_like(added)])
        self.noise = pad(self.noise.view(-1, n_actions), (0, 0, 0, len(self.weights) - len(self.noise)))

    def _stencils(self, data: Transitions) -> tuple[Stencil, Stencil]:
        """The interpolator's weights at the states and at the next states."""
        n, size = len(data), self.interpolator.stencil(data.state[:1].double()).index.shape[1]
        remedy = "Pass the data to update, in batches."
        check_memory(
            f"Interpolating {n:,} transitions from {size:,} points each", 24 * n * size, remedy, device=self.device
        )
        return self.interpolator.stencil(data.state.double()), self.interpolator.stencil(data.next_state.double())

    def _similar_pairs(self, data: Transitions, here: Stencil) -> Stencil:
        """Each transition's similarity to the entries of θ, numbered as in the flattened θ."""
        assert data.action is not None
        index, weights = here
        if self.similarity is not None:
            n, k = len(data), len(self.weights)
            remedy = "Lower max_points, or pass the data to update in smaller batches."
            check_memory(f"The similarity of {n:,} states to {k:,} points", 8 * n * k, remedy, device=self.device)
            weights = self.similarity(data.state.double(), self.interpolator.basis)
            weights = as_matrix("similarity's output", weights, rows=n, columns=k, dtype=torch.float64)
            check_entries("similarity's output", weights, weights >= 0, "non-negative numbers")
            if not weights.any():
                raise ValueError("similarity is zero between every state and every point. Widen it.")
            index = torch.arange(k, device=self.device)
        return Stencil(index * self.weights.shape[1] + data.action[:, None], weights)

    def _report(self, data: Transitions, here: Stencil, there: Stencil, targets: TDTargets) -> Diagnostics:
        assert data.action is not None
        errors = targets(there.read_fast(self.weights)) - taken(here.read_fast(self.weights), data.action)
        return {"value/bellman_error": root_mean_square(errors), "basis/n_active": len(self.weights)}
