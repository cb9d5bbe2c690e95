"""One interface for dense and sparse feature matrices, with the few operations that a `System` needs."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, as_tensor
from torchvfa.linalg import CACHED_ENTRIES, LARGE, thin_product


class Features:
    """A dense ``(n, k)`` matrix Φ. It holds the caller's tensor, not a copy.

    Attributes:
        rows: Φᵀ, a feature in each row.
        entries: How many numbers a pass over Φ reads.
        requires_grad: Whether Φ needs a gradient. Only `tracked` records one.
    """

    def __init__(self, matrix: Tensor) -> None:
        self._given, self.requires_grad, matrix = matrix, matrix.requires_grad, matrix.detach()
        self._matrix, self.rows, self.entries = matrix, matrix.T, matrix.numel()
        self.n, self.k = matrix.shape
        self._multiplier, self._zero = self.rows, matrix.new_zeros(self.k)
        self._by_rows = self.entries >= LARGE and matrix.is_cpu and matrix.stride(1) == 1  # large and row-major

    def take(self, index: Tensor) -> Tensor:
        """``(m, n)``: the features at ``index``, sparse if Φ is."""
        if self._by_rows:
            return self._matrix.gather(1, index.expand(self.n, -1)).T
        return self.rows.index_select(0, index)

    def tracked(self, index: Tensor) -> Tensor:
        """``(n, m)``: the features at ``index``, dense and with their gradient."""
        return self._given.index_select(1, index)

    def one(self, feature: int) -> Tensor:
        """``(n,)``: one feature, dense."""
        return self.rows[feature]

    def combine(self, weights: Tensor) -> Tensor:
        """``(n,)``: Φ times ``(k,)`` weights."""
        return torch.mv(self._matrix, weights)

    def correlate(self, signals: Tensor) -> Tensor:
        """``(m, k)``: the mean products of dense ``(m, n)`` signals with every feature."""
        return thin_product(signals / self.n, self._matrix)

    def mean_products(self, signal: Tensor) -> Tensor:
        """``(k,)``: `correlate` for one ``(n,)`` signal, in a single operation if Φ is small or sparse."""
        if self.entries >= LARGE and not self.rows.is_sparse:
            return self.correlate(signal[None])[0]
        return torch.addmv(self._zero, self._multiplier, signal, beta=0, alpha=1 / self.n)

    def squares(self) -> Tensor:
        """``(k,)``: each feature's sum of squares."""
        if self.entries <= CACHED_ENTRIES:
            return (self._matrix * self._matrix).sum(0)
        if self.rows.is_contiguous() or not self.rows.is_cpu:
            return torch.linalg.vector_norm(self.rows, dim=1).square_()
        # On a CPU, a norm across rows is four times slower than this.
        *chunks, last = self._matrix.split(math.ceil(CACHED_ENTRIES / self.k))
        total = last.new_zeros((chunks or [last])[0].shape)
        for chunk in chunks:
            total.addcmul_(chunk, chunk)
        return total.sum(0).add_((last * last).sum(0))


class SparseFeatures(Features):
    """A sparse ``(n, k)`` matrix Φ, in two layouts: one selects features quickly, the other multiplies quickly."""

    def __init__(self, matrix: Tensor) -> None:
        self._given, self.requires_grad, self._matrix = matrix, matrix.requires_grad, matrix.detach().to_sparse_coo()
        self.rows = self._matrix.t().coalesce()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls this layout a beta
            self._multiplier = self.rows.to_sparse_csr()
        self.n, self.k = matrix.shape
        self._zero = self.rows.values().new_zeros(self.k)
        self.entries = 8 * len(self.rows.values()) + self.n + self.k  # a sparse entry costs about eight dense ones

    def take(self, index: Tensor) -> Tensor:
        return select_sparse(self.rows, 0, index)

    def tracked(self, index: Tensor) -> Tensor:
        if not self.requires_grad:
            return self.take(index).to_dense().T
        chooser = self._zero.new_zeros(self.k, len(index)).scatter_(0, index[None], 1)
        return torch.sparse.mm(self._given, chooser)  # index_select has no sparse gradient

    def one(self, feature: int) -> Tensor:
        return self.take(torch.tensor([feature], device=self.rows.device)).to_dense()[0]

    def correlate(self, signals: Tensor) -> Tensor:
        return (self._multiplier @ signals.T.contiguous()).div_(self.n).T

    def squares(self) -> Tensor:
        values = self.rows.values()
        return values.new_zeros(self.k).index_add_(0, self.rows.indices()[0], values.square())


def select_sparse(matrix: Tensor, axis: int, index: Tensor) -> Tensor:
    """``index_select`` of a sparse matrix. torch's own fails in inference mode when it uses several threads."""
    with torch.inference_mode(False):
        selected = matrix.index_select(axis, index)
    return selected.clone()  # in inference mode, only a sparse tensor that was made there can be transposed


def features_of(matrix: Tensor) -> Features:
    """Wrap an ``(n, k)`` tensor of any layout."""
    return Features(matrix) if matrix.layout == torch.strided else SparseFeatures(matrix)


def as_features(name: str, value: Any, like: Features | None = None) -> tuple[Features, Tensor]:
    """Convert and check a matrix, with the shape and device of ``like``. Also returns each feature's RMS."""
    matrix = as_tensor(name, value, dtype=torch.float64, device=like.rows.device if like else None)
    rows, columns = (like.n, like.k) if like else (None, None)
    if matrix.ndim != 2 or 0 in matrix.shape or (like and matrix.shape != (rows, columns)):
        matrix = as_matrix(name, matrix, rows=rows, columns=columns)
    features = features_of(matrix)
    squares = features.squares()
    if not math.isfinite(squares.sum()):  # so that one pass both measures and checks the features
        as_matrix(name, matrix)
        raise ValueError(f"{name} holds numbers too large to square in float64. Rescale it.")
    return features, squares.div_(features.n).sqrt_()


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """The dense matrix of inner products between the rows of two matrices, either of which may be sparse."""
    if not (left.is_sparse or right.is_sparse):
        return left @ right.T
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # as above
        return (left @ right.t()).to_dense()
