"""Methods that grow and prune their own Gaussian network."""

from torchvfa.methods.adaptive.equi_gradient import EquiGradientTD

__all__ = ["EquiGradientTD"]
