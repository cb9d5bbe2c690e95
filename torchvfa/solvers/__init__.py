"""Sparse solvers for A·x = b, in torch alone."""

from torchvfa.solvers.lemke import lcp
from torchvfa.solvers.path import StopRule, complementary, homotopy, lasso, max_penalty
from torchvfa.solvers.pursuit import omp
from torchvfa.solvers.solution import Path, Pursuit, Solution, SolverError, Status
from torchvfa.solvers.system import System

__all__ = [
    "Path",
    "Pursuit",
    "Solution",
    "SolverError",
    "Status",
    "StopRule",
    "System",
    "complementary",
    "homotopy",
    "lasso",
    "lcp",
    "max_penalty",
    "omp",
]
