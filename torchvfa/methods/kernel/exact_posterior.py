"""GPTD's exact posterior, (A·K·Aᵀ + σ²I)⁻¹, applied without a factorisation where that is faster."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.observations import Observations
from torchvfa.methods.kernel.rollouts import solver

_PANEL_ENTRIES = 2**18
_ITERATIVE_ROWS = 750
_PRECISION = 1e-11


class Gram:
    """A kernel matrix, of which only the lower triangle is computed, in panels of rows that fit in the cache."""

    def __init__(self, dictionary: Dictionary, points: Tensor) -> None:
        rows = max(_PANEL_ENTRIES // len(points), 32)
        ends = range(rows, len(points) + rows, rows)
        self._panels = [dictionary.gram(points[end - rows : end], points[:end]) for end in ends]

    def __matmul__(self, vector: Tensor) -> Tensor:
        product = torch.zeros_like(vector)
        for panel in self._panels:
            start, end = panel.shape[1] - len(panel), panel.shape[1]
            product[start:end].addmv_(panel, vector[:end])
            product[:start].addmv_(panel[:, :start].mT, vector[start:end])
        return product

    def dense(self) -> Tensor:
        if len(self._panels) == 1:
            return self._panels[0]
        matrix = self._panels[-1].new_empty(2 * self._panels[-1].shape[1:])
        for panel in self._panels:
            start, end = panel.shape[1] - len(panel), panel.shape[1]
            matrix[start:end, :end], matrix[:start, start:end] = panel, panel[:, :start].mT
        return matrix


def covariance(gram: Gram, observations: Observations) -> Tensor:
    """A·K·Aᵀ."""
    return observations(observations(gram.dense()).mT)


def posterior_weights(dictionary: Dictionary, observations: Observations, noise: float) -> tuple[Tensor, int]:
    """Aᵀ(A·K·Aᵀ + σ²I)⁻¹·target, and the number of conjugate-gradient steps that gave it (zero if Cholesky did).

    Conjugate gradients get as many steps as a factorisation would cost, and are given up once they fall behind.
    """
    gram, target = Gram(dictionary, observations.points), observations.target
    solution, steps = None, 0
    if len(target) > _ITERATIVE_ROWS:

        def apply(vector: Tensor) -> Tensor:
            spread = gram @ observations.transposed(vector[:, None])[:, 0]
            return observations(spread[:, None])[:, 0] + noise * vector

        precondition = _preconditioner(dictionary, observations, noise)
        solution, steps = _conjugate_gradients(apply, precondition, target, len(target) // 40)
    if solution is None:
        solution, steps = solver(covariance(gram, observations), noise)(target), 0
    return observations.transposed(solution[:, None])[:, 0], steps


def _preconditioner(dictionary: Dictionary, observations: Observations, noise: float) -> Callable[[Tensor], Tensor]:
    """The inverse of a pivoted Cholesky approximation, with what it misses added to the noise."""
    points, rough = observations.points, dictionary.blank()
    diagonal = dictionary.diagonal(points)
    tolerance = min(max(0.01 * noise / float(diagonal.mean()), 1e-10), 0.01)
    features = rough.cover(points, tolerance, len(observations.target) // 8)
    noise += max(float((diagonal - features.square().sum(1)).mean()), 0)
    features = observations(features)
    solve = solver(features.mT @ features, noise)
    return lambda vector: torch.addmv(vector, features, solve(vector @ features), alpha=-1)


def _conjugate_gradients(
    apply: Callable[[Tensor], Tensor], precondition: Callable[[Tensor], Tensor], target: Tensor, budget: int
) -> tuple[Tensor | None, int]:
    solution, residual, direction = torch.zeros_like(target), target, torch.zeros_like(target)
    size, energy = float(target.norm()), target.new_ones(())
    for step in range(budget):
        left = float(residual.norm())
        if left <= _PRECISION * size:
            drifted = float((target - apply(solution)).norm()) > 100 * _PRECISION * size
            return None if drifted else solution, step
        if step >= 15 and not left < size * _PRECISION ** ((step - 10) / budget):
            break
        preconditioned = precondition(residual)
        before, energy = energy, residual @ preconditioned
        direction = torch.addcmul(preconditioned, energy / before, direction)
        product = apply(direction)
        length = energy / (direction @ product)
        solution, residual = solution + length * direction, residual - length * product
    return None, 0
