"""Interpolation on a regular grid."""

import math
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_indices, as_tensor, as_vector, check_entries, check_memory
from torchvfa.nn.interpolators.base import Interpolator, Stencil


class Multilinear(Interpolator):
    """Weights on the 2ᵈ corners of a state's grid cell, linear in each state variable. States are clipped to the grid.

    Args:
        low, high: ``(d,)``, the grid's corners.
        resolution: The number of points along each axis, at least two: one number, or ``(d,)``.
    """

    def __init__(self, low: Any, high: Any, resolution: Any) -> None:
        super().__init__()
        lower = as_vector("low", torch.atleast_1d(as_tensor("low", low)), dtype=torch.float64)
        upper = as_vector("high", torch.atleast_1d(as_tensor("high", high)), length=len(lower), dtype=torch.float64)
        check_entries("high", upper, upper > lower, "numbers above low")
        counts = as_tensor("resolution", resolution)
        counts = as_indices("resolution", counts if counts.ndim else counts.expand(len(lower)), length=len(lower))
        check_entries("resolution", counts, counts >= 2, "whole numbers from 2")
        self.low, self.high, self.resolution = lower.tolist(), upper.tolist(), counts.tolist()
        size = math.prod(self.resolution)
        check_memory(f"A grid of {size:,} points", 4 * size * len(lower), "Lower the resolution, or use Shepard.")
        axes = zip(self.low, self.high, self.resolution, strict=True)
        grid = torch.cartesian_prod(*(torch.linspace(*axis, dtype=torch.float64) for axis in axes))
        self.basis = grid.view(size, -1)

    def stencil(self, state: Tensor) -> Stencil:
        index, weights = torch.zeros_like(state[:, :1], dtype=torch.int64), torch.ones_like(state[:, :1])
        for column, low, high, count in zip(state.split(1, 1), self.low, self.high, self.resolution, strict=True):
            position = ((column - low) / (high - low)).clamp(0, 1) * (count - 1)
            cell = position.long().clamp_max(count - 2)
            share, index = position - cell, index * count + cell
            index, weights = torch.cat([index, index + 1], 1), torch.cat([weights * (1 - share), weights * share], 1)
        return Stencil(index, weights)
