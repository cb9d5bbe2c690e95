"""Keeping action values within what the data allow."""

import torch
from torch import Tensor


def clip_in_order(q: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Bring ``(n, n_actions)`` values within bounds, and leave the order of the actions as it is."""
    best = q.amax(1, keepdim=True)
    return torch.maximum(best.clamp(low, high) + (q - best), low + 1e-6 * (q - best))
