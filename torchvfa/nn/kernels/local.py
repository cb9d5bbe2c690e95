"""A Gaussian kernel whose widths vary over the state space."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, check_finite
from torchvfa.nn.kernels.base import Kernel
from torchvfa.nn.rbf import RBF


class LocalGaussianKernel(Kernel):
    """Gibbs's kernel: the product over state variables of √(2ww′/(w² + w′²))·exp(−(x − y)²/(w² + w′²)).

    The width w(x) takes the given values at the centres, and is interpolated by inverse distance between them.
    Unlike a plain Gaussian with a width for each centre, this is positive semi-definite, so every method can use it.

    Args:
        centers: ``(k, d)``.
        widths: ``(k,)`` or ``(k, d)``.
    """

    centers: Tensor
    widths: Tensor

    def __init__(self, centers: Any, widths: Any) -> None:
        super().__init__()
        units = RBF(as_matrix("centers", centers, dtype=torch.float64), widths)
        self.register_buffer("centers", units.centers.detach())
        self.register_buffer("widths", check_finite("widths", units.widths.detach()))

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        left, right = self.widths_at(x), self.widths_at(y)
        overlap, exponent = x.new_ones(len(x), len(y)), x.new_zeros(len(x), len(y))
        for i in range(x.shape[1]):
            spread = left[:, i, None] ** 2 + right[:, i] ** 2
            overlap = overlap * (2 * left[:, i, None] * right[:, i] / spread)
            exponent = exponent - (x[:, i, None] - y[:, i]) ** 2 / spread
        return overlap.sqrt() * exponent.clamp_min(-250).exp()

    def diagonal(self, x: Tensor) -> Tensor:
        return x.new_ones(len(x))

    def widths_at(self, x: Tensor) -> Tensor:
        if x.shape[1] != self.centers.shape[1]:
            raise ValueError(f"x must have {self.centers.shape[1]} coordinates, like centers, got {x.shape[1]}.")
        logs = self.widths.to(x).log()
        unit = logs.mean(0).exp()
        distance = torch.cdist(x / unit, self.centers.to(x) / unit, compute_mode="donot_use_mm_for_euclid_dist")
        return ((-(x.shape[1] + 2) * distance.clamp_min(1e-30).log()).softmax(1) @ logs).exp()
