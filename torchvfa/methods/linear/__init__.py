"""Least-squares methods, which give a weight to every one of a fixed set of features."""

from torchvfa.methods.linear.base import LinearMethod
from torchvfa.methods.linear.brm import BRM, pair_up
from torchvfa.methods.linear.fitted_q import FittedQ
from torchvfa.methods.linear.lspe import LSPE
from torchvfa.methods.linear.lstd import LSTD

__all__ = ["BRM", "LSPE", "LSTD", "FittedQ", "LinearMethod", "pair_up"]
