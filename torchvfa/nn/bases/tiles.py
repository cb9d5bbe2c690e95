"""Tile coding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_states, check_count
from torchvfa.nn.bases.base import MAX_FEATURES, Basis, check_size, coalesced, counts_per_coordinate
from torchvfa.nn.bases.bounds import Bound, Box, OverBox

_CHUNK_ENTRIES = 2**16  # rows × tilings that stay in cache


class TileCoding(OverBox, Basis):
    """Tile coding. The features are a sparse COO tensor, with exactly one active tile per tiling for each state.

    Tilings are shifted by odd multiples of 1/tilings of a tile, which avoids artefacts along the diagonal (Sutton &
    Barto, 2018, section 9.5.4). Each has one more tile per side than ``tiles``, to cover the shift.

    Args:
        low, high: The bounds of each state variable, which may be infinite. States are clipped to them.
        tiles: How many tiles span a side: one number, or one for each state variable.
        tilings: The number of grids. A power of two that is at least 4d covers the space best.
        max_features: If there are more tiles than this, they are hashed into this many features.
        seed: Fixes the hash.
    """

    shifts: Tensor
    multipliers: Tensor

    def __init__(
        self,
        low: Bound,
        high: Bound,
        tiles: int | Sequence[int] = 8,
        tilings: int = 8,
        *,
        max_features: int = MAX_FEATURES,
        seed: int = 0,
    ) -> None:
        box, tilings = Box(low, high), check_count("tilings", tilings)
        tiles = counts_per_coordinate("tiles", tiles, box.size)
        max_features = check_size("The hash", check_count("max_features", max_features, tilings), "Lower max_features.")
        sides = [count + 1 for count in tiles]
        super().__init__(box.size, min(tilings * math.prod(sides), max_features))
        self.box, self.tiles, self.tilings, self.max_features = box, tiles, tilings, max_features
        self.low, self.high = box.declared
        self.seed, self.hashed = check_count("seed", seed, 0), tilings * math.prod(sides) > max_features
        steps = torch.outer(2 * torch.arange(box.size) + 1, torch.arange(tilings)) % tilings
        self.register_buffer("shifts", steps.double() / tilings, persistent=False)
        if self.hashed:
            generator = torch.Generator().manual_seed(self.seed)
            multipliers = torch.randint(-(2**63), 2**63 - 1, steps.shape, generator=generator) | 1
        else:
            multipliers = torch.tensor([[math.prod(sides[i + 1 :])] * tilings for i in range(box.size)])
        self.register_buffer("multipliers", multipliers)

    def indices(self, state: Any) -> Tensor:
        """The ``(..., tilings)`` indices of the active tiles at ``(..., d)`` states, in ascending order."""
        state = as_states("state", state, self.in_features)
        return self._entries(state.reshape(-1, self.in_features))[1].view(*state.shape[:-1], self.tilings)

    def _features(self, state: Tensor) -> Tensor:
        entries = self._entries(state).flatten(1)
        return coalesced(entries, state.new_ones(entries.shape[1]), (len(state), self.out_features))

    def _entries(self, state: Tensor) -> Tensor:
        """The row and the column of each 1, ``(2, n, tilings)``. Each tiling has its own block of columns."""
        n, block, device = len(state), self.out_features // self.tilings, state.device
        entries = torch.zeros(2, n, self.tilings, dtype=torch.int64, device=device)
        entries[0] = torch.arange(n, device=device)[:, None]
        starts = torch.arange(0, block * self.tilings, block, device=device)
        position = self.box.unit(state.detach()) * self.shifts.new_tensor(self.tiles)
        rows = max(_CHUNK_ENTRIES // self.tilings if device.type == "cpu" else n, 1)
        for columns, chunk in zip(entries[1].split(rows), position.split(rows), strict=True):
            for coordinate, shift, multiplier in zip(chunk.T[:, :, None], self.shifts, self.multipliers, strict=True):
                columns.addcmul_((coordinate + shift).long(), multiplier)
            if self.hashed:  # multiply-shift hashing: the top 32 bits of the wrapped sum, scaled to the block
                columns.bitwise_right_shift_(32).add_(2**31).mul_(block).bitwise_right_shift_(32)
            columns += starts
        return entries
