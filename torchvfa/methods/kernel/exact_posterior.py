"""GPTD's exact posterior, (A·K·Aᵀ + σ²I)⁻¹, applied without a float64 factorisation where that is faster."""

import torch
from torch import Tensor

from torchvfa.data.sampling import spread_rows
from torchvfa.linalg import Operator, cholesky_solver
from torchvfa.methods.kernel.dictionary import FINEST, Dictionary
from torchvfa.methods.kernel.matrices import factorize, solver
from torchvfa.methods.kernel.observations import Observations

_PANEL_ENTRIES = 2**19  # 4 MB, which stays in the cache
_ITERATIVE_ROWS = 600  # with fewer transitions, a float64 factorisation is the fastest
_LOW_RANK_ROWS = 2000  # with fewer, a float32 factorisation costs less than a pivoted one
_PRECISION = 3e-10  # the relative residual at which the mean agrees with a direct solve to about 1e-9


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

    def dense(self, dtype: torch.dtype = torch.float64, *, upper: bool = True) -> Tensor:
        """The matrix in a new tensor. Without ``upper``, only its lower triangle is right."""
        matrix = self._panels[-1].new_empty(2 * self._panels[-1].shape[1:], dtype=dtype)
        for panel in self._panels:
            start, end = panel.shape[1] - len(panel), panel.shape[1]
            matrix[start:end, :end] = panel
            matrix[:start, start:end] = matrix[start:end, :start].mT if upper else 0
        return matrix


def covariance(gram: Tensor, observations: Observations) -> Tensor:
    """A·K·Aᵀ."""
    return gram if observations.direct else observations(observations(gram).mT)


def posterior_weights(dictionary: Dictionary, observations: Observations, noise: float) -> tuple[Tensor, int]:
    """Aᵀ(A·K·Aᵀ + σ²I)⁻¹·target, and the number of conjugate-gradient steps that gave it (zero if Cholesky did).

    The preconditioners are tried from the cheapest up, and each is abandoned once it converges too slowly to beat the
    next. On 4,000 transitions, the low-rank one makes a fit 3.3 times as fast with 2 state variables, and the float32
    one 1.7 times as fast with 10.
    """
    gram, target = Gram(dictionary, observations.points), observations.target

    def apply(vector: Tensor) -> Tensor:
        spread = gram @ observations.transposed(vector[:, None])[:, 0]
        return observations(spread[:, None])[:, 0] + noise * vector

    solution, steps = None, 0
    if len(target) > _LOW_RANK_ROWS and (precondition := _low_rank(dictionary, observations, noise)):
        solution, steps = _conjugate_gradients(apply, precondition, target, len(target) // 100)
    if solution is None and len(target) > _ITERATIVE_ROWS and (precondition := _single(gram, observations, noise)):
        solution, steps = _conjugate_gradients(apply, precondition, target, 25)
    if solution is None:
        solution = solver(covariance(gram.dense(), observations), noise)(target)
    return observations.transposed(solution[:, None])[:, 0], steps


def _low_rank(dictionary: Dictionary, observations: Observations, noise: float) -> Operator | None:
    """The inverse of a pivoted Cholesky approximation, or None if its error is large beside the noise."""
    points, size = observations.points, len(observations.target) // 16
    for rows in (spread_rows(len(points), 2 * size, points.device), slice(None)):  # try a sample first
        diagonal = dictionary.diagonal(points[rows])
        tolerance = min(max(0.01 * noise / float(diagonal.mean()), FINEST), 0.01)
        features = dictionary.blank().cover(points[rows], tolerance, min(size, len(diagonal) // 4))
        missed = max(float(diagonal.mean() - features.norm() ** 2 / len(diagonal)), 0)
        if missed > 0.3 * noise:
            return None
    features = observations(features)
    solve = solver(features.mT @ features, noise + missed)
    return lambda vector: torch.addmv(vector, features, solve(vector @ features), alpha=-1)


def _single(gram: Gram, observations: Observations, noise: float) -> Operator | None:
    """The inverse by a Cholesky factorisation in single precision, or None if that fails."""
    matrix = covariance(gram.dense(torch.float32, upper=not observations.direct), observations)
    matrix += 1e-9 * noise  # keeps subnormal numbers, which are slow, out of the factor
    matrix.diagonal().add_(noise)
    return cholesky_solver(matrix) if factorize(matrix) else None


def _conjugate_gradients(
    apply: Operator, precondition: Operator, target: Tensor, budget: int
) -> tuple[Tensor | None, int]:
    solution, residual, direction = torch.zeros_like(target), target, torch.zeros_like(target)
    size, energy = float(target.norm()), target.new_ones(())
    for step in range(budget):
        left = float(residual.norm())
        if left <= _PRECISION * size:
            drifted = float((target - apply(solution)).norm()) > 10 * _PRECISION * size
            return None if drifted else solution, step
        if step >= 15 and not left < size * _PRECISION ** ((step - 10) / budget):
            break
        preconditioned = precondition(residual / left)
        before, energy = energy, residual @ preconditioned
        direction = torch.addcmul(preconditioned, energy / before, direction)
        product = apply(direction)
        length = energy / (direction @ product)
        solution, residual = solution + length * direction, residual - length * product
    return None, 0
