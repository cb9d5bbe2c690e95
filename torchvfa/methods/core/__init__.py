"""The building blocks of the methods, which are also public. docs/extending.md builds a method from them."""

from torchvfa.methods.core.backup import Backup, TDTargets
from torchvfa.methods.core.diagnostics import ConvergenceWarning, Diagnostics, DivergenceError
from torchvfa.methods.core.evaluator import Evaluator
from torchvfa.methods.core.feature_table import Chunk, FeatureTable
from torchvfa.methods.core.fixed_point import FixedPoint, fixed_point
from torchvfa.methods.core.moments import Moments

__all__ = [
    "Backup",
    "Chunk",
    "ConvergenceWarning",
    "Diagnostics",
    "DivergenceError",
    "Evaluator",
    "FeatureTable",
    "FixedPoint",
    "Moments",
    "TDTargets",
    "fixed_point",
]
