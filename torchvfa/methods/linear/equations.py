"""Solving A·w = b with a default ridge that does not depend on the features' scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.linalg import Operator, ridge_inverse
from torchvfa.methods.core.coverage import gap_ridge
from torchvfa.methods.core.moments import Moments
from torchvfa.methods.core.scales import FeatureScales

_RANK_RIDGE = 1e-11  # of a feature's mean square: just above rounding, so that dependent features are solvable
# Of one transition at a feature's peak: keeps features that the data barely reach from extrapolating.
_TAIL_RIDGE = 1e-5
_REFINEMENTS = 2  # steps of iterative refinement. Each multiplies the default ridge's bias by its relative size


class Prior(NamedTuple):
    """An additional ``(k,)`` ridge, which pulls each output towards ``(k,)`` weights whose value is about ``level``."""

    ridge: Tensor
    weights: Tensor
    level: float


def ridge_diagonal(ridge: float | None, scales: FeatureScales) -> Tensor:
    """The ``(k,)`` terms to add to a diagonal: ``ridge``, or by default small ones relative to each feature's size."""
    if ridge:
        return torch.full_like(scales.mean_squares, ridge)
    diagonal = _RANK_RIDGE * scales.mean_squares + (_TAIL_RIDGE * scales.floors() if ridge is None else 0)
    return diagonal.masked_fill(diagonal < 1e-300, 1)


def refined(inverse: Operator, matrix: Tensor, vectors: Tensor, ridge: float | None, anchor: Tensor) -> Tensor:
    """Solve ``matrix @ x = vectors`` with ``inverse``, which includes the ridge.

    A ridge that the user gave pulls towards zero. The default one pulls towards ``anchor``, and iterative refinement
    removes its bias in every direction that the matrix determines.
    """
    if ridge:
        return inverse(vectors)
    solution = anchor
    for _ in range(1 + _REFINEMENTS):
        solution = solution + inverse(vectors - matrix @ solution)
    return solution


def solve_moments(moments: Moments, ridge: float | None, prior: Prior | None = None) -> Tensor:
    """The ``(k, outputs)`` weights that solve (A + ridge·I)·w = b."""
    matrix, vector, outputs = moments.matrix, moments.vector, len(moments.targets)
    if prior:
        matrix.diagonal().add_(prior.ridge.repeat(outputs))
        vector += (prior.ridge * prior.weights).repeat(outputs)
    anchor = moments.anchor().repeat(outputs)
    if ridge is None and (pull := gap_ridge(moments.scales)) is not None:
        matrix.diagonal().add_(pull.flatten())
        vector += pull.flatten() * anchor
    inverse = ridge_inverse(matrix, ridge_diagonal(ridge, moments.scales).repeat(outputs))
    return refined(inverse, matrix, vector[:, None], ridge, anchor[:, None]).view(outputs, -1).T
