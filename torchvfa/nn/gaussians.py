"""The arithmetic of Gaussian units, which every RBF layer and Gaussian kernel uses."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Periods = Sequence[float | None] | None

_RATE = -0.5 / math.log(2)  # in base 2, because exp2 is about four times as fast as exp on a CPU
_REMOTE = 2.0**22  # expanding a square whose terms are this large costs about 1e-9 of an activation
_SMALL = 2**13  # up to this many differences, forming them is quicker than preparing the product


class _Expansion(NamedTuple):
    """The exponents as a quadratic in x − origin, and the units that are too remote for it."""

    origin: Tensor
    coefficients: Tensor  # of the squares, the offsets and 1
    remote: Tensor


class Gaussians:
    """``k`` units exp(−½‖(x − c)·s‖²), prepared so that one matrix product evaluates them all.

    The product expands the square, which cancels badly away from the origin. So it runs in float64, about the
    units' own mean. Units that lie thousands of their widths from that mean are evaluated from differences instead, and
    so are tiny batches.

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
        self._centers, self._rates = self._embed(centers).clone(), rates
        self._expansion: _Expansion | None = None

    def __call__(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """The ``(n, k)`` activations at ``(n, d)`` points."""
        return activate(self.exponents(x), dtype)

    def exponents(self, x: Tensor) -> Tensor:
        """The base-2 logarithms of the activations, in float64."""
        x, compiling = self._embed(x), torch.compiler.is_compiling()
        if not compiling and len(x) * self._centers.numel() <= _SMALL:
            return _from_differences(x, self._centers, self._rates)
        if self._expansion is None:
            self._expansion = _expand(self._centers, self._rates)
        origin, coefficients, remote = self._expansion
        offsets = x - origin
        exponents = torch.cat([offsets * offsets, offsets, x.new_ones(x.shape[0], 1)], 1) @ coefficients
        if compiling or len(remote):
            step = x.shape[1] if compiling else 1  # a coordinate at a time saves memory, as a compiler does by itself
            parts = (tensor.split(step, 1) for tensor in (x, self._centers[remote], self._rates[remote]))
            exact = functools.reduce(torch.add, (_from_differences(*part) for part in zip(*parts, strict=True)))
            exponents = exponents.index_copy(1, remote, exact)
        return exponents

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


def is_tiny(x: Tensor, centers: Tensor) -> bool:
    """Whether these float32 tensors are so small that the overhead of each torch call dominates the time."""
    if torch.compiler.is_compiling() or x.shape[0] * centers.numel() > _SMALL:
        return False
    return x.dtype == centers.dtype == torch.float32


def tiny_activations(x: Tensor, centers: Tensor, inverse_widths: Tensor, active: Tensor | None = None) -> Tensor:
    """The activations in the fewest calls, and zero for units that are not ``active``.

    Differences cancel nothing, so float32 is enough.
    """
    offsets = (x.unsqueeze(1) - centers) * inverse_widths
    exponents = (offsets * offsets).sum(2) * x.new_full((), -0.5)  # a Python number would be converted twice
    unseen = torch.threshold_(exponents.detach(), -55, -math.inf)  # no subnormals; autograd uses the result
    if active is not None:
        unseen.masked_fill_(~active, -math.inf)
    return exponents.exp_()


def _from_differences(x: Tensor, centers: Tensor, rates: Tensor) -> Tensor:
    offsets = x[:, None] - centers
    return (offsets * offsets * rates).sum(2)


def _expand(centers: Tensor, rates: Tensor) -> _Expansion:
    origin = (rates * centers).detach().sum(0) / rates.detach().sum(0).clamp_max(-1e-300)
    offsets = centers - origin
    slopes = rates * offsets
    constants = (slopes * offsets).sum(1)
    coefficients = torch.cat([rates, -2 * slopes, constants[:, None]], 1).mT
    if not torch.compiler.is_compiling():  # which cannot differentiate through a stride that depends on the data
        coefficients = coefficients.contiguous()  # makes the product that gives their gradient three times as fast
    return _Expansion(origin, coefficients, true_indices(constants < -_REMOTE))


def activate(exponents: Tensor, dtype: torch.dtype) -> Tensor:
    """Two to the power of ``exponents``, with a floor that keeps out subnormal numbers, which are slow."""
    floor = -400 if dtype == torch.float64 else -120
    exponents = exponents.to(torch.promote_types(dtype, torch.float32))
    # A threshold differentiates in one pass and a clamp in four, but only the clamp trims rounding above 1.
    floored = functional.threshold(exponents, floor, floor) if exponents.requires_grad else exponents.clamp(floor, 0)
    return floored.exp2_().to(dtype)


def is_batched(vector: Tensor) -> bool:
    """Whether ``vector`` differs between the members of a ``vmap``, so that no shape may depend on its values."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(vector).ndim > 1


def true_indices(mask: Tensor) -> Tensor:
    """The indices at which a vector is true, or all of them if it `is_batched`."""
    return torch.arange(len(mask), device=mask.device) if is_batched(mask) else mask.nonzero()[:, 0]
