"""Sparse matrices in compressed sparse row (CSR) form, in which torch multiplies them fastest."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor


def compressed(matrix: Tensor) -> Tensor:
    """A dense or sparse matrix in CSR form, with the 32-bit indices that each product would otherwise convert to."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls CSR a beta
        rows = matrix.to_sparse_csr()
        return torch.sparse_csr_tensor(rows.crow_indices().int(), rows.col_indices().int(), rows.values(), rows.shape)


def stack_rows(parts: Sequence[Tensor], columns: Sequence[Tensor], width: int) -> Tensor:
    """Stack CSR matrices vertically. Each holds only its own ascending ``columns``, out of ``width`` in total."""
    lengths = torch.cat([part.crow_indices().diff() for part in parts])
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    places = torch.cat([own.int()[part.col_indices()] for part, own in zip(parts, columns, strict=True)])
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.sparse_csr_tensor(
            starts, places, torch.cat([part.values() for part in parts]), (len(lengths), width)
        )
