"""Choosing, adding and removing units, and updating optimisers and target networks to match."""

from torchvfa.adapt.adapter import Adapter
from torchvfa.adapt.elimination import eliminate

__all__ = ["Adapter", "eliminate"]
