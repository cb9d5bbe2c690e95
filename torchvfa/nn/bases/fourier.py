"""Cosine features."""

import itertools
import math

import torch
from torch import Tensor

from torchvfa.inputs import as_tensor, check_count, check_entries, check_memory
from torchvfa.nn.bases.base import Basis, check_size
from torchvfa.nn.bases.bounds import Bound, Box, OverBox


class Fourier(OverBox, Basis):
    """The Fourier basis (Konidaris et al., 2011): cos(π c·u) for each c in {0, …, order}ᵈ.

    Here u is the state scaled to [0, 1]ᵈ. The first feature is constant.

    Args:
        low, high: The bounds of each state variable, which may be infinite. States are clipped to them.
        order: The highest frequency.
        coupling: The most state variables that one feature depends on. None allows all, for (order + 1)ᵈ features.

    Attributes:
        frequencies: ``(k, d)``, each feature's c.
    """

    frequencies: Tensor

    def __init__(self, low: Bound, high: Bound, order: int = 3, *, coupling: int | None = None) -> None:
        box, order = Box(low, high), check_count("order", order, 0)
        coupling = None if coupling is None else check_count("coupling", coupling)
        sizes = range(min(coupling or box.size, box.size) + 1 if order else 1)
        count = sum(math.comb(box.size, size) * order**size for size in sizes)
        super().__init__(box.size, check_size("The Fourier basis", count, "Lower order, or set coupling to 1 or 2."))
        check_memory("The Fourier basis", 2 * count * box.size, "Lower order or coupling.")
        self.box, self.order, self.coupling = box, order, coupling
        self.low, self.high = box.declared
        self.register_buffer("frequencies", torch.cat([_frequencies(box.size, size, order) for size in sizes]))

    def _features(self, state: Tensor) -> Tensor:
        angle = (math.pi * self.box.unit(state)).to(state.dtype)
        with torch.autocast(state.device.type, enabled=False):
            return (angle @ self.frequencies.mT.to(state.dtype)).cos_()


def _frequencies(d: int, coupled: int, order: int) -> Tensor:
    """Every vector of ``d`` frequencies of which exactly ``coupled`` are not zero."""
    places = torch.tensor(list(itertools.combinations(range(d), coupled)), dtype=torch.int64)
    values = torch.tensor(list(itertools.product(range(1, order + 1), repeat=coupled)), dtype=torch.float64)
    places, values = places.repeat_interleave(len(values), 0), values.repeat(len(places), 1)
    return values.new_zeros(len(values), d).scatter_(1, places, values)


class RandomFourier(Basis):
    """Random cosines whose inner products approach exp(−½‖(x − y)/width‖²) (Rahimi & Recht, 2007).

    Args:
        in_features, out_features: The number of state variables, and of features.
        width: The kernel's length scale: a float, or one for each state variable. An infinite one ignores its variable.
        seed: Fixes the frequencies and phases.
    """

    frequencies: Tensor
    phases: Tensor

    def __init__(self, in_features: int, out_features: int, width: Bound = 1.0, *, seed: int = 0) -> None:
        super().__init__(in_features, out_features)
        check_size("The random basis", self.out_features, "Lower out_features.")
        widths = as_tensor("width", width, dtype=torch.float64).detach().cpu()
        if widths.shape not in ((), (in_features,)):
            raise ValueError(f"width must be a float or have shape ({in_features},), got {tuple(widths.shape)}.")
        check_entries("width", widths, widths > 0, "positive numbers")
        self.width, self.seed = widths.tolist(), check_count("seed", seed, 0)
        generator = torch.Generator().manual_seed(self.seed)
        normal = torch.randn(out_features, in_features, dtype=torch.float64, generator=generator)
        self.register_buffer("frequencies", normal / widths)
        self.register_buffer("phases", math.tau * torch.rand(out_features, dtype=torch.float64, generator=generator))

    def _features(self, state: Tensor) -> Tensor:
        angle = torch.addmm(self.phases, state.to(self.phases.dtype), self.frequencies.mT)
        return angle.cos_().mul_(math.sqrt(2 / self.out_features)).to(state.dtype)
