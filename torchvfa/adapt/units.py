"""The centres and widths of a set of Gaussian units, as plain tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.nn.gaussians import Gaussians

_CHUNK_ROWS = 512  # their float64 exponents stay in the cache
NEGLIGIBLE = 2.0**-40  # activations are floored here, so that float32 products of them are never subnormal


class Units(NamedTuple):
    """``(k, d)`` centres and inverse widths."""

    centers: Tensor
    inverse_widths: Tensor

    def select(self, index: Tensor) -> "Units":
        """The units at ``index``."""
        return Units(self.centers[index], self.inverse_widths[index])

    def join(self, other: "Units") -> "Units":
        """These units, followed by the others."""
        return Units(torch.cat([self.centers, other.centers]), torch.cat([self.inverse_widths, other.inverse_widths]))

    def features(self, points: Tensor) -> Tensor:
        """The ``(n, k)`` activations, in float32."""
        gaussians, phi = Gaussians(*self), points.new_empty(len(points), len(self.centers), dtype=torch.float32)
        for chunk, out in zip(points.split(_CHUNK_ROWS), phi.split(_CHUNK_ROWS), strict=True):
            torch.clamp_min(gaussians(chunk, torch.float32), NEGLIGIBLE, out=out)
        return phi
