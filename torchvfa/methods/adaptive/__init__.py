"""Methods that grow and prune their own Gaussian network."""

from torchvfa.methods.adaptive.adaptive_q import AdaptiveQ
from torchvfa.methods.adaptive.equi_gradient import EquiGradientTD

__all__ = ["AdaptiveQ", "EquiGradientTD"]
