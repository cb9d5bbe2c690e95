"""The base class of interpolators, which give convex weights over basis points."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchvfa.inputs import as_states
from torchvfa.serialization import FittedModule, Serializable


class Stencil(NamedTuple):
    """For each of ``n`` states, the few basis points that it depends on and their weights, both ``(n, size)``."""

    index: Tensor  # type: ignore[assignment]
    weights: Tensor

    def read(self, values: Tensor) -> Tensor:
        """The ``(n, outputs)`` weighted sums of ``(k, outputs)`` values held at the basis points."""
        return (values[self.index] * self.weights[..., None]).sum(1)

    def read_fast(self, values: Tensor) -> Tensor:
        """`read` for inner loops that are neither differentiated nor exported. It is three to five times as fast."""
        return embedding_bag(self.index, values, per_sample_weights=self.weights, mode="sum")

    def split(self, size: int) -> list["Stencil"]:
        """The same states, ``size`` at a time."""
        return [Stencil(*part) for part in zip(self.index.split(size), self.weights.split(size), strict=True)]

    def matrix(self, columns: int, rows: Tensor | None = None) -> Tensor:
        """The weights as a sparse ``(n, columns)`` matrix, or summed into the given ``(n,)`` ``rows``."""
        rows = torch.arange(len(self.weights), device=self.weights.device) if rows is None else rows
        state, place = self.weights.nonzero().T
        entries, shape = torch.stack([rows[state], self.index[state, place]]), (int(rows.max()) + 1, columns)
        return torch.sparse_coo_tensor(entries, self.weights[state, place], shape, check_invariants=False)


class Interpolator(Serializable, FittedModule, abstract=True):
    """``(..., d) -> (..., k)``: non-negative weights that sum to one, and at a basis point select that point.

    A function interpolated with them takes the given value at each point, and never leaves the range of those values.

    Attributes:
        basis: The ``(k, d)`` basis points.
    """

    basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_fitted("basis")

    def stencil(self, state: Tensor) -> Stencil:
        """The weights at ``(n, d)`` float64 states, without the zeros."""
        raise NotImplementedError

    def grow(self, state: Tensor, count: int, generator: torch.Generator) -> Stencil | None:
        """Append up to ``count`` of these states to the basis, unless it is fixed.

        Returns the new points' weights over the earlier points, or None if either set is empty.
        """
        return None

    def reset(self) -> None:
        """Forget the points that `grow` added."""

    def forward(self, state: Any) -> Tensor:
        if not len(self.basis):
            raise RuntimeError(f"This {type(self).__name__} has no basis points yet. Pass points= to use it alone.")
        states = as_states("state", state, self.basis.shape[1], dtype=torch.float64)
        index, weights = self.stencil(states.reshape(-1, states.shape[-1]))
        dense = weights.new_zeros(index.shape[0], len(self.basis)).scatter_add(1, index, weights)
        return dense.view(*states.shape[:-1], len(self.basis))
