"""Polynomial features."""

import itertools
import math

import torch
from torch import Tensor

from torchvfa.inputs import check_count
from torchvfa.nn.bases.base import Basis, check_size
from torchvfa.nn.bases.bounds import Bound, Box, OverBox


class Polynomial(OverBox, Basis):
    """Every monomial up to a total degree, in the state scaled to [−1, 1]ᵈ: 1, x, y, x², xy, y², …

    Args:
        low, high: The bounds of each state variable, which may be infinite. States are clipped to them.
        degree: The highest total degree.
    """

    factors: Tensor
    halves: Tensor

    def __init__(self, low: Bound, high: Bound, degree: int = 2) -> None:
        box, degree = Box(low, high), check_count("degree", degree)
        count = math.comb(box.size + degree, degree)
        super().__init__(box.size, check_size("The polynomial basis", count, "Lower degree."))
        self.box, self.degree = box, degree
        self.low, self.high = box.declared
        # A monomial is a product of two halves, each of which is a product of entries of (1, x, y, …).
        entries, half = range(box.size + 1), (degree + 1) // 2
        numbers = {factors: i for i, factors in enumerate(itertools.combinations_with_replacement(entries, half))}
        padded = ((0,) * (degree % 2) + factors for factors in itertools.combinations_with_replacement(entries, degree))
        halves = [(numbers[factors[:half]], numbers[factors[half:]]) for factors in padded]
        self.register_buffer("factors", torch.tensor(list(numbers)).T.contiguous(), persistent=False)
        self.register_buffer("halves", torch.tensor(halves).T.contiguous(), persistent=False)

    def _features(self, state: Tensor) -> Tensor:
        entries = torch.nn.functional.pad(2 * self.box.unit(state) - 1, (1, 0), value=1).to(state.dtype)
        return _products(_products(entries, self.factors), self.halves)


def _products(entries: Tensor, factors: Tensor) -> Tensor:
    """For each column of ``factors``, the product of the columns of ``entries`` that it lists."""
    first, *others = factors[:, None].expand(-1, entries.shape[0], -1)
    products = entries.gather(1, first)
    for factor in others:
        products *= entries.gather(1, factor)
    return products
