"""Sparse solvers for A·x = b, in torch alone."""

from torchvfa.solvers.path import homotopy
from torchvfa.solvers.solution import Solution, SolverError, Status
from torchvfa.solvers.system import System

__all__ = ["Solution", "SolverError", "Status", "System", "homotopy"]
