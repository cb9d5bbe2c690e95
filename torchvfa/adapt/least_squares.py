"""Least squares on units that may overlap almost completely."""

from collections.abc import Callable

import torch
from torch import Tensor


def with_jitter(gram: Tensor) -> Tensor:
    """``gram`` with just enough ridge to be factorised, and to keep weights within what float32 can add up."""
    return gram + torch.diag(1e-6 * gram.diagonal().mean().expand(len(gram)) + 1e-100)


def least_squares(features: Tensor) -> Callable[[Tensor], Tensor]:
    """The map from ``(n, m)`` targets to the ``(k, m)`` weights with which ``(n, k)`` features come closest to them."""
    factor = torch.linalg.cholesky(with_jitter(features.mT @ features))
    return lambda targets: torch.cholesky_solve(features.mT @ targets, factor)
