"""Stable-Baselines3 adapters: an RBF feature extractor, and callbacks that adapt it and refit a last layer."""

try:
    import stable_baselines3  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('torchvfa.sb3 needs Stable-Baselines3: pip install "torchvfa[sb3]"') from error

from torchvfa.sb3.callbacks import AdaptCallback, RefitCallback
from torchvfa.sb3.extractor import RBFExtractor

__all__ = ["AdaptCallback", "RBFExtractor", "RefitCallback"]
