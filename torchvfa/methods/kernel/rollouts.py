"""The value of a linear model of rewards and transitions, and whether its rollouts converge."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchvfa.methods.base import DivergenceError

Noise = float | Tensor

_DIRECT_SIZE = 32
_MAX_KRYLOV = 256


@dataclass(frozen=True)
class Rollout:
    """A model's value, as weights on the same features as the model.

    Attributes:
        weights: w, the value: the sum of the other two.
        reward_weights: The predicted reward.
        future_weights: The predicted γ·V(s′).
        radius: The spectral radius of one discounted step. The rollouts sum to w only if it is below 1.
    """

    weights: Tensor
    reward_weights: Tensor
    future_weights: Tensor
    radius: float


@dataclass(frozen=True)
class Regressions:
    """What the reward and transition models are fitted to: (K, K′, r), or on features Z, (ZᵀZ, ZᵀZ′, Zᵀr)."""

    gram: Tensor
    next_gram: Tensor
    reward: Tensor

    def leading(self, size: int) -> "Regressions":
        """The same on the first ``size`` features."""
        return Regressions(self.gram[:size, :size], self.next_gram[:size, :size], self.reward[:size])

    def roll_out(self, gamma: float, reward_noise: Noise, transition_noise: Noise) -> Rollout:
        """w = [I − γ(K + Σ_P)⁻¹K′]⁻¹(K + Σ_R)⁻¹r."""
        solve = solver(self.gram, reward_noise)
        reward_weights = solve(self.reward)
        if isinstance(reward_noise, Tensor) or isinstance(transition_noise, Tensor) or reward_noise != transition_noise:
            solve = solver(self.gram, transition_noise)
        radius = spectral_radius(lambda values: gamma * (self.next_gram @ solve(values)), self.reward)
        matrix = regularized(self.gram, transition_noise).sub_(self.next_gram, alpha=gamma)
        future = torch.linalg.solve_ex(matrix, gamma * (self.next_gram @ reward_weights)).result
        radius = radius if future.isfinite().all() else math.inf
        return Rollout(reward_weights + future, reward_weights, future, radius)

    def stable(self, gamma: float, reward_noise: Noise, transition_noise: float) -> tuple[Rollout, float]:
        """The rollout, and ``transition_noise`` raised as far as it takes for that to converge with room to spare."""
        while (rollout := self.roll_out(gamma, reward_noise, transition_noise)).radius >= safe_radius(gamma):
            if math.isinf(transition_noise := 3 * transition_noise):
                raise DivergenceError("The model's rollouts overflow at any regulariser. Rescale the rewards.")
        return rollout, transition_noise


def safe_radius(gamma: float) -> float:
    """A true model's radius is at most γ. Below this one, errors grow at most twice as much as they would in that."""
    return min((1 + gamma) / 2, 1 - 1e-9)


def regularized(gram: Tensor, noise: Noise) -> Tensor:
    """K + Σ in a new tensor, where Σ is a number times I, a diagonal or a matrix."""
    if isinstance(noise, Tensor) and noise.ndim == 2:
        return gram + noise
    matrix = gram.clone()
    matrix.diagonal().add_(noise)
    return matrix


def cholesky(gram: Tensor, noise: float) -> Tensor:
    """The lower Cholesky factor of K + noise·I."""
    factor, failed = torch.linalg.cholesky_ex(regularized(gram, noise).mT)
    if failed:
        raise ValueError(
            f"The kernel matrix plus {noise:g}·I is not positive definite. Either the kernel is not positive "
            "semi-definite, or states repeat and the regulariser is too small for that."
        )
    return factor


def solver(gram: Tensor, noise: Noise) -> Callable[[Tensor], Tensor]:
    """The function that applies (K + Σ)⁻¹ to a vector or a matrix."""
    if isinstance(noise, Tensor):  # not necessarily symmetric
        factor, pivots, failed = torch.linalg.lu_factor_ex(regularized(gram, noise))
        pivot_sizes = factor.diagonal().abs()
        if failed or pivot_sizes.min() < 1e-14 * pivot_sizes.max():
            raise ValueError("The kernel matrix plus the regulariser is singular. Add a small number to its diagonal.")
        return lambda b: torch.linalg.lu_solve(factor, pivots, b.reshape(len(b), -1)).reshape(b.shape)
    factor = cholesky(gram, noise)

    def solve(b: Tensor) -> Tensor:  # torch.cholesky_solve would copy the factor in each call
        half = torch.linalg.solve_triangular(factor, b if b.ndim == 2 else b[:, None], upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True).reshape(b.shape)

    return solve


def spectral_radius(step: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """The largest modulus among the eigenvalues of a linear map of vectors shaped ``like``, by Arnoldi's method.

    It stops once the leading Ritz value is good to 1e-8, or to 2% of its distance from 1.
    """
    size = min(len(like), _MAX_KRYLOV)
    basis, projected = like.new_zeros(size + 1, len(like)), like.new_zeros(size + 1, size)
    vector = torch.rand(len(like), generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(like)
    radius, look = 0.0, _DIRECT_SIZE
    basis[0] = vector / vector.norm()
    for k in range(1, size + 1):
        vector = step(basis[k - 1])
        for _ in range(2):
            overlap = basis[:k] @ vector
            projected[:k, k - 1] += overlap
            vector = torch.addmv(vector, basis[:k].mT, overlap, alpha=-1)
        norm = float(vector.norm())
        if k in (look, size) or norm < 1e-12:
            values, vectors = torch.linalg.eig(projected[:k, :k])
            leader = int(values.abs().argmax())
            radius, look = float(values[leader].abs()), 2 * look
            if norm * float(vectors[-1, leader].abs()) < max(0.02 * abs(1 - radius), 1e-8):
                break
        projected[k, k - 1], basis[k] = norm, vector / norm
    return radius
