"""Interpolators: convex weights over basis points."""

from torchvfa.nn.interpolators.base import Interpolator
from torchvfa.nn.interpolators.multilinear import Multilinear
from torchvfa.nn.interpolators.scattered import NearestNeighbor, Shepard

__all__ = ["Interpolator", "Multilinear", "NearestNeighbor", "Shepard"]
