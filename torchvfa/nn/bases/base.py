"""The base class of the fixed bases, and the two simplest of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchvfa.inputs import as_states, check_count
from torchvfa.serialization import Serializable

MAX_FEATURES = 1_000_000


class Basis(Serializable, nn.Module, abstract=True):
    """A fixed feature map, from ``(..., in_features)`` states to ``(..., out_features)`` features.

    Float32 states give float32 features, and all other types give float64. A subclass implements `_features`.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features = check_count("in_features", in_features)
        self.out_features = check_count("out_features", out_features)

    def forward(self, state: Any) -> Tensor:
        state = as_states("state", state, self.in_features)
        features = self._features(state.reshape(-1, self.in_features))
        if state.ndim == 2:
            return features
        shape = (*state.shape[:-1], self.out_features)
        if not features.is_sparse:
            return features.reshape(shape)
        row, column = features.indices()
        axes = [row // math.prod(shape[axis + 1 : -1]) % size for axis, size in enumerate(shape[:-1])]
        return coalesced(torch.stack([*axes, column]), features.values(), shape)

    def _features(self, state: Tensor) -> Tensor:
        """The ``(n, k)`` features of checked ``(n, d)`` states, dense or coalesced COO."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class Constant(Basis):
    """One feature that is always 1.

    Args:
        in_features: The number of state variables.
    """

    def __init__(self, in_features: int) -> None:
        super().__init__(in_features, 1)

    def _features(self, state: Tensor) -> Tensor:
        return state.new_ones(state.shape[0], 1)


class RawState(Basis):
    """The state variables themselves, as features.

    Args:
        in_features: The number of state variables.
    """

    def __init__(self, in_features: int) -> None:
        super().__init__(in_features, in_features)

    def _features(self, state: Tensor) -> Tensor:
        return state.clone()  # callers may work in place on features


def coalesced(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A sparse tensor from indices that are already sorted and distinct."""
    return torch.sparse_coo_tensor(indices, values, tuple(shape), is_coalesced=True, check_invariants=False)


def counts_per_coordinate(name: str, counts: Any, size: int, minimum: int = 1) -> list[int]:
    """Convert one count for all state variables, or one for each, to a list of ``size`` ints."""
    counts = list(counts) if is_list(counts) else [counts] * size
    if len(counts) != size:
        raise ValueError(f"{name} must be a whole number, or {size} of them, one per variable, got {len(counts)}.")
    return [check_count(name, count, minimum) for count in counts]


def is_list(value: Any) -> bool:
    """Whether ``value`` is a sequence or an array with at least one axis."""
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def check_size(what: str, size: int, remedy: str) -> int:
    """Refuse a basis with more than `MAX_FEATURES` features, before it is built."""
    if size > MAX_FEATURES:
        count = f"{size:,}" if size < 10**15 else f"about 1e{math.log10(size):.0f}"
        raise ValueError(f"{what} would have {count} features, and the limit is {MAX_FEATURES:,}. {remedy}")
    return size
