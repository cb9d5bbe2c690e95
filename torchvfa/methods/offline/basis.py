"""Features that grow to fit a residual, for behaviour cloning, the learned model and off-policy evaluation."""

import torch
from torch import Tensor

from torchvfa.adapt.growth import propose_units, select_units
from torchvfa.adapt.units import Units
from torchvfa.data.sampling import shuffled
from torchvfa.data.states import Scaling
from torchvfa.nn.gaussians import Gaussians
from torchvfa.serialization import FittedModule

_REACH = 30.0  # in standard deviations: beyond any ordinary state, yet near enough that an outlier cannot swamp a sum
_CANDIDATES, _SCORING_ROWS = 150, 2000  # over ten transitions for each candidate
_RIDGE = 0.1  # in transitions at a unit's centre: keeps a unit that the data barely reach from winning


class Basis(FittedModule):
    """A constant, the standardised state variables, and Gaussian units. Far from the units, a fit is linear."""

    center: Tensor
    spread: Tensor
    centers: Tensor
    inverse_widths: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_fitted("center", "spread", "centers", "inverse_widths")

    def start(self, state: Tensor) -> None:
        """Learn how to standardise ``(n, d)`` states, and remove all units."""
        self.center, self.spread, _ = Scaling.of(state.double())
        self.centers = self.center.new_empty(0, len(self.center))
        self.inverse_widths = self.centers.clone()

    def points(self, state: Tensor) -> Tensor:
        """The standardised ``(n, d)`` states, which the other methods take as ``points``."""
        return ((state - self.center) / self.spread).clamp(-_REACH, _REACH)

    def forward(self, points: Tensor) -> Tensor:
        """The ``(n, 1 + d + units)`` features."""
        units = [Gaussians(self.centers, self.inverse_widths)(points)] if len(self.centers) else []
        return torch.cat([torch.ones_like(points[:, :1]), points, *units], 1)

    def grow(self, points: Tensor, errors: Tensor, count: int, generator: torch.Generator) -> int:
        """Add up to ``count`` units, those that best explain the ``(n, m)`` errors, and return how many."""
        present = Units(self.centers, self.inverse_widths)
        candidates = propose_units(points, errors.square().sum(1), present, _CANDIDATES, generator)
        rows = shuffled(len(points), generator, points.device)[:_SCORING_ROWS]
        sample = points[rows]
        chosen = select_units(
            candidates.features(sample).double(), self(sample), errors[rows], count, ridge=_RIDGE, present_ridge=_RIDGE
        )
        self.centers, self.inverse_widths = present.join(candidates.select(chosen))
        return len(chosen)

    def truncate(self, width: int) -> None:
        """Keep the first ``width`` features."""
        units = width - 1 - len(self.center)
        self.centers, self.inverse_widths = self.centers[:units].clone(), self.inverse_widths[:units].clone()
