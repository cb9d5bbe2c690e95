"""The value function of a kernel model of rewards and transitions (Taylor & Parr, 2009)."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Transitions, action_probabilities
from torchvfa.data.states import Scaling
from torchvfa.functional import taken
from torchvfa.inputs import as_states, as_tensor, check_finite, check_number
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.methods.core.lookahead import Model, look_ahead
from torchvfa.methods.kernel.base import CHUNK_ROWS, SPARSE_CENTERS, KernelMethod, Kernels
from torchvfa.methods.kernel.decomposition import BellmanError
from torchvfa.methods.kernel.dictionary import FINEST, Dictionary
from torchvfa.methods.kernel.matrices import Noise, solver
from torchvfa.methods.kernel.model_selection import TunedModel, choose_kernel
from torchvfa.methods.kernel.model_value import ModelValue, Regressions, as_number, safe_radius
from torchvfa.methods.kernel.steps import Steps, regroup
from torchvfa.methods.kernel.tuning import TUNING_ROWS, Spectrum, open_parts, sketch


class KernelModel(KernelMethod):
    """Regress r and k(s′) on k(s), and sum that model's rollouts: w = [I − γ(K + Σ_P)⁻¹K′]⁻¹(K + Σ_R)⁻¹r.

    Args:
        kernel, gamma, n_actions, max_centers, tolerance, model, seed: As for `KernelMethod`.
        reward_noise: Σ_R. A float stands for that times I, and ``(n,)`` for a diagonal. An ``(n, n)`` matrix need not
            be symmetric. None is tuned.
        transition_noise: Σ_P, likewise. When it is tuned, the rollouts always converge. When it is given and they do
            not, ``fit`` warns.

    On a continuing task, a model with anything to tune also finds a `prior_mean`. The formula is then for V minus it.
    """

    reward_weights: Tensor
    future_weights: Tensor
    noises: Tensor  # the two regularisers as numbers
    moments: Tensor  # ZᵀZ and ZᵀZ′, in the sparse form

    def __init__(
        self,
        kernel: Kernels = None,
        *,
        gamma: float,
        reward_noise: Any = None,
        transition_noise: Any = None,
        n_actions: int | None = None,
        max_centers: int | None = None,
        tolerance: float | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            kernel,
            gamma=gamma,
            n_actions=n_actions,
            max_centers=max_centers,
            tolerance=tolerance,
            model=model,
            seed=seed,
        )
        self.reward_noise = _check_noise("reward_noise", reward_noise)
        self.transition_noise = _check_noise("transition_noise", transition_noise)
        self.register_fitted("reward_weights", "future_weights", "noises", "moments")

    def reward_model(self, state: Any) -> Tensor:
        """R̂(s) = k(s)ᵀ(K + Σ_R)⁻¹r, shaped like the method's values."""
        return self._at(
            lambda rows: self._expand(rows, self.reward_weights) + (1 - self.gamma) * self.prior_mean, state
        )

    def transition_model(self, state: Any) -> Tensor:
        """Ê[k(s′, cⱼ)] = k(s)ᵀ(K + Σ_P)⁻¹K′ for each of the m `centers`: ``(..., m)``, or ``(..., n_actions, m)``."""
        n_actions = self.bound_spaces.n_actions
        dictionary = self.dictionary
        noise = float(self.noises[1]) if self.transition_noise is None else self._on_device(self.transition_noise)
        if len(self.moments):
            matrix = dictionary.unwhiten(solver(self.moments[0], noise)(self.moments[1])) @ dictionary.factor.mT
        else:
            regressions = Regressions.exact(dictionary, self._kept)
            matrix = solver(regressions.gram, noise)(regressions.next_gram)
        shape = (-1, n_actions, len(matrix)) if self.n_actions and n_actions else (-1, len(matrix))
        return self._at(
            lambda rows: (dictionary.gram(self._points(rows), dictionary.centers) @ matrix).view(shape), state
        )

    @torch.no_grad()
    def decompose(self, source: Any, policy: Policy | None = None, *, model: Model | None = None) -> BellmanError:
        """Split the Bellman error into reward error and transition error.

        Args:
            source: Held-out `Transitions`, each of which is one noisy sample of the errors. Or ``(..., d)``
                states, at which a true model gives them exactly.
            policy: The policy that was evaluated, as for ``fit``. With states, V needs it to choose actions.
            model: The true model, by default the method's own. It may return several equally likely next states for
                each state, as ``(n, q, d)``.
        """
        spaces, policy = self.bound_spaces, self.target_policy(policy)
        future_model = partial(
            self._at, lambda rows: self._expand(rows, self.future_weights) + self.gamma * self.prior_mean
        )
        if isinstance(source, Transitions):
            data = self._check_batch(source)
            backup = Backup.of(data, policy, gamma=self.gamma, n_actions=self.n_actions)
            reward, future, after = (
                values.view(len(data), -1)
                for values in (self.reward_model(data.state), future_model(data.state), self(data.next_state))
            )
            errors = (
                data.reward - taken(reward, backup.action),
                backup.discount * (after * backup.next_probs).sum(1) - taken(future, backup.action),
            )
            return BellmanError(*((backup.ratio * error).to(source.reward.device) for error in errors))

        model, n_actions = model or self.model, spaces.n_actions or 1
        if model is None or (policy is None and n_actions > 1):
            raise ValueError("Decomposing at states needs model= and the policy. Otherwise pass held-out Transitions.")
        state = as_states("source", source, spaces.state_size, dtype=torch.float64)
        rows = state.reshape(-1, spaces.state_size).to(self.device)

        def average(values: Tensor, at: Tensor) -> Tensor:
            return (values if policy is None else values * action_probabilities(policy, at, n_actions)).sum(1)

        if self.n_actions:
            reward, after = look_ahead(model, rows, n_actions, lambda at: average(self(at), at))
        else:
            reward, after = (average(part, rows) for part in look_ahead(model, rows, n_actions, self))
        errors = reward - self.reward_model(rows), self.gamma * after - future_model(rows)
        return BellmanError(*(error.view(state.shape[:-1] + error.shape[1:]).to(state.device) for error in errors))

    def maps(self, state: Tensor) -> dict[str, Tensor]:
        """The leave-one-out reward and transition errors, averaged over the transitions nearest to each state."""
        if not len(self.weights):
            return {}
        sample = self._kept.thinned(TUNING_ROWS)
        spectrum = Spectrum(sketch(self.dictionary, sample.point)[1], self.noises)
        future = self.gamma * self.dictionary.apply_to(sample.next_point, self.weights)
        spread = Scaling.of(sample.state).spread
        nearest = torch.cdist(state / spread, sample.state / spread).topk(min(8, len(sample)), largest=False).indices
        return {
            "value/reward_error": spectrum.left_out_errors(sample.centered(self.prior_mean, self.gamma).reward)[
                nearest, 0
            ].mean(1),
            "value/transition_error": spectrum.left_out_errors(future)[nearest, 1].mean(1),
        }

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        stream = partial(self._stream, batches, self.target_policy(policy))
        count, sample = self._survey(stream(), batches.communicator)
        candidates, small = self._candidates(), sample.thinned(TUNING_ROWS)
        widths_open = any(open_parts(candidate.kernel) for candidate in candidates)
        tunes = widths_open or self.reward_noise is None or self.transition_noise is None
        centered = tunes and sample.never_ends(self.gamma)
        choice = choose_kernel(candidates, small, self.gamma, self._capacity, centered=centered)
        dictionary, coarsen = candidates[choice], False
        pilot = cache(partial(self._pilot, dictionary, small, count, centered=centered))
        self.prior_mean = pilot().prior_mean if centered else torch.zeros_like(self.prior_mean)
        noises = (
            pilot().reward_noise if self.reward_noise is None else self._on_device(self.reward_noise),
            pilot().transition_noise if self.transition_noise is None else self._on_device(self.transition_noise),
        )
        least, has_matrix = min(map(as_number, noises)), any(isinstance(noise, Tensor) for noise in noises)

        if has_matrix or (self._is_exact(count) and dictionary.resolves(least, small.point)):
            self._check_matrices(count)
            self._check_room(count, 5)
            sample = Steps.cat(stream()) if count > len(sample) else sample
            dictionary.centers = sample.point.clone()
            regressions = Regressions.exact(dictionary, sample.centered(self.prior_mean, self.gamma))
        else:  # too many transitions, or no regulariser, in which case repeated states need a dictionary
            limit = count if self._is_exact(count) else min(self._capacity, count)
            self._check_room(limit, 10)
            if self.transition_noise == 0 and self.tolerance is None:
                coarsen = widths_open or not _spans_cleanly(dictionary, sample.point, limit)
            if coarsen:
                trial = TunedModel(dictionary, small, self.gamma, min(limit, SPARSE_CENTERS), centered=centered)
                size, dictionary = trial.best_size(), trial.dictionary  # the size holds only for these centres
                dictionary.truncate(size)
            else:
                tolerance = self._tolerance_for(least, dictionary, sample.point)
                _choose_centers(dictionary, sample, stream() if count > len(sample) else (), tolerance, limit)
            chunks = (chunk.centered(self.prior_mean, self.gamma) for chunk in regroup(stream(), CHUNK_ROWS))
            regressions = Regressions.sparse(dictionary, chunks, batches.communicator)

        safe = safe_radius(self.gamma)
        rollout = regressions.solve(self.gamma, *noises, below=safe if self.transition_noise is None else None)
        while coarsen and rollout.radius >= safe and len(dictionary) > 1:
            dictionary.truncate(len(dictionary) * 4 // 5)
            regressions = regressions.leading(len(dictionary))
            rollout = regressions.solve(self.gamma, *noises)

        self.dictionary, self._choice = dictionary, choice
        self.support = self._support_of(sample)
        self._adopt(rollout, regressions, sample)
        self.noises = self.weights.new_tensor([as_number(noises[0]), as_number(rollout.noise)])
        used = dict(zip(("model/reward_noise", "model/transition_noise"), self.noises.tolist(), strict=True))
        return (
            self._report(sample)
            | used
            | {"model/spectral_radius": rollout.radius, CONVERGED: float(rollout.radius < 1)}
        )

    def _pilot(self, dictionary: Dictionary, sample: Steps, count: int, *, centered: bool) -> TunedModel:
        pilot = TunedModel(dictionary, sample, self.gamma, min(self._capacity, SPARSE_CENTERS), centered=centered)
        if self._is_exact(count) and len(sample) > len(pilot.dictionary) == SPARSE_CENTERS:
            # The pilot's approximation error would be mistaken for noise, so give it a centre for each transition.
            return TunedModel(dictionary, sample.thinned(SPARSE_CENTERS), self.gamma, SPARSE_CENTERS, centered=centered)
        return pilot

    def _on_device(self, noise: Noise) -> Noise:
        return noise.to(self.device) if isinstance(noise, Tensor) else noise

    def _check_matrices(self, count: int) -> None:
        for name in ("reward_noise", "transition_noise"):
            noise = getattr(self, name)
            if isinstance(noise, Tensor) and len(noise) != count:
                raise ValueError(f"{name} must have a row for each of the {count} transitions, got {len(noise)}.")
            if isinstance(noise, Tensor) and (self.tolerance is not None or count > (self.max_centers or count)):
                raise ValueError(f"{name} must be a float in the sparse form. Leave out max_centers and tolerance.")

    def _adopt(self, rollout: ModelValue, regressions: Regressions, sample: Steps) -> None:
        weights = torch.stack([rollout.weights, rollout.reward_weights, rollout.future_weights], 1)
        if len(self.dictionary.factor):
            weights, sample = self.dictionary.unwhiten(weights), sample.thinned(TUNING_ROWS)
            self.moments = torch.stack([regressions.gram, regressions.next_gram])
        else:
            self.moments = weights.new_empty(0)
        self.weights, self.reward_weights, self.future_weights = (column.clone() for column in weights.mT.contiguous())
        self.rows = sample.table


def _choose_centers(
    dictionary: Dictionary, sample: Steps, stream: Iterable[Steps], tolerance: float, limit: int
) -> None:
    """Cover the sample closely, and then, while there is room, any rare states in the stream that it missed."""
    dictionary.cover(sample.point, tolerance, limit)
    for chunk in regroup(stream, CHUNK_ROWS):
        if len(dictionary) >= limit:
            break
        dictionary.cover(chunk.point, max(tolerance, 1e-3), limit)


def _spans_cleanly(dictionary: Dictionary, points: Tensor, limit: int) -> bool:
    """Whether each point is either clearly independent of the others, or dependent to within rounding."""
    trial = dictionary.blank()
    return bool(trial.gaps(points, trial.cover(points, 1e-8, limit)).max() < FINEST / 2)


def _check_noise(name: str, noise: Any) -> Noise | None:
    if noise is None:
        return None
    matrix = as_tensor(name, noise, dtype=torch.float64).detach()
    if matrix.ndim == 0:
        return check_number(name, noise, 0)
    if matrix.shape not in ((len(matrix),), (len(matrix),) * 2):
        raise ValueError(f"{name} must be a float or have shape (n,) or (n, n), got {tuple(matrix.shape)}.")
    return check_finite(name, matrix.to_dense()).clone()
