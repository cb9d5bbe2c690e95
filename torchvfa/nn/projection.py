"""Random projections of sparse features."""

from typing import Any

import torch
from torch import Tensor, nn

from torchvfa.inputs import as_tensor, check_callable, check_count
from torchvfa.nn.features import Features, evaluate_features
from torchvfa.serialization import Serializable


class Sketch:
    """A random ``(columns, size)`` matrix P with one entry of ±1 in each row (a count sketch).

    It preserves inner products in expectation, as a Gaussian projection does. But it is stored as one integer per row,
    and projecting costs one addition per non-zero input, whatever ``size`` is.
    """

    def __init__(self, columns: int, size: int, seed: int, device: torch.device) -> None:
        generator, dtype = torch.Generator().manual_seed(seed), torch.uint8 if size <= 128 else torch.int32
        self.size = size
        # Buckets from `size` on stand for an entry of −1.
        self._buckets = torch.randint(2 * size, (columns,), generator=generator, dtype=dtype, device="cpu").to(device)

    def project(self, rows: Tensor, columns: Tensor, values: Tensor, n: int) -> Tensor:
        """The dense X·P, for the sparse X that has ``n`` rows and these entries."""
        sums = values.new_zeros(n, 2, self.size)
        places = torch.add(self._buckets.index_select(0, columns), rows, alpha=2 * self.size)
        sums.view(-1).index_add_(0, places, values)
        return sums[:, 0] - sums[:, 1]

    def lift(self, weights: Tensor) -> Tensor:
        """P·weights."""
        return torch.cat([weights, -weights]).index_select(0, self._buckets.int())


class RandomProjection(Serializable, nn.Module):
    """``(n, d) -> (n, size)``: sparse features times one fixed `Sketch`. `CBEBF` is compared with `LSTD` on it.

    Args:
        features: A module or function from ``(n, d)`` states to a sparse ``(n, D)`` matrix.
        size: The number of outputs.
        seed: Fixes the projection.
    """

    def __init__(self, features: Features, size: int, *, seed: int = 0) -> None:
        super().__init__()
        self.features = check_callable("features", features)
        self.out_features = self.size = check_count("size", size)
        self.seed = check_count("seed", seed, 0)
        self._sketches: dict[tuple[int, torch.device], Sketch] = {}

    def forward(self, state: Any) -> Tensor:
        matrix = evaluate_features(self.features, as_tensor("state", state)).to_sparse_coo().coalesce()
        key = matrix.shape[1], matrix.device
        if key not in self._sketches:
            self._sketches[key] = Sketch(matrix.shape[1], self.size, self.seed, matrix.device)
        rows, columns = matrix.indices()
        return self._sketches[key].project(rows, columns, matrix.values(), len(matrix))
