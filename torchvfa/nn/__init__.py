"""Feature layers, kernels and interpolators."""

from torchvfa.nn.bases import (
    Basis,
    Concat,
    Constant,
    Fourier,
    Lookup,
    OneHot,
    Polynomial,
    RandomFourier,
    RawState,
    RBFGrid,
    TileCoding,
)
from torchvfa.nn.interpolators import Interpolator, Multilinear, NearestNeighbor, Shepard
from torchvfa.nn.kernels import (
    GaussianKernel,
    Kernel,
    LinearKernel,
    LocalGaussianKernel,
    MaternKernel,
    PolynomialKernel,
    ProductKernel,
    ScaledKernel,
    StateActionKernel,
    SumKernel,
)
from torchvfa.nn.projection import RandomProjection
from torchvfa.nn.rbf import RBF, AdaptiveRBF

__all__ = [
    "RBF",
    "AdaptiveRBF",
    "Basis",
    "Concat",
    "Constant",
    "Fourier",
    "GaussianKernel",
    "Interpolator",
    "Kernel",
    "LinearKernel",
    "LocalGaussianKernel",
    "Lookup",
    "MaternKernel",
    "Multilinear",
    "NearestNeighbor",
    "OneHot",
    "Polynomial",
    "PolynomialKernel",
    "ProductKernel",
    "RBFGrid",
    "RandomFourier",
    "RandomProjection",
    "RawState",
    "ScaledKernel",
    "Shepard",
    "StateActionKernel",
    "SumKernel",
    "TileCoding",
]
