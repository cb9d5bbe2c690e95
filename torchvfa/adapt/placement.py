"""Where new Gaussian units go, and how wide they are."""

import math

import torch
from torch import Tensor

from torchvfa.adapt.growth import draw_by_error, select_units
from torchvfa.data.states import inverse_spreads
from torchvfa.linalg import least_squares
from torchvfa.nn.gaussians import Gaussians, Periods
from torchvfa.nn.interpolators.points import nearest, spread_out

_CANDIDATES = 256
_WIDTHS = (0.125, 0.25, 0.5, 1.0, 2.0)  # in standard deviations, for a unit that reads two coordinates
_OVERLAP_PENALTY = 0.05
_NEGLIGIBLE = 0.01  # the fraction of the squared error that is always treated as noise
_LIKE = 0.5  # two units of one width differ by this share of their variance when they are about a width apart


def cover(points: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Centres and widths of up to ``count`` units that cover ``(n, d)`` points, with the median spacing as width."""
    centers, scale = spread_out(points, count, generator), inverse_spreads(points)
    scaled = (centers - centers[0]) * scale
    gap = nearest(scaled, scaled, 2)[1][:, 1].median().sqrt() if len(centers) > 1 else math.sqrt(points.shape[1])
    return centers, (gap / scale).expand_as(centers)


def unmatched(proposed: Tensor, present: Tensor) -> Tensor:
    """A mask of the proposed units that no present one resembles, from their ``(n, m)`` and ``(n, k)`` activations.

    A present unit that lies elsewhere does not resemble a proposed one, and neither does one that is far wider.
    """
    proposed, present = proposed - proposed.mean(0), present - present.mean(0)
    sizes = proposed.square().sum(0)[:, None]
    return (sizes - 2 * proposed.mT @ present + present.square().sum(0) > _LIKE * sizes).all(1)


def explain(
    points: Tensor, errors: Tensor, present: Tensor, count: int, periods: Periods, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Centres and widths of up to ``count`` units that explain errors which the present units cannot.

    Candidates sit on points drawn in proportion to that error. They are taken greedily, by the squared error that they
    remove once the other units are projected out, for as long as that is more than noise would give.

    Args:
        points, errors, present: ``(n, d)``, ``(n, m)``, and the present units' ``(n, k)`` activations.
    """
    if not errors.any():
        return points[:0], points[:0]
    (n, k), errors = present.shape, errors / errors.abs().max()
    unexplained = errors - present @ least_squares(present, errors)
    centers = points[draw_by_error(unexplained.norm(dim=1), _CANDIDATES, generator)]
    widths = _draw_widths(points.shape[1], generator).to(points) / inverse_spreads(points)
    candidates = Gaussians(centers, 1 / widths, periods)(points)
    variance = unexplained.square().sum() / max(n - k, 1) + _NEGLIGIBLE * errors.square().sum() / n
    noise = 2 * math.log(_CANDIDATES) * float(variance)  # the best candidate's expected gain on pure noise
    # Gradient descent is slow to use a unit that others nearly cover, so a ridge penalises such candidates.
    ridge = _OVERLAP_PENALTY * candidates.square().sum(0)
    order = select_units(candidates, present, unexplained, count, ridge=ridge, min_gain=noise)
    return centers[order], widths[order]


def _draw_widths(size: int, generator: torch.Generator) -> Tensor:
    """``(candidates, size)`` widths in standard deviations. Half the candidates ignore some coordinates.

    They come from a few fixed sizes, unlike those of `propose_units`, because no gradient steps follow that could
    correct a poor width.
    """
    with generator.device:
        reads = torch.randint(1, size + 1, (_CANDIDATES, 1), generator=generator)
        ranks = torch.rand(_CANDIDATES, size, generator=generator).argsort(1)
        widths = torch.tensor(_WIDTHS)[torch.randint(len(_WIDTHS), (_CANDIDATES, 1), generator=generator)]
    reads[_CANDIDATES // 2 :] = size
    return (widths * (reads / 2).sqrt()).where(ranks < reads, math.inf)
