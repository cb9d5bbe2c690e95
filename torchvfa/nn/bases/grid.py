"""Gaussian radial basis functions on regular grids."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_states, check_number
from torchvfa.nn.bases.base import check_size, counts_per_coordinate, is_list
from torchvfa.nn.bases.bounds import Bound, Box, OverBox
from torchvfa.nn.rbf import RBF


class RBFGrid(OverBox, RBF):
    """A fixed `RBF` layer whose centres lie on a regular grid, or on several grids of different scales.

    Args:
        low, high: The bounds of each state variable, which may be infinite. States are clipped to them.
        points: The number of centres along a side, or a list with one entry for each grid, such as ``[2, 4, 8]``.
            An entry may itself hold a number for each state variable: ``[[4, 8]]`` is one grid of 4 × 8.
        overlap: Each unit's width, as a multiple of its grid's spacing.
        normalize: Whether to scale the outputs to sum to one.
    """

    def __init__(
        self,
        low: Bound,
        high: Bound,
        points: int | Sequence[int | Sequence[int]] = 5,
        *,
        overlap: float = 0.75,
        normalize: bool = False,
    ) -> None:
        box = Box(low, high)
        overlap = check_number("overlap", overlap, 0, strict=True)
        entries: Any = points if is_list(points) else [points]
        grids = [counts_per_coordinate("points", entry, box.size) for entry in entries]
        if not grids:
            raise ValueError("points must describe at least one grid, got an empty list.")
        check_size("The grid", sum(map(math.prod, grids)), "Use fewer points, or RandomFourier or TileCoding.")
        centers, spacings = zip(*(_grid(box.corners, counts) for counts in grids), strict=True)
        super().__init__(torch.cat(centers), overlap * torch.cat(spacings), normalize=normalize)
        self.box, self.points, self.overlap = box, grids, overlap
        self.low, self.high = box.declared
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        state = as_states("state", x, self.in_features)
        return super().forward(self.box(state)).to(state.dtype)


def _grid(corners: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """One grid's ``(k, d)`` centres and spacings. A single point sits in the middle of its side."""
    lower, upper = corners
    axes = [
        torch.linspace(0, 1, count, dtype=lower.dtype) if count > 1 else lower.new_tensor([0.5]) for count in counts
    ]
    centers = lower + (upper - lower) * torch.cartesian_prod(*axes).view(-1, len(counts))
    spacing = (upper - lower) / (lower.new_tensor(counts) - 1).clamp_min(1)
    return centers, torch.where(spacing > 0, spacing, math.inf).expand_as(centers)
