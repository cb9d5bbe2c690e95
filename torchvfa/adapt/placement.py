"""Where new Gaussian units go, and how wide they are."""

import math

import torch
from torch import Tensor

from torchvfa.nn.gaussians import Gaussians, Periods
from torchvfa.solvers import System, omp

_CANDIDATES = 256
_WIDTHS = (0.125, 0.25, 0.5, 1.0)  # in standard deviations, for a unit that reads two coordinates
_OVERLAP_PENALTY = 0.05
_SUBSET = 0.5
_SPACING = 1.0


def cover(points: Tensor, count: int, periods: Periods = None) -> tuple[Tensor, Tensor]:
    """Centres and widths of up to ``count`` units that cover ``(n, d)`` points evenly.

    Each centre is the point farthest from those before it, and the widths are the gap that this leaves.
    """
    spread = _spread(points)
    nearness = Gaussians(points, 1 / spread, periods)
    chosen = [int(((points - points.mean(0)) / spread).square().sum(1).argmin())]
    nearest, gap = nearness.exponents(points[chosen])[0], 1.0
    while len(chosen) < count and nearest.min() < -1e-6:
        gap = math.sqrt(-2 * math.log(2) * float(nearest.min()))
        chosen.append(int(nearest.argmin()))
        nearest = nearest.maximum(nearness.exponents(points[chosen[-1:]])[0])
    return points[chosen], (_SPACING * gap * spread).expand(len(chosen), -1)


def explain(
    points: Tensor, errors: Tensor, present: Tensor, count: int, periods: Periods, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Centres and widths of up to ``count`` units that explain errors which the present units cannot.

    Candidates sit on points drawn in proportion to their error. They are taken greedily, by the squared error that they
    remove once the other units are projected out, for as long as that is more than noise would give.

    Args:
        points, errors, present: ``(n, d)``, ``(n, m)``, and the present units' ``(n, k)`` activations.
    """
    if not errors.any():
        return points[:0], points[:0]
    errors = errors / errors.abs().max()
    rows = torch.multinomial(errors.norm(dim=1).cpu(), _CANDIDATES, replacement=True, generator=generator)
    centers, widths = points[rows], _draw_widths(points.shape[1], generator).to(points) * _spread(points)
    candidates = Gaussians(centers, 1 / widths, periods)(points)
    novel = candidates - present @ least_squares(present, candidates)
    noise = 2 * math.log(_CANDIDATES) * float(errors.square().sum(1).mean()) / len(points)
    # Gradient descent is slow to use a unit that others nearly cover, so a ridge marks such candidates down.
    ridge = _OVERLAP_PENALTY * candidates.square().mean(0)
    order = omp(System.regression(novel, errors), max_features=count, score="projected", min_gain=noise, ridge=ridge).order
    return centers[order], widths[order]


def with_jitter(gram: Tensor) -> Tensor:
    """``gram`` with just enough ridge to be factorised, and to keep weights within what float32 can add up."""
    return gram + torch.diag(1e-6 * gram.diagonal().mean().expand(len(gram)) + 1e-100)


def least_squares(features: Tensor, targets: Tensor) -> Tensor:
    """The ``(k, m)`` weights with which ``(n, k)`` features come closest to ``(n, m)`` targets."""
    return torch.cholesky_solve(features.mT @ targets, torch.linalg.cholesky(with_jitter(features.mT @ features)))


def _spread(points: Tensor) -> Tensor:
    """Each coordinate's standard deviation. It is infinite for a constant one, which units then ignore."""
    return points.std(0, correction=0).where(points.amax(0) > points.amin(0), math.inf)


def _draw_widths(size: int, generator: torch.Generator) -> Tensor:
    """``(candidates, size)`` widths in standard deviations. Half the candidates ignore some coordinates."""
    reads = torch.randint(1, size + 1, (_CANDIDATES, 1), generator=generator)
    reads[int(_CANDIDATES * _SUBSET) :] = size
    ranks = torch.rand(_CANDIDATES, size, generator=generator).argsort(1)
    widths = torch.tensor(_WIDTHS)[torch.randint(len(_WIDTHS), (_CANDIDATES, 1), generator=generator)]
    return (widths * (reads / 2).sqrt()).where(ranks < reads, math.inf)
