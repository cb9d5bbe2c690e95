"""Backward elimination: removing the units that the remaining ones can best approximate."""

import math

import torch
from torch import Tensor


def eliminate(
    gram: Tensor, weights: Tensor, *, at_least: int = 0, tolerance: float = 0.0, spared: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Remove units one at a time, cheapest first, and refit the other units' weights by least squares.

    A unit's cost is the squared change in the network's output, measured by ``gram``, that is left after that refit.

    Args:
        gram: The units' inner products, ``(k, k)``, with enough ridge to be positive definite.
        weights: ``(k, m)``, for ``m`` outputs.
        at_least: How many units must be removed.
        tolerance: Further units are removed while they cost less than this.
        spared: A ``(k,)`` mask of units that are never removed, even to reach ``at_least``.

    Returns:
        The ``(k,)`` mask of removed units, and the new weights, which are zero for them.
    """
    inverse, weights = torch.cholesky_inverse(torch.linalg.cholesky(gram)), weights.clone()
    removed = torch.zeros(len(gram), dtype=torch.bool, device=gram.device)
    spared = torch.zeros_like(removed) if spared is None else spared
    for count in range(int((~spared).sum())):
        cost, unit = (weights.square().sum(1) / inverse.diagonal()).masked_fill_(removed | spared, math.inf).min(0)
        if count >= at_least and not cost < tolerance:
            break
        row = inverse[unit].clone()
        share = row / row[unit]
        weights.addr_(share, weights[unit].clone(), alpha=-1)
        inverse.addr_(share, row, alpha=-1)
        removed[unit] = True
    return removed, weights.masked_fill_(removed[:, None], 0)
