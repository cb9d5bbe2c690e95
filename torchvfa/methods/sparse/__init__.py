"""Sparse methods, which select a few features from a large fixed set."""

from torchvfa.methods.sparse.greedy import OMPBRM, OMPTD
from torchvfa.methods.sparse.l1 import LARSTD, LCTD
from torchvfa.methods.sparse.mpi import PolicyPath, lc_mpi

__all__ = ["LARSTD", "LCTD", "OMPBRM", "OMPTD", "PolicyPath", "lc_mpi"]
