"""The value of a linear model of rewards and transitions, and whether its rollouts converge."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torchvfa.distributed import Communicator
from torchvfa.linalg import Operator, add_gram
from torchvfa.methods.core import DivergenceError
from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.matrices import Noise, regularized, solver, spectral_radius
from torchvfa.methods.kernel.steps import Steps


@dataclass(frozen=True)
class ModelValue:
    """A model's value, as weights on the same features as the model.

    Attributes:
        weights: w, the value: the sum of the other two.
        reward_weights: The predicted reward.
        future_weights: The predicted γ·V(s′).
        radius: The spectral radius of one discounted step. The rollouts sum to w only if it is below 1.
        noise: The Σ_P that was used.
    """

    weights: Tensor
    reward_weights: Tensor
    future_weights: Tensor
    radius: float
    noise: Noise


@dataclass(frozen=True)
class Regressions:
    """What the reward and transition models are fitted to: (K, K′, r), or on features Z, (ZᵀZ, ZᵀZ′, Zᵀr).

    Several columns of rewards give as many columns of weights.
    """

    gram: Tensor
    next_gram: Tensor
    reward: Tensor

    @classmethod
    def exact(cls, dictionary: Dictionary, steps: Steps) -> Self:
        """With a centre at every transition."""
        grams = steps.table.new_empty(2, len(steps), len(steps))
        for gram, points in zip(grams, (steps.point, steps.next_point), strict=True):
            for panel, rows in zip(gram.split(128), points.split(128), strict=True):
                panel.copy_(dictionary.gram(rows, steps.point))
        return cls(grams[0], grams[1], steps.reward)

    @classmethod
    def sparse(cls, dictionary: Dictionary, chunks: Iterable[Steps], ranks: Communicator) -> Self:
        """On the dictionary's features.

        These are not `Moments`, which hold only ZᵀZ − γZᵀZ′. The two regularisers need the terms apart, and Z′ is
        whitened once at the end rather than in every chunk.
        """
        gram, next_gram = torch.zeros_like(dictionary.factor), torch.zeros_like(dictionary.factor)
        reward = gram.new_zeros(len(gram))
        for chunk, mine in ranks.take_turns(chunks):
            if mine:
                features = dictionary.features(chunk.point)
                add_gram(gram, features)
                next_gram.addmm_(features.mT, dictionary.gram(chunk.next_point, dictionary.centers))
                reward.addmv_(features.mT, chunk.reward)
        ranks.check_same(dictionary.centers)
        ranks.add_up([gram, next_gram, reward])
        return cls(gram, dictionary.whiten(next_gram), reward)

    def leading(self, size: int) -> "Regressions":
        """The same on the first ``size`` features."""
        return Regressions(self.gram[:size, :size], self.next_gram[:size, :size], self.reward[:size])

    def solve(
        self, gamma: float, reward_noise: Noise | None, noise: Noise, *, below: float | None = None
    ) -> ModelValue:
        """w = [I − γ(K + Σ_P)⁻¹K′]⁻¹(K + Σ_R)⁻¹r.

        Args:
            gamma, reward_noise, noise: γ, Σ_R and Σ_P. A Σ_R of None follows Σ_P.
            below: Triple Σ_P until the spectral radius is less than this.
        """
        while True:
            solve = solver(self.gram, noise)
            radius = self._radius(gamma, solve)
            if below is None or radius < below:
                break
            noise = 3 * noise
            if not 0 < as_number(noise) < math.inf:
                raise DivergenceError("The model's rollouts diverge at any regulariser. Rescale the kernel.")
        if reward_noise is not None and (
            isinstance(noise, Tensor) or isinstance(reward_noise, Tensor) or reward_noise != noise
        ):
            solve = solver(self.gram, reward_noise)
        reward_weights = solve(self.reward)
        del solve  # frees a factor before the next one is made
        matrix = regularized(self.gram, noise).sub_(self.next_gram, alpha=gamma)
        future = torch.linalg.solve_ex(matrix, gamma * (self.next_gram @ reward_weights)).result
        if not future.isfinite().all():
            raise DivergenceError(
                f"The model's rollouts diverge (spectral radius {radius:.3g}), and it has no finite value. "
                "Lower gamma, or use KernelModel with transition_noise at None."
            )
        return ModelValue(reward_weights + future, reward_weights, future, radius, noise)

    def _radius(self, gamma: float, solve: Operator) -> float:
        return spectral_radius(lambda values: gamma * (self.next_gram @ solve(values)), self.gram[0])


def safe_radius(gamma: float) -> float:
    """The spectral radius up to which a model amplifies errors at most twice as much as a true one, which has γ."""
    return min((1 + gamma) / 2, 1 - 1e-9)


def as_number(noise: Noise) -> float:
    """A regulariser's mean diagonal."""
    return float((noise.diagonal() if noise.ndim == 2 else noise).mean()) if isinstance(noise, Tensor) else noise
