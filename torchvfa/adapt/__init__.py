"""Choosing, adding and removing units, and keeping optimisers and target networks in step."""

from torchvfa.adapt.adapter import Adapter
from torchvfa.adapt.elimination import eliminate

__all__ = ["Adapter", "eliminate"]
