"""Features of states that are numbered from 0."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix
from torchvfa.nn.bases.base import Basis, check_size, counts_per_coordinate, is_list


class OneHot(Basis):
    """One indicator for each state. Each state variable is rounded to the nearest of 0, …, size − 1.

    Args:
        size: The number of states, or for several state variables the number of values that each takes.
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        sizes: Any = size if is_list(size) else [size]
        sizes = counts_per_coordinate("size", sizes, len(sizes))
        super().__init__(len(sizes), check_size("The one-hot basis", math.prod(sizes), "Use TileCoding, which hashes."))
        self.size = sizes

    def _features(self, state: Tensor) -> Tensor:
        return state.new_zeros(state.shape[0], self.out_features).scatter(1, _number(state, self.size)[:, None], 1)


class Lookup(Basis):
    """Features from a table with a row for each state. The state is rounded to the nearest row number.

    Args:
        table: ``(states, k)``.
    """

    table: Tensor

    def __init__(self, table: Any) -> None:
        table = as_matrix("table", table, dtype=torch.float64)
        super().__init__(1, table.shape[1])
        self.register_buffer("table", table.detach().to_dense().clone())

    def _features(self, state: Tensor) -> Tensor:
        return self.table[_number(state, [len(self.table)])].to(state.dtype)


def _number(state: Tensor, sizes: list[int]) -> Tensor:
    number = torch.zeros_like(state[:, 0], dtype=torch.int64)
    for coordinate, size in zip(state.unbind(1), sizes, strict=True):
        number = number * size + coordinate.round().clamp(0, size - 1).long()
    return number
