"""Sparse solvers for A·x = b: the LASSO, L1-regularised TD, matching pursuit and linear complementarity problems.

They depend only on torch, and do not assume that A is symmetric. A feature is *active* if its weight is not zero, and
its *correlation* is its entry of b − Ax. The pivoting solvers restate their problem as the complementarity problem in
`torchvfa.solvers.problem`, which defines *slack*, *margin* and *covering vector*.
"""

from torchvfa.solvers.complementarity import complementary, lcp
from torchvfa.solvers.path import homotopy, max_penalty
from torchvfa.solvers.path_following import StopRule
from torchvfa.solvers.pursuit import omp
from torchvfa.solvers.regression import lasso, sparse_encode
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
    "sparse_encode",
]
