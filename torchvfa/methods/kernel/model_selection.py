"""Tuning a kernel model by the two terms of its Bellman error, on a sample."""

from functools import partial

import torch
from torch import Tensor

from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.model_value import Regressions, safe_radius
from torchvfa.methods.kernel.steps import Steps
from torchvfa.methods.kernel.tuning import TUNING_CENTERS, Spectrum, Widths, gaussian_loss, sketch
from torchvfa.nn.kernels.stationary import StationaryKernel

_FOLDS = 8  # each costs a solve for every size, and leaving out an eighth hardly moves the best size


class TunedModel:
    """A small kernel model with tuned regularisers.

    The reward model is a regression of r, and the transition model matters only as a regression of γ·V(s′). Each gets
    the regulariser that maximises the marginal likelihood of its own targets.

    Args:
        centered: Whether V has a prior mean. A regulariser pulls every backup towards that mean, and over a long
            horizon the pulls add up. So it is set to the mean of the resulting values, where they cancel.

    Attributes:
        reward_noise, transition_noise: The tuned regularisers.
        prior_mean: The prior mean, or zero.
        target: r + γ·V(s′) for each transition, minus the prior mean. Kernels are compared on this fixed target, so
            that none gains merely by making V flatter.
    """

    def __init__(self, dictionary: Dictionary, sample: Steps, gamma: float, limit: int, *, centered: bool) -> None:
        response = sample.response(gamma)
        self.prior_mean = constant_value(sample.reward, response) * centered
        reward = sample.reward - self.prior_mean * response
        self.dictionary, features = sketch(dictionary, sample.point, limit)
        next_features, both = self.dictionary.features(sample.next_point), torch.stack([reward, response], 1)
        regressions = Regressions(features.mT @ features, features.mT @ next_features, features.mT @ both)
        spectrum = Spectrum(features)
        self.reward_noise = float(spectrum.noises[spectrum.likeliest(reward)])
        noise = float(features.square().sum()) / len(features) / 30
        # Other kernels may be unable to represent a constant, and then the mean of their values is no guide.
        settles = centered and any(isinstance(part, StationaryKernel) for part in dictionary.kernel.modules())
        for _ in range(3):
            rollout = regressions.solve(gamma, self.reward_noise, noise, below=safe_radius(gamma))
            mean, kept = features.mean(0) @ rollout.weights
            shift = mean / kept if settles and kept > 0 else 0 * mean
            weights = rollout.weights[:, 0] - shift * rollout.weights[:, 1]
            self.transition_noise, future = float(rollout.noise), next_features @ (gamma * weights)
            noise = float(spectrum.noises[spectrum.likeliest(future)])
        self.prior_mean, reward = self.prior_mean + shift, reward - shift * response
        self.target = reward + future
        self._features, self._weights, self._settles = features, weights, settles
        self._sides = torch.cat([features - gamma * next_features, reward[:, None]], 1)  # Zᵀ·this is [A b]

    def best_size(self) -> int:
        """The number of leading centres with which plain LSTD is closest to this model's V, by cross-validation."""
        m = len(self.dictionary)
        sizes = sorted({round(m ** (power / 32)) for power in range(33)})
        # The folds are equal blocks, because a thinned sample has no episodes to split by. Each fold's TD matrix is one
        # product of features that are already in memory, so `Moments` would add nothing.
        folds = self._features.tensor_split(_FOLDS)
        systems = torch.stack([z.mT @ rest for z, rest in zip(folds, self._sides.tensor_split(_FOLDS), strict=True)])
        errors = systems.new_zeros(len(sizes))
        low, high = (self._features @ self._weights).aminmax()  # clipping keeps a few outliers from deciding

        def solve(system: Tensor, size: int) -> Tensor:
            return torch.linalg.solve_ex(system[:size, :size], system[:size, -1]).result

        wholes = [solve(systems.sum(0), size) for size in sizes]
        for features, system in zip(folds, systems.sum(0) - systems, strict=True):
            values = features @ self._weights
            for index, (size, whole) in enumerate(zip(sizes, wholes, strict=True)):
                found = features[:, :size] @ solve(system, size)
                if self._settles:  # ignore a fold's constant offset, which is 1/(1 − γ) times its noise at any size
                    found += (features[:, :size] @ whole - found).median()
                errors[index] += (found.clamp(low, high) - values).square().sum()
        return sizes[int(errors.nan_to_num(torch.inf).argmin())]


def constant_value(reward: Tensor, response: Tensor) -> Tensor:
    """The constant V whose TD errors add up to zero, or zero if their sum does not depend on it."""
    return reward.sum() / response.sum() if response.sum() > 1e-9 * len(reward) else reward.new_zeros(())


def held_out_loss(dictionary: Dictionary, sample: Steps, target: Tensor, limit: int) -> float:
    """The held-out negative log likelihood of ``target``, under the kernel's likeliest regulariser."""
    spectrum = Spectrum(sketch(dictionary, sample.point, limit)[1])
    return gaussian_loss(spectrum.held_out_errors(target, spectrum.likeliest(target)))


def choose_kernel(candidates: list[Dictionary], sample: Steps, gamma: float, limit: int, *, centered: bool) -> int:
    """Tune the widths that are None in place, and return the index of the candidate with the least held-out error."""
    limit = min(limit, TUNING_CENTERS)
    for candidate in candidates:
        widths = Widths(candidate.kernel, sample.state)
        for _ in range(2 if widths.parts else 0):  # better widths give a better V, and so a better target
            target = TunedModel(candidate, sample, gamma, limit, centered=centered).target
            if not widths.search(partial(held_out_loss, candidate, sample, target, limit)):
                break
    if len(candidates) == 1:
        return 0
    # A kernel would be favoured by targets from its own V, so each is scored on the targets of all.
    targets = [TunedModel(candidate, sample, gamma, limit, centered=centered).target for candidate in candidates]
    losses = [sum(held_out_loss(candidate, sample, target, limit) for target in targets) for candidate in candidates]
    return losses.index(min(losses))
