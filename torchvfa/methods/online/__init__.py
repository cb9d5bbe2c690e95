"""Methods that take one gradient step for each transition, in memory that is linear in the number of features."""

from torchvfa.methods.online.gradient import GTD2, TDC
from torchvfa.methods.online.stability import Stability, td_stability
from torchvfa.methods.online.td import SARSA, TD

__all__ = ["GTD2", "SARSA", "TD", "TDC", "Stability", "td_stability"]
