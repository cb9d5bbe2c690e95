"""Value-function approximation that builds its own features. Importing it loads neither Lightning nor matplotlib."""

from torchvfa import adapt, envs, functional, methods, nn, solvers
from torchvfa.data import Exploration, Transitions, collect, evaluate
from torchvfa.solvers import SolverError
from torchvfa.storage import load, save

__all__ = [
    "Exploration",
    "SolverError",
    "Transitions",
    "adapt",
    "collect",
    "envs",
    "evaluate",
    "functional",
    "load",
    "methods",
    "nn",
    "save",
    "solvers",
]
