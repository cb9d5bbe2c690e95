"""The arithmetic of Gaussian units, which every RBF layer and Gaussian kernel uses."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Periods = Sequence[float | None] | None

_RATE = -0.5 / math.log(2)  # in base 2, because exp2 is about four times as fast as exp on a CPU


class Gaussians:
    """``k`` units exp(−½‖(x − c)·s‖²), prepared so that one matrix product evaluates them all.

    The product expands the square, which cancels badly away from the origin. So it runs in float64, about the
    units' own mean, whatever the dtype of the result.

    Args:
        centers: c, ``(k, d)``.
        inverse_widths: s, which broadcasts to ``(k, d)``. A zero ignores its coordinate.
        periods: Each coordinate's period, or None. A periodic coordinate is wrapped onto a circle of that
            circumference, and distance along it is the chord.
    """

    def __init__(self, centers: Tensor, inverse_widths: Tensor, periods: Periods = None) -> None:
        self._circles = [(i, period) for i, period in enumerate(periods or ()) if period is not None]
        rates = (_RATE * inverse_widths.double().square()).expand_as(centers)
        if self._circles:
            rates = torch.cat([rates, rates[:, [i for i, _ in self._circles]]], 1)
        centers = self._embed(centers)
        self._origin = ((rates * centers).sum(0) / rates.sum(0).clamp_max(-1e-300)).detach()
        centers = centers - self._origin
        slopes = rates * centers
        self._coefficients = torch.cat([rates, -2 * slopes], 1).mT
        self._constants = (slopes * centers).sum(1)

    def __call__(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """The ``(n, k)`` activations at ``(n, d)`` points."""
        # The floor keeps subnormal numbers, which are slow, out of the result and out of float64 products of it.
        exponents = self.exponents(x).to(dtype)
        return exponents.clamp(-400 if dtype == torch.float64 else -120, 0).exp2_()

    def exponents(self, x: Tensor) -> Tensor:
        """The base-2 logarithms of the activations, in float64."""
        x = self._embed(x) - self._origin
        return torch.addmm(self._constants, torch.cat([x * x, x], 1), self._coefficients)

    def _embed(self, x: Tensor) -> Tensor:
        x = x.double()
        if not self._circles:
            return x
        coordinates = list(x.unbind(1))
        for i, period in self._circles:
            radius = period / math.tau
            angle = coordinates[i] / radius
            coordinates[i] = radius * angle.cos()
            coordinates.append(radius * angle.sin())
        return torch.stack(coordinates, 1)
