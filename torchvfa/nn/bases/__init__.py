"""Fixed bases: modules from ``(..., d)`` states to ``(..., k)`` features, with nothing to train."""

from torchvfa.nn.bases.base import Basis, Constant, RawState
from torchvfa.nn.bases.concat import Concat
from torchvfa.nn.bases.fourier import Fourier, RandomFourier
from torchvfa.nn.bases.grid import RBFGrid
from torchvfa.nn.bases.polynomial import Polynomial
from torchvfa.nn.bases.tabular import Lookup, OneHot
from torchvfa.nn.bases.tiles import TileCoding

__all__ = [
    "Basis",
    "Concat",
    "Constant",
    "Fourier",
    "Lookup",
    "OneHot",
    "Polynomial",
    "RBFGrid",
    "RandomFourier",
    "RawState",
    "TileCoding",
]
