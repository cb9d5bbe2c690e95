"""A log-like transform for state variables that span orders of magnitude, or have extreme outliers."""

import math
from typing import Any

import torch
from torch import Tensor

from torchvfa.data.states import Scaling, quantile_sample
from torchvfa.serialization import FittedModule

_MIN_STATES, _MIN_VALUES = 32, 6  # the fewest states, and distinct values, from which to judge a distribution
_CROWDED = 16.0  # the spread over the width of the densest quarter: 1.6 if normal, 3.5 if exponential, 29 for exp(6x)
_EVEN = 5.0  # the same ratio after a warp that has worked. Separate clusters stay far above it
_GRADED = 3.0  # the densest half's width over the densest quarter's. A narrow peak on a flat background has 2
_REMOTE = 100.0  # in spreads. An outlier beyond this costs precision in distances computed by matrix products
_OUTLIER_KNEE = 10.0  # in spreads. Within two spreads of the centre, such a warp changes lengths by 2% at most


class Warp(FittedModule):
    """s ↦ origin + knee·asinh((s − origin)/knee): linear within a knee of the origin, and logarithmic beyond.

    `of` warps a variable whose values span orders of magnitude, such as a price or a count, with the origin where they
    are densest. A variable with extreme outliers is warped just enough to pull those in. Others are left unchanged.

    Attributes:
        origin, knee: ``(d,)``, or empty if no variable is warped. The knee is zero for a variable that is not warped.
    """

    origin: Tensor
    knee: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_fitted("origin", "knee")

    @classmethod
    def of(cls, state: Tensor, straight: Tensor | None = None, *, tails: bool = True) -> "Warp":
        """The warp for ``(n, d)`` states.

        Args:
            straight: ``(d,)`` flags of variables to leave unchanged, such as periodic ones.
            tails: Whether to warp heavy-tailed variables too, and not only those with outliers.
        """
        warp, state = cls().to(state.device), state.double()
        scaling = Scaling.of(state)
        reach = scaling.standardize(torch.stack(state.aminmax(dim=0))).abs().amax(0)
        origin, knee = scaling.center, _OUTLIER_KNEE * scaling.spread * (reach > _REMOTE)
        sample, tails = quantile_sample(state).sort(0).values, tails and len(state) >= _MIN_STATES
        for i in (tails & ((sample.diff(dim=0) > 0).sum(0) >= _MIN_VALUES)).nonzero()[:, 0].tolist():
            if crowd := _crowd(sample[:, i].unique_consecutive(), float(scaling.spread[i])):
                origin[i], knee[i] = crowd
        knee = knee if straight is None else knee * ~straight
        if knee.any():
            warp.origin, warp.knee = origin, knee
        return warp

    @property
    def bends(self) -> bool:
        """Whether it is anything but the identity."""
        return bool(len(self.knee))

    def forward(self, state: Tensor) -> Tensor:
        """Warp ``(..., d)`` states."""
        if not self.bends:
            return state
        return torch.where(self.knee > 0, self.origin + self.knee * self._offsets(state).asinh(), state)

    def unwarp_units(self, centers: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        """Map the ``(k, d)`` centres and widths of units from the warped space back to the original one."""
        if not self.bends:
            return centers, widths
        offsets = self._offsets(centers)
        return torch.where(self.knee > 0, self.origin + self.knee * offsets.sinh(), centers), widths * offsets.cosh()

    def straighten(self, coordinates: Tensor, centers: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        """Stop warping the ``(d,)`` flagged coordinates, and return the centres and widths that units then have."""
        plain_centers, plain_widths = self.unwarp_units(centers, widths)
        self.knee = self.knee * ~coordinates
        if not self.knee.any():
            self.origin, self.knee = self.origin.new_empty(0), self.knee.new_empty(0)
        return plain_centers.where(coordinates, centers), plain_widths.where(coordinates, widths)

    def _make_room(self, state: dict[str, Any], prefix: str) -> None:
        for name in ("origin", "knee"):  # a state_dict without these keys means no warp
            state.setdefault(prefix + name, self.knee.new_empty(0))
        super()._make_room(state, prefix)

    def _offsets(self, state: Tensor) -> Tensor:
        return (state - self.origin) / self.knee.where(self.knee > 0, math.inf)


def _crowd(values: Tensor, spread: float) -> tuple[float, float] | None:
    """The middle and width of the densest sixteenth of sorted, distinct values, if a warp about it evens them out."""
    quarter = _densest(values, 4)[1]
    if spread < _CROWDED * quarter or _densest(values, 2)[1] < _GRADED * quarter:
        return None
    origin, knee = _densest(values, 16)
    warped = ((values - origin) / knee).asinh()
    return (origin, knee) if Scaling.of(warped[:, None]).spread < _EVEN * _densest(warped, 4)[1] else None


def _densest(values: Tensor, parts: int) -> tuple[float, float]:
    """The middle and width of the shortest interval that holds 1/``parts`` of the sorted values."""
    count = max(len(values) // parts, 1)
    width, start = (values[count:] - values[:-count]).min(0)
    return float(values[start] + width / 2), float(width)
