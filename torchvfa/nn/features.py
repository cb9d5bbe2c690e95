"""Calling a feature map, which may be any module or function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, input_dtype

Features = Callable[[Tensor], Any]


def evaluate_features(features: Features, state: Tensor) -> Tensor:
    """The checked ``(n, k)`` float64 features of ``(n, d)`` states: dense, or sparse if ``features`` returns that."""
    output = features(state.to(input_dtype(features)))
    return as_matrix("features' output", output, rows=len(state), dtype=torch.float64, device=state.device)
