"""Sums of outer products."""

from torch import Tensor

_BLOCK = 96


def add_gram(total: Tensor, features: Tensor) -> Tensor:
    """total += featuresᵀ·features, computing little more than one triangle of it."""
    for start in range(0, len(total), _BLOCK):
        end = start + _BLOCK
        panel = features[:, start:end].mT @ features[:, start:]
        total[start:end, start:] += panel
        total[end:, start:end] += panel[:, _BLOCK:].mT
    return total
