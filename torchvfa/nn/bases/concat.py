"""Several bases as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchvfa.inputs import input_dtype
from torchvfa.nn.bases.base import Basis


class Concat(Basis):
    """The features of several parts, side by side. They are sparse if any part's are.

    Args:
        parts: Modules that have ``in_features`` and ``out_features``.
        split: If true, each part in turn takes the next ``in_features`` state variables. Otherwise each takes them all.
    """

    def __init__(self, parts: Sequence[nn.Module], *, split: bool = False) -> None:
        if not isinstance(parts, Sequence | nn.ModuleList) or not len(parts):
            raise TypeError(f"parts must be a list of one module or more, got {parts!r}.")
        modules: list[Any] = list(parts)
        for part in modules:
            if not all(hasattr(part, name) for name in ("forward", "in_features", "out_features")):
                raise TypeError(f"parts must be modules with in_features and out_features, got {type(part).__name__}.")
        sizes = [part.in_features for part in modules]
        if not split and len(set(sizes)) > 1:
            raise ValueError(f"parts must have the same in_features unless split=True, got {sizes}.")
        super().__init__(sum(sizes) if split else sizes[0], sum(part.out_features for part in modules))
        self.parts, self.split, self._sizes = nn.ModuleList(modules), split, sizes

    def _features(self, state: Tensor) -> Tensor:
        shares = state.split(self._sizes, 1) if self.split else [state] * len(self.parts)
        blocks = [
            part(share if isinstance(part, Basis) else share.to(input_dtype(part, share.dtype))).to(state.dtype)
            for part, share in zip(self.parts, shares, strict=True)
        ]
        if any(block.is_sparse for block in blocks):
            return torch.cat([block.to_sparse_coo() for block in blocks], 1).coalesce()
        return torch.cat(blocks, 1)
