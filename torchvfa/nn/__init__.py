"""Feature layers, kernels and interpolators."""

from torchvfa.nn.bases import *
from torchvfa.nn.interpolators import *
from torchvfa.nn.kernels import *
from torchvfa.nn.projection import RandomProjection
from torchvfa.nn.rbf import RBF, AdaptiveRBF
