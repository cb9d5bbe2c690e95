"""Evaluating only some of a feature map's outputs."""

import torch
from torch import Tensor

from torchvfa.inputs import as_tensor, input_dtype
from torchvfa.nn import RBF
from torchvfa.nn.features import Features


def selected_features(features: Features, state: Tensor, index: Tensor) -> Tensor:
    """The features at a sorted ``index``. Gaussian layers skip their other units."""
    if type(features) is RBF and not features.normalize:
        return features.gaussians(index)(state.to(input_dtype(features)), input_dtype(features))
    output = as_tensor("features' output", features(state.to(input_dtype(features))), device=state.device)
    output = output if output.layout == torch.strided else output.to_sparse_coo()
    return (output[:, None] if output.ndim == 1 else output).index_select(1, index).to_dense()
