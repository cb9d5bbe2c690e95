"""Dictionaries of Gaussian units, built from states of any scale and dimension."""

import torch
from torch import Tensor

from torchvfa.data.states import inverse_spreads
from torchvfa.nn.interpolators.points import nearest

_THINNING = 3  # the ratio of centres between scales: all coarser scales together add only half as many units again


def multiscale_units(centers: Tensor, overlap: float) -> tuple[Tensor, Tensor]:
    """The centres and inverse widths of about 1.5·m units, the widest first.

    The finest scale has all ``(m, d)`` centres, and each coarser one the first third of those before, so they should
    be in the order of `spread_out`. A scale's width is ``overlap`` times the distance between its neighbours.
    """
    sizes, inverse = [len(centers)], inverse_spreads(centers)
    while sizes[0] >= 2 * _THINNING:
        sizes.insert(0, sizes[0] // _THINNING)
    widths = [overlap * _gaps(centers[:size], inverse).median().expand(size) for size in sizes]
    return torch.cat([centers[:size] for size in sizes]), inverse / torch.cat(widths)[:, None]


def indicator_units(centers: Tensor) -> tuple[Tensor, Tensor]:
    """The centres and inverse widths of units so narrow that each is zero at the other ``(m, d)`` centres."""
    inverse = inverse_spreads(centers)
    return centers, inverse / (0.1 * _gaps(centers, inverse))[:, None]


def _gaps(centers: Tensor, inverse: Tensor) -> Tensor:
    """Each centre's distance from the nearest other."""
    scaled = (centers - centers.median(0).values) * inverse
    return nearest(scaled, scaled, min(2, len(scaled)))[1][:, -1].sqrt().clamp_min(1e-6)
