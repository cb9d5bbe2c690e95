"""Methods that weight all of a given set of features."""

from torchvfa.methods.linear.base import LinearMethod
from torchvfa.methods.linear.lstd import LSTD
from torchvfa.methods.linear.td import SARSA, TD

__all__ = ["LSTD", "SARSA", "TD", "LinearMethod"]
