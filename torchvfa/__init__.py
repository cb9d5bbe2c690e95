"""Value-function approximation that builds its own features.

Importing this package registers the ``torchvfa/…`` Gymnasium environments. Everything else, including torch, is
imported on first use.

Two words are this library's own. A *unit* is one radial basis function. A *round* of training collects some transitions
and then updates the method.
"""

import importlib
from typing import TYPE_CHECKING, Any

import torchvfa.registration  # noqa: F401

if TYPE_CHECKING:
    from torchvfa import adapt, data, envs, functional, methods, nn, solvers
    from torchvfa.data import Exploration, Transitions, collect, evaluate
    from torchvfa.exporting import export
    from torchvfa.solvers import SolverError
    from torchvfa.storage import load, save

__all__ = [
    "Exploration",
    "SolverError",
    "Transitions",
    "adapt",
    "collect",
    "data",
    "envs",
    "evaluate",
    "export",
    "functional",
    "load",
    "methods",
    "nn",
    "save",
    "solvers",
]
_HOMES = {
    "Exploration": "data",
    "SolverError": "solvers",
    "Transitions": "data",
    "collect": "data",
    "evaluate": "data",
    "export": "exporting",
    "load": "storage",
    "save": "storage",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'torchvfa' has no attribute {name!r}")
    module = importlib.import_module(f"torchvfa.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
