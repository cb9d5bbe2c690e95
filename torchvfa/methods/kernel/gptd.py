"""Gaussian-process temporal differences (Engel, Mannor & Meir, 2003 and 2005)."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchvfa.caching import Cache
from torchvfa.data import Batches, Policy, Transitions
from torchvfa.inputs import check_choice, check_number
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.support import Support
from torchvfa.methods.kernel.base import CHUNK_ROWS, SPARSE_CENTERS, KernelMethod, Kernels
from torchvfa.methods.kernel.dictionary import FINEST, Dictionary
from torchvfa.methods.kernel.exact_posterior import Gram, covariance, posterior_weights
from torchvfa.methods.kernel.likelihood import Tuned, as_regression, choose_by_likelihood, choose_for_bootstraps
from torchvfa.methods.kernel.matrices import cholesky
from torchvfa.methods.kernel.observations import Observations
from torchvfa.methods.kernel.return_posterior import ReturnPosterior, bootstrapped_weights
from torchvfa.methods.kernel.sparse_posterior import SparsePosterior
from torchvfa.methods.kernel.steps import Steps, regroup, survey
from torchvfa.methods.kernel.tuning import TUNING_ROWS, open_parts

_ONLINE_EXACT_ROWS = 500  # up to here, solving afresh in every update takes only milliseconds
_EXACT_CUTS = 500  # each truncated trajectory adds a right-hand side to the exact solve
_RETURN_ROWS = 2**16  # transitions whose returns are summed at once for tuning. A chunk's end truncates one trajectory


@dataclass(frozen=True)
class _Settings:
    """The hyperparameters beside the kernel."""

    noise: float = 0.0  # σ²
    scale: float = 1.0  # the factor on the whole covariance
    rows: int = 0  # how many transitions they were tuned on


class GPTD(KernelMethod):
    """The posterior of a Gaussian process V, given r = H·V + noise.

    ``fit`` is exact on small data. ``update`` is the online sparse form, which adds transitions and centres to what was
    learned before. Widths and noise that are None are tuned by marginal likelihood. ``update`` tunes them again each
    time that the number of transitions has doubled, up to a few thousand.

    Args:
        kernel, gamma, n_actions, max_centers, tolerance, model, seed: As for `KernelMethod`.
        noise: σ². When it is given, the prior is the kernel itself, with mean zero. When it is tuned, so are
            `prior_mean` and a factor on the whole covariance, which scales `variance` but not the mean.
        noise_model: "returns" is regression on returns, which bootstrap from V where a trajectory is truncated.
            The papers' models are "monte_carlo", with noise σ²HHᵀ, and "white", with σ²I. "monte_carlo" is the same as
            "returns" on episodes that terminate. If transitions are stochastic, it is biased by every truncation, and
            "white" is always biased.
        forgetting: The share of its weight that older data loses at each ``update``, for a policy that changes.
    """

    def __init__(
        self,
        kernel: Kernels = None,
        *,
        gamma: float,
        noise: float | None = None,
        noise_model: str = "returns",
        forgetting: float = 0.0,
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
        self.noise = None if noise is None else check_number("noise", noise, 0)
        self.noise_model = check_choice("noise_model", noise_model, ("returns", "monte_carlo", "white"))
        self.forgetting = check_number("forgetting", forgetting, 0, 1)
        self.posterior = self._new_posterior()
        self._settings = _Settings()
        self._factor: Cache[tuple[Dictionary, Tensor]] = Cache()  # for variances, found when they are first asked for

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"settings": asdict(self._settings)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._settings = _Settings(**state["settings"])

    @property
    def noise_variance(self) -> float:
        """The variance of an observation's noise, in the units of `variance`."""
        return self._settings.noise * self._settings.scale

    def variance(self, state: Any) -> Tensor:
        """The posterior variance of the values, in their shape."""
        return self._at(self._variance, state)

    def maps(self, state: Tensor) -> dict[str, Tensor]:
        if not len(self.weights):
            return {}
        return {"value/variance": self.variance(state).view(len(state), -1).mean(1)}

    def _variance(self, state: Tensor) -> Tensor:
        if not len(self.weights):
            raise RuntimeError(f"This {type(self).__name__} has seen no data yet. Call fit or update first.")
        points, noise = self._points(state), self._settings.noise
        sources = [self.weights, self.rows, self.posterior.gram, *self.fitted_kernel.state_dict().values()]
        dictionary, factor = self._factor.get(sources, self._factorize)
        if len(dictionary.factor):
            features = dictionary.features(points).mT
            explained = features.square().sum(0) - noise * _whitened_norms(factor, features)
        else:
            observations = Observations(self._kept, self.gamma, white=self._white)
            explained = _whitened_norms(factor, observations(dictionary.gram(dictionary.centers, points)))
        variance = self._settings.scale * (dictionary.diagonal(points) - explained).clamp_min(0)
        return variance.view(len(state), -1) if self.n_actions else variance

    def _factorize(self) -> tuple[Dictionary, Tensor]:
        """A dictionary and a Cholesky factor: of its weights' precision, or if it is exact of the data's covariance."""
        dictionary, posterior, noise = self.dictionary, self.posterior, self._settings.noise
        if not self._sparse:
            steps = self._kept
            if not (self._bootstraps and (self.noise is None or _cuts(steps))):
                observations = Observations(steps, self.gamma, white=self._white)
                return dictionary, cholesky(
                    covariance(Gram(dictionary, dictionary.centers).dense(), observations), noise
                )
            dictionary, posterior = dictionary.blank(), self._new_posterior()
            posterior.reset(FINEST)
            posterior.add(dictionary, steps, self.gamma, limit=2 * len(steps))
        return dictionary, posterior.precision_factor(noise)

    def _new_posterior(self) -> SparsePosterior:
        posterior = (
            ReturnPosterior(overlaps=self.noise is None) if self._bootstraps else SparsePosterior(white=self._white)
        )
        return posterior.to(self.device)

    def _steps(self, data: Transitions, policy: Policy | None) -> Steps:
        steps = super()._steps(data, policy)
        if self._bootstraps and policy is not None and not self.n_actions:
            steps.table[:, -1] = 0  # a longer return would need a product of importance ratios
        return steps

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        stream = partial(self._stream, batches, self.target_policy(policy))
        count, sample = self._survey(stream(), batches.communicator)
        self._check_room(count if self._is_exact(count) else min(count, self._capacity), 2)
        self._tune(stream, count)
        self.support = self._support_of(sample)
        if self._is_exact(count) and self._has_noise(sample) and not (self._bootstraps and _cuts(sample) > _EXACT_CUTS):
            return self._solve_exactly(sample)
        self._start_sparse(sample, self._tolerance_for(self._settings.noise, self.dictionary, sample.point))
        for chunk, mine in batches.communicator.take_turns(regroup(stream(), CHUNK_ROWS)):
            self._add(chunk, counted=mine)
        batches.communicator.check_same(self.dictionary.centers)
        batches.communicator.add_up(self.posterior.totals())
        return self._solve_sparse(sample, sample if count == len(sample) else None)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        steps = self._steps(data, self.target_policy(policy))
        self.support = Support().to(self.device)  # online, an untried action is one to explore
        if not len(steps):
            return self._report(steps)
        history = Steps.cat([self._kept, steps]) if len(self.rows) or not len(self.weights) else None
        if history is not None:
            if retune := not len(self.weights) or (self._is_tuned and len(history) >= 2 * self._settings.rows):
                self._tune(lambda: [history], len(history))
            small = len(history) <= _ONLINE_EXACT_ROWS and self._is_exact(2 * len(history)) and not self.forgetting
            if small and self._has_noise(history):
                return self._solve_exactly(history)
            if retune or not self._sparse:
                self._start_sparse(steps := history, max(self.tolerance or 0, FINEST))
        self.posterior.forget(self.forgetting)
        for chunk in regroup([steps], CHUNK_ROWS):
            self.dictionary = self.posterior.make_room(self.dictionary, chunk.point, self._capacity)
            self._add(chunk)
        return self._solve_sparse(steps, history)

    def _add(self, steps: Steps, *, counted: bool = True) -> None:
        steps = steps.centered(self.prior_mean, self.gamma)
        self.posterior.add(self.dictionary, steps, self.gamma, limit=self._capacity, counted=counted)

    def _tune(self, stream: Callable[[], Iterable[Steps]], count: int) -> None:
        """Choose the kernel, as a dictionary with no centres yet, and the other hyperparameters."""
        candidates, self._choice, tuned = self._candidates(), 0, Tuned(self.noise or 0.0, 1.0, 0.0)
        if self._is_tuned:
            parts = (
                part.to_ends(self.gamma) if self._bootstraps else as_regression(part, self.gamma, white=self._white)
                for part in regroup(stream(), _RETURN_ROWS)
            )
            rows = survey(parts, TUNING_ROWS, self._generator())[1]
            choose = choose_for_bootstraps if self._bootstraps and rows.alive.any() else choose_by_likelihood
            self._choice, self.prior_mean, tuned = choose(
                candidates, rows, self.noise, min(self._capacity, SPARSE_CENTERS)
            )
        self.dictionary = candidates[self._choice]
        self._settings = _Settings(tuned.noise, tuned.variance if self.noise is None else 1.0, count)

    def _solve_exactly(self, steps: Steps) -> Diagnostics:
        centered, noise, taken = steps.centered(self.prior_mean, self.gamma), self._settings.noise, 0
        self.dictionary, self.rows = self.dictionary.blank(), steps.table
        self.posterior.reset()
        if self._bootstraps and _cuts(steps):
            self.dictionary.centers = steps.point.clone()
            self.weights = bootstrapped_weights(self.dictionary, centered, self.gamma, noise)
        else:
            observations = Observations(centered, self.gamma, white=self._white)
            self.dictionary.centers = observations.points
            self.weights, taken = posterior_weights(self.dictionary, observations, noise)
        return self._report(steps) | {"solver/steps": taken}

    def _start_sparse(self, sample: Steps, tolerance: float) -> None:
        self._check_room(min(self._capacity, 2 * len(sample)), 8)
        self.posterior.reset(tolerance)
        self.dictionary = self.dictionary.blank()
        self.dictionary.cover(sample.thinned(4 * self._capacity).point, tolerance, self._capacity)

    def _solve_sparse(self, sample: Steps, history: Steps | None) -> Diagnostics:
        """Find the weights, and keep the ``history`` of all transitions if a later update may tune again."""
        self.weights = self.dictionary.unwhiten(self.posterior.mean(self._settings.noise, self.gamma))
        keep = history is not None and self._is_tuned and self._settings.rows < TUNING_ROWS
        self.rows = history.table if history is not None and keep else self.rows.new_empty(0)
        return self._report(sample)

    def _report(self, sample: Steps) -> Diagnostics:
        return super()._report(sample) | ({"model/noise": self._settings.noise} if self._settings.rows else {})

    def _has_noise(self, sample: Steps) -> bool:
        """Whether σ² exceeds the rounding error. If not, repeated states need the sparse form."""
        return self.dictionary.resolves(self._settings.noise, sample.thinned(256).point)

    @property
    def _is_tuned(self) -> bool:
        kernels = self._kernels()
        return self.noise is None or len(kernels) > 1 or bool(open_parts(kernels[0]))

    @property
    def _bootstraps(self) -> bool:
        return self.noise_model == "returns"

    @property
    def _white(self) -> bool:
        return self.noise_model == "white"

    @property
    def _sparse(self) -> bool:
        return bool(len(self.dictionary.factor))


def _cuts(steps: Steps) -> int:
    """The number of truncated trajectories: those that stop without terminating."""
    return int((steps.alive & ~steps.continues).sum())


def _whitened_norms(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False).square().sum(0)
