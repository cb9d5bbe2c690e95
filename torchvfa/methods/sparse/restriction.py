"""Evaluating only some of a feature map's outputs."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_tensor, input_dtype
from torchvfa.nn import RBF, Concat, RBFGrid
from torchvfa.nn.features import Features


def selected_features(features: Features, state: Tensor, index: Tensor) -> Tensor:
    """The features at a sorted ``index``. RBF layers, alone or inside a `Concat`, compute only those."""
    if type(features) is RBFGrid and not features.normalize:
        return features.gaussians(index)(features.box(state))
    if type(features) is RBF and not features.normalize:
        return features.gaussians(index)(state.to(input_dtype(features)), input_dtype(features))
    if type(features) is Concat and len(index):
        parts: list[Any] = list(features.parts)
        shares = state.split([part.in_features for part in parts], 1) if features.split else [state] * len(parts)
        blocks, first = [], 0
        for part, share in zip(parts, shares, strict=True):
            own = index[(index >= first) & (index < first + part.out_features)] - first
            blocks += [selected_features(part, share, own).double()] if len(own) else []
            first += part.out_features
        return torch.cat(blocks, 1)
    output = as_tensor("features' output", features(state.to(input_dtype(features))), device=state.device)
    output = output if output.layout == torch.strided else output.to_sparse_coo()
    return (output[:, None] if output.ndim == 1 else output).index_select(1, index).to_dense()
