"""Kernels that depend only on the distance between points, measured in widths."""

import math
from typing import Any

import torch
from torch import Tensor

from torchvfa.data.warp import Warp
from torchvfa.inputs import as_tensor, check_entries
from torchvfa.nn.gaussians import Gaussians, Periods
from torchvfa.nn.kernels.base import Kernel
from torchvfa.nn.rbf import check_periods


class StationaryKernel(Kernel, abstract=True):
    """A function of ‖(x − y)/width‖ that is 1 at zero.

    Args:
        width: A float, or ``(d,)``. An infinite width ignores its state variable. With None, a method tunes the width
            on its own copy of the kernel.

    Attributes:
        warp: A transform that is applied to the points first. It is the identity, unless tuning finds a better one.
    """

    widths: Tensor  # empty while the width is None

    def __init__(self, width: Any = None) -> None:
        super().__init__()
        self.register_fitted("widths")
        self.width = width
        self.warp = Warp()

    @property
    def width(self) -> float | Tensor | None:
        """The width as it was given, or as it was tuned."""
        if not self.widths.numel():
            return None
        return self.widths if self.widths.ndim else float(self.widths)

    @width.setter
    def width(self, width: Any) -> None:
        widths = as_tensor("width", [] if width is None else width, dtype=torch.float64).detach()
        if widths.ndim > 1 or (width is not None and not widths.numel()):
            raise ValueError(f"width must be None, a float or have shape (d,), got {tuple(widths.shape)}.")
        check_entries("width", widths, widths > 0, "positive numbers")
        self.widths = widths.to(self.widths.device, copy=True)

    def diagonal(self, x: Tensor) -> Tensor:
        return x.new_ones(len(x))

    def widths_at(self, x: Tensor) -> Tensor:
        return self.warp.unwarp_units(self.warp(x), self._widths_for(x).expand_as(x))[1]

    def extra_repr(self) -> str:
        return f"width={self.widths.tolist() or None}"

    def _widths_for(self, x: Tensor) -> Tensor:
        if not self.widths.numel():
            raise ValueError("width is None. Give one, or fit a method and call its fitted_kernel.")
        if self.widths.numel() not in (1, x.shape[1]):
            raise ValueError(f"width must have {x.shape[1]} entries, one per state variable, got {len(self.widths)}.")
        return self.widths.to(x)


class GaussianKernel(StationaryKernel):
    """exp(−½‖(x − y)/width‖²).

    Args:
        width: As for `StationaryKernel`.
        periods: Each state variable's period, or None where it has none.
    """

    def __init__(self, width: Any = None, *, periods: Periods = None) -> None:
        super().__init__(width)
        self.periods = check_periods(periods)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return Gaussians(self.warp(y), 1 / self._widths_for(x), check_periods(self.periods, x.shape[1]))(self.warp(x))

    def expected(self, mean: Tensor, variance: Tensor, y: Tensor) -> Tensor:
        """E[k(x, y)], ``(n, m)``, for Gaussian x with ``(n, d)`` means and independent coordinates."""
        if any(self.periods or ()):
            raise ValueError(
                "The expected kernel has no closed form with periods. Use the angle's sin and cos instead."
            )
        if self.warp.bends:
            raise ValueError("The expected kernel has no closed form under a warp. Use GaussianKernel(kernel.width).")
        precision = self._widths_for(mean) ** -2
        stretch = 1 + variance * precision
        return Gaussians(mean, (precision / stretch).sqrt())(y).mT * stretch.prod(1, keepdim=True).rsqrt()


class MaternKernel(StationaryKernel):
    """The Matérn kernel, which suits values that are rougher than a Gaussian kernel assumes.

    Args:
        width: As for `StationaryKernel`.
        nu: The smoothness ν: 0.5, 1.5 or 2.5.
    """

    def __init__(self, width: Any = None, *, nu: float = 2.5) -> None:
        super().__init__(width)
        if nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, got {nu!r}.")
        self.nu = float(nu)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = self.warp(x), self.warp(y)
        origin, scale = y.mean(0).detach(), math.sqrt(2 * self.nu) / self._widths_for(x)
        # A matrix product gives about 1e-8 for a distance of zero. Only ν = 0.5 has a slope there, and so notices.
        mode = "donot_use_mm_for_euclid_dist" if self.nu == 0.5 else "use_mm_for_euclid_dist"
        distance = torch.cdist((x - origin) * scale, (y - origin) * scale, compute_mode=mode).clamp_max(250)
        decay = (distance * -math.log2(math.e)).exp2_()
        if self.nu == 0.5:
            return decay
        return torch.addcmul(distance + 1, distance, distance, value=(self.nu == 2.5) / 3) * decay
