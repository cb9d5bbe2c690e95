"""Shared dense linear algebra: ridge solves, and matrix products that are rearranged to run faster on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

Operator = Callable[[Tensor], Tensor]

LARGE = 2_000_000  # entries of a matrix, from which it pays to rearrange a product with it
_GROUP = 4  # rows that the BLAS kernel multiplies at once
CACHED_ENTRIES = 2**16  # what stays in a core's cache between two operations
_FEW_ROWS = 20  # up to this many rows, a product in cache-sized pieces is faster: 1.7 times for four at 2,000 × 8,000
_GRAM_BLOCK = 96  # columns: narrow enough to skip most of a triangle, and wide enough for a fast product
_JITTER = 1e-6  # times the mean diagonal: keeps the weights small enough to be summed accurately in float32


def thin_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """``(m, n)`` rows times an ``(n, k)`` matrix. For a small m, the transposed product is several times slower.

    On a CPU, three cases of a large matrix get special handling:

    - One row would run on one thread, so the sum is split among the threads.
    - For a few rows, BLAS spends longer repacking a row-major matrix than multiplying, so that is read in pieces.
    - BLAS reads the matrix again for each row left over from its groups of four, so the rows are padded with zeros.
    """
    if matrix.numel() < LARGE or not matrix.is_cpu:
        return rows @ matrix
    (m, n), threads = rows.shape, torch.get_num_threads()
    if m == 1 and 1 < threads <= n:
        end = n - n % threads
        parts = rows[0, :end].unflatten(0, (threads, 1, -1)).bmm(matrix[:end].unflatten(0, (threads, -1)))
        return parts.sum(0).addmm_(rows[:, end:], matrix[end:])
    if 1 < m <= _FEW_ROWS and matrix.stride(1) == 1:
        total, size = rows.new_zeros(m, matrix.shape[1]), max(CACHED_ENTRIES // matrix.shape[1], 8)
        for part, piece in zip(rows.contiguous().split(size, 1), matrix.split(size), strict=True):
            total.addmm_(part, piece)
        return total
    if m > 2 and m % _GROUP:
        return (pad(rows, (0, 0, 0, -m % _GROUP)) @ matrix)[:m]
    return rows @ matrix


def add_gram(total: Tensor, features: Tensor) -> Tensor:
    """total += featuresᵀ·features, computing little more than one triangle of it.

    A sparse GPTD fit with 1,000 centres is 1.2 times as fast as with one full product.
    """
    for start in range(0, len(total), _GRAM_BLOCK):
        end = start + _GRAM_BLOCK
        panel = features[:, start:end].mT @ features[:, start:]
        total[start:end, start:] += panel
        total[end:, start:end] += panel[:, _GRAM_BLOCK:].mT
    return total


def cholesky_solver(factor: Tensor) -> Operator:
    """The function that applies (LLᵀ)⁻¹ to a vector or a matrix.

    ``torch.cholesky_solve`` copies L in each call. Avoiding that makes an exact GPTD fit of 4,000 transitions 1.3 times
    as fast.
    """

    def solve(b: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, (b if b.ndim > 1 else b[:, None]).to(factor), upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True).reshape(b.shape).to(b)

    return solve


def ridge_inverse(matrix: Tensor, ridge: Tensor) -> Operator:
    """Factor matrix + diag(ridge), and return a function that solves it for ``(k, m)`` right-hand sides.

    ``matrix`` is ``(k, k)`` or a batch of those, and need not be symmetric. An unknown whose row and ridge are both
    zero is solved as zero.
    """
    if matrix.ndim == 3:  # one at a time, because torch's batched LU breaks on a CPU after `set_num_threads`
        inverses = [ridge_inverse(part, ridge) for part in matrix]
        return lambda vectors: torch.stack([inverse(part) for inverse, part in zip(inverses, vectors, strict=True)])
    ridge = ridge.masked_fill(matrix.diagonal().abs() + ridge == 0, 1)
    unit = (matrix.diagonal().abs() + ridge).rsqrt()[:, None]  # so that pivoting does not depend on the scales
    scaled = (matrix * unit).mul_(unit.T)
    scaled.diagonal().add_(ridge * unit[:, 0].square())
    factors, pivots, _ = torch.linalg.lu_factor_ex(scaled)
    return lambda vectors: unit * torch.linalg.lu_solve(factors, pivots, unit * vectors)


def jitter(gram: Tensor) -> Tensor:
    """A ``(k,)`` ridge that is just large enough to factor the Gram matrix of nearly identical features."""
    return _JITTER * gram.diagonal().mean().expand(len(gram)) + 1e-100


def least_squares(features: Tensor, targets: Tensor) -> Tensor:
    """The ``(k, m)`` least-squares weights for ``(n, m)`` targets, on ``(n, k)`` features that may be dependent."""
    gram = features.mT @ features
    return ridge_inverse(gram, jitter(gram))(features.mT @ targets)


def root_mean_square(values: Tensor) -> float:
    """√mean(values²)."""
    return float(values.square().mean().sqrt())
