"""A tall sparse feature matrix, and the three products that CBEBF needs of it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchvfa.inputs import check_memory
from torchvfa.nn.csr import compressed
from torchvfa.nn.projection import Sketch

CHUNK_ROWS = 2048  # so that a chunk's dense projection stays in the cache


class SparseRows:
    """Φ, ``(n, D·outputs)``, in chunks of rows. Feature j of a row with action a is column j·outputs + a.

    Args:
        features: From states to their checked features, sparse or dense.
        state: ``(n, d)``.
        action, outputs: ``(n,)`` indices, and their number. Without them there is one output.
    """

    def __init__(
        self, features: Callable[[Tensor], Tensor], state: Tensor, action: Tensor | None = None, outputs: int = 1
    ) -> None:
        self._chunks: list[Tensor] = []
        for start in range(0, len(state), CHUNK_ROWS):
            matrix = features(state[start : start + CHUNK_ROWS]).to_sparse_coo().coalesce()
            if not start:
                entries = 5 * len(matrix.values()) * len(state) // len(matrix) + 8 * matrix.shape[1] * outputs
                check_memory(
                    "Holding the sparse features", entries, "Use fewer transitions or features.", device=state.device
                )
            if action is not None and outputs > 1:
                row, column = matrix.indices()
                places = torch.stack([row, column * outputs + action[start + row]])
                shape = len(matrix), matrix.shape[1] * outputs
                matrix = torch.sparse_coo_tensor(places, matrix.values(), shape, check_invariants=False)
            self._chunks.append(compressed(matrix))
        self._rows: list[Tensor] = []

    def times(self, weights: Tensor) -> Tensor:
        """Φ·weights."""
        return torch.cat([chunk @ weights for chunk in self._chunks])

    def transposed_times(self, values: Tensor, *, squared: bool = False) -> Tensor:
        """Φᵀ·values for ``(n,)`` values, or the same with each entry of Φ squared."""
        total = values.new_zeros(self._chunks[0].shape[1])
        for (chunk, rows), part in zip(self._with_rows(), values.split(CHUNK_ROWS), strict=True):
            entries = chunk.values().square() if squared else chunk.values()
            total.index_add_(0, chunk.col_indices(), part.index_select(0, rows).mul_(entries))
        return total

    def projected(self, sketch: Sketch, direction: Tensor) -> Iterator[Tensor]:
        """Φ·[P, direction], a dense chunk at a time."""
        for chunk, rows in self._with_rows():
            sketched = sketch.project(rows, chunk.col_indices(), chunk.values(), len(chunk))
            yield torch.cat([sketched, (chunk @ direction)[:, None]], 1)

    def _with_rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each chunk with the row of each of its entries."""
        self._rows = self._rows or [torch.repeat_interleave(chunk.crow_indices().diff()) for chunk in self._chunks]
        return zip(self._chunks, self._rows, strict=True)
