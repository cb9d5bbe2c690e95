"""Choosing, adding and removing units."""

from torchvfa.adapt.elimination import eliminate

__all__ = ["eliminate"]
