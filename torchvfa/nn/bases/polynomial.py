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
        low, high: The bounds of each coordinate, which may be infinite. A state beyond an edge counts as on it.
        degree: The highest total degree.
    """

    factors: Tensor

    def __init__(self, low: Bound, high: Bound, degree: int = 2) -> None:
        box, degree = Box(low, high), check_count("degree", degree)
        count = math.comb(box.size + degree, degree)
        super().__init__(box.size, check_size("The polynomial basis", count, "Lower degree."))
        self.box, self.degree = box, degree
        self.low, self.high = box.declared
        # A monomial is a product of `degree` entries of (1, x, y, …).
        factors = torch.tensor(list(itertools.combinations_with_replacement(range(box.size + 1), degree)))
        self.register_buffer("factors", factors.T.contiguous(), persistent=False)

    def _features(self, state: Tensor) -> Tensor:
        entries = torch.nn.functional.pad(2 * self.box.unit(state) - 1, (1, 0), value=1).to(state.dtype)
        first, *others = self.factors[:, None].expand(-1, len(state), -1)
        monomials = entries.gather(1, first)
        for factor in others:
            monomials *= entries.gather(1, factor)
        return monomials
