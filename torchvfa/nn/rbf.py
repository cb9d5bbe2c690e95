"""Layers of Gaussian radial basis functions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchvfa.inputs import as_indices, as_matrix, as_tensor, check_count, check_entries, check_number
from torchvfa.nn.gaussians import Gaussians, Periods, activate, is_batched, is_tiny, tiny_activations, true_indices
from torchvfa.serialization import Serializable


class RBF(Serializable, nn.Module):
    """``(..., d) -> (..., k)``: exp(−½‖(x − c)/width‖²), differentiable in inputs, centres and widths.

    Args:
        centers: ``(k, d)``. Floating-point tensors and arrays set the layer's dtype.
        widths: A float, ``(k,)``, ``(1, d)`` or ``(k, d)``. An infinite width ignores its coordinate.
        periods: Each coordinate's period, or None where it has none.
        normalize: Whether to scale the outputs to sum to one.
    """

    def __init__(self, centers: Any, widths: Any, *, periods: Periods = None, normalize: bool = False) -> None:
        super().__init__()
        typed = str(getattr(centers, "dtype", "")).endswith(("float32", "float64"))
        centers = as_matrix("centers", centers, dtype=None if typed else torch.get_default_dtype())
        self.out_features, self.in_features = centers.shape
        self.periods = check_periods(periods, self.in_features)
        self.normalize = normalize
        self.centers = nn.Parameter(centers.detach().clone())
        # An ignored coordinate has an infinite width. Optimisers and target networks need finite parameters.
        self.inverse_widths = nn.Parameter(_inverse_widths(widths, centers))

    @property
    def widths(self) -> Tensor:
        """``(k, d)``, infinite where a unit ignores a coordinate."""
        return 1 / self.inverse_widths.abs()

    def forward(self, x: Tensor) -> Tensor:
        x = x if isinstance(x, Tensor) else as_tensor("input", x, device=self.centers.device)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"input must have shape (..., {self.in_features}), got {tuple(x.shape)}.")
        if x.ndim != 2:
            return self._batch_outputs(x.reshape(-1, self.in_features)).reshape(*x.shape[:-1], self.out_features)
        return self._batch_outputs(x)

    def gaussians(self, slots: Tensor | slice = slice(None)) -> Gaussians:
        """The units in ``slots`` as they are now, prepared for repeated evaluation."""
        return Gaussians(self.centers[slots], self.inverse_widths[slots], self.periods)

    def _batch_outputs(self, x: Tensor) -> Tensor:
        centers = self.centers
        if is_tiny(x, centers) and not (self.periods or self.normalize):
            return tiny_activations(x, centers, self.inverse_widths, self._buffers.get("active"))
        return self._outputs(x)

    def _outputs(self, x: Tensor) -> Tensor:
        return self._evaluate(self.gaussians(), x)

    def _evaluate(self, units: Gaussians, x: Tensor) -> Tensor:
        return self._activate(units.exponents(x)) if self.normalize else units(x, self.centers.dtype)

    def _activate(self, exponents: Tensor) -> Tensor:
        if not self.normalize:
            return activate(exponents, self.centers.dtype)
        # Measured from the nearest unit, nothing underflows. The padding gives an empty layer a maximum.
        nearest = functional.pad(exponents.detach(), (0, 1), value=-math.inf).amax(1, keepdim=True)
        shares = activate(exponents - nearest, self.centers.dtype)
        return shares * shares.sum(1, keepdim=True).reciprocal()

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class AdaptiveRBF(RBF):
    """``(..., d) -> (..., capacity)``: an RBF layer whose units can be added and removed in place.

    Each of its ``capacity`` outputs is a slot, which holds one unit (a Gaussian) or is free and outputs zero. Its
    tensors never change shape, so optimisers, checkpoints and the next layer stay valid. It starts empty.

    Args:
        in_features: d.
        capacity: The number of slots.
        periods, normalize: As for `RBF`.
    """

    active: Tensor

    def __init__(self, in_features: int, capacity: int, *, periods: Periods = None, normalize: bool = False) -> None:
        shape = check_count("capacity", capacity), check_count("in_features", in_features)
        super().__init__(torch.zeros(shape), math.inf, periods=periods, normalize=normalize)
        self.capacity = self.out_features
        self.register_buffer("active", torch.zeros(capacity, dtype=torch.bool))

    @property
    def n_active(self) -> int:
        """The number of slots that hold a unit."""
        return int(self.active.sum())

    @property
    def slots(self) -> Tensor:
        """The indices of the slots that hold a unit, in order."""
        return self.active.nonzero()[:, 0]

    @torch.no_grad()
    def grow(self, centers: Any, widths: Any) -> Tensor:
        """Put new units in the first free slots, and return those slots. If they do not all fit, nothing changes."""
        centers = as_tensor("centers", centers, dtype=self.centers.dtype, device=self.centers.device)
        if centers.shape == (0, self.in_features):
            return self.slots[:0]
        centers = centers[None] if centers.shape == (self.in_features,) else centers
        centers = as_matrix("centers", centers, columns=self.in_features)
        inverse_widths = _inverse_widths(widths, centers)
        slots = (~self.active).nonzero()[: len(centers), 0]
        if len(slots) < len(centers):
            raise ValueError(
                f"centers has {len(centers)} units, but only {len(slots)} slots of the capacity of {self.capacity} "
                "are free. Prune some units first, or raise the capacity."
            )
        self.centers[slots], self.inverse_widths[slots], self.active[slots] = centers, inverse_widths, True
        return slots

    @torch.no_grad()
    def prune(self, slots: Any) -> None:
        """Free the given slots: indices, or a boolean mask over all slots. The other units keep theirs."""
        chosen = torch.atleast_1d(as_tensor("slots", slots, device=self.active.device))
        if slots.dtype == torch.bool if isinstance(slots, Tensor) else np.asarray(slots).dtype == bool:
            if chosen.shape != self.active.shape:
                raise ValueError(f"slots, as a mask, must have shape ({self.capacity},), got {tuple(chosen.shape)}.")
            chosen = chosen.nonzero()
        chosen = as_indices("slots", chosen, below=self.capacity)
        check_entries("slots", chosen, self.active[chosen], "the indices of active slots")
        self.centers[chosen], self.inverse_widths[chosen], self.active[chosen] = 0, 0, False

    def _outputs(self, x: Tensor) -> Tensor:
        slots = true_indices(self.active)
        if torch.compiler.is_compiling() or len(slots) < self.capacity:
            units = self._evaluate(self.gaussians(slots), x)
            return units.new_zeros(x.shape[0], self.capacity).index_copy(1, slots, units)
        if is_batched(self.active):
            return self._activate(self.gaussians().exponents(x).masked_fill(~self.active, -1e300)) * self.active
        return super()._outputs(x)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, capacity={self.capacity}, n_active={self.n_active}"


def check_periods(periods: Periods, size: int | None = None) -> list[float | None] | None:
    """Return ``periods`` as a list of positive floats and Nones, which has ``size`` entries if that is given."""
    if periods is None:
        return None
    if size not in (None, len(periods)):
        raise ValueError(f"periods must have {size} entries, one for each coordinate, got {len(periods)}.")
    return [None if period is None else check_number("periods", period, 0, strict=True) for period in periods]


def _inverse_widths(widths: Any, centers: Tensor) -> Tensor:
    widths = as_tensor("widths", widths, dtype=torch.float64, device=centers.device).detach()
    k, d = centers.shape
    if widths.shape not in ((), (k,), (k, 1), (1, d), (k, d)):
        raise ValueError(
            f"widths must be a float or have shape ({k},), (1, {d}) or ({k}, {d}), got {tuple(widths.shape)}."
        )
    inverse = (1 / widths).to(centers.dtype)
    check_entries("widths", widths, (widths > 0) & inverse.isfinite(), "positive numbers")
    return (inverse[:, None] if inverse.ndim == 1 else inverse).expand(k, d).contiguous()
