"""Kernels: modules that map ``(n, d)`` and ``(m, d)`` points to an ``(n, m)`` matrix."""

from torchvfa.nn.kernels.base import Kernel, ProductKernel, ScaledKernel, StateActionKernel, SumKernel
from torchvfa.nn.kernels.dot_product import LinearKernel, PolynomialKernel
from torchvfa.nn.kernels.local import LocalGaussianKernel
from torchvfa.nn.kernels.stationary import GaussianKernel, MaternKernel

__all__ = [
    "GaussianKernel",
    "Kernel",
    "LinearKernel",
    "LocalGaussianKernel",
    "MaternKernel",
    "PolynomialKernel",
    "ProductKernel",
    "ScaledKernel",
    "StateActionKernel",
    "SumKernel",
]
