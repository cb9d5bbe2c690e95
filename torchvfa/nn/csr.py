"""Sparse matrices in the form whose products are fastest."""

import warnings

import torch
from torch import Tensor


def compressed(matrix: Tensor) -> Tensor:
    """A dense or sparse matrix in CSR form, with the 32-bit indices that each product would otherwise convert to."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls CSR a beta
        rows = matrix.to_sparse_csr()
        return torch.sparse_csr_tensor(rows.crow_indices().int(), rows.col_indices().int(), rows.values(), rows.shape)
