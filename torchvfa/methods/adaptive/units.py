"""Proposing, choosing and shaping the units of `AdaptiveQ`. Coordinates are standardised throughout."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.functional.grams import add_gram
from torchvfa.nn.gaussians import Gaussians
from torchvfa.solvers import System, omp

NARROWEST, WIDEST = 0.25, 3.0  # a candidate's width for two coordinates, in standard deviations
SHAPING_RATE = 0.04
SHAPING_ROWS = 512

_RIDGE = 0.1
_CHUNK_ROWS = 512
_NEGLIGIBLE = 2.0**-40  # activations are floored here, so that float32 products of them are never subnormal


class Units(NamedTuple):
    """``(k, d)`` centres and inverse widths."""

    centers: Tensor
    inverse_widths: Tensor

    def select(self, index: Tensor) -> "Units":
        return Units(self.centers[index], self.inverse_widths[index])

    def join(self, other: "Units") -> "Units":
        return Units(torch.cat([self.centers, other.centers]), torch.cat([self.inverse_widths, other.inverse_widths]))

    def features(self, points: Tensor) -> Tensor:
        """The ``(n, k)`` activations, in float32."""
        gaussians, phi = Gaussians(*self), points.new_empty(len(points), len(self.centers), dtype=torch.float32)
        for chunk, out in zip(points.split(_CHUNK_ROWS), phi.split(_CHUNK_ROWS), strict=True):
            torch.clamp_min(gaussians(chunk, torch.float32), _NEGLIGIBLE, out=out)
        return phi


def propose(points: Tensor, errors: Tensor, present: Units, count: int, generator: torch.Generator) -> Units:
    """Candidates centred where the error is, each with its own widths and its own subset of the coordinates.

    Coordinates that the present units use are drawn more often, so that irrelevant ones die out.
    """
    d, varying = points.shape[1], (points != 0).any(0)
    chances = errors.abs().cpu().double() + 1e-30
    centers = points[torch.multinomial(chances, count, replacement=True, generator=generator)]
    breadth, size, luck = torch.rand(count, d + 2, generator=generator).to(points).split([1, 1, d], 1)
    use = present.inverse_widths.clamp_max(1).square().sum(0) + 1
    # A coordinate on which the centre is an outlier, such as the one of a one-hot code, says most about it.
    chosen = (luck < (0.1 + 0.9 * use / use.max()) * (0.5 + breadth)) | (centers.abs() > 3)
    chosen &= varying
    widths = NARROWEST * (WIDEST / NARROWEST) ** size * (chosen.sum(1, keepdim=True).clamp_min(1) / 2).sqrt()
    return Units(centers, chosen / (widths * (0.3 * torch.randn(count, d, generator=generator).to(points)).exp()))


def choose(candidates: Tensor, present: Tensor, errors: Tensor, count: int) -> Tensor:
    """The indices of up to ``count`` candidates that best explain the errors, once the present units have tried.

    Args:
        candidates, present: The activations of each, a row for each sample.
        errors: ``(n, n_actions)``, zero for the actions that were not taken.
    """
    columns, k, m = torch.cat([present, candidates, errors], 1).double(), present.shape[1], candidates.shape[1]
    gram = add_gram(columns.new_zeros(columns.shape[1], columns.shape[1]), columns)
    gram.diagonal()[:k] += _RIDGE
    overlap = torch.linalg.solve_triangular(torch.linalg.cholesky(gram[:k, :k]), gram[:k, k:], upper=False)
    rest = gram[k:, k:] - overlap.T @ overlap
    system = System((rest[:m, :m] + rest[:m, :m].T) / 2, rest[:m, m:])
    return omp(system, max_features=count, score="projected", ridge=_RIDGE).order


def shape(
    units: Units,
    weights: Tensor,
    points: Tensor,
    action: Tensor,
    target: Tensor,
    steps: int,
    generator: torch.Generator,
) -> tuple[Units, Tensor]:
    """Move and stretch the units by Adam steps on the squared error. A step is a share of the unit's own width."""
    centers, sharpness = units
    weights, target = weights.T.float(), target.float()
    d, weight_step = points.shape[1], 0.05 * float(target.std(correction=0))
    momentum = power = centers.new_zeros(len(centers), 2 * d + 1)
    for step, rows in enumerate(
        torch.randint(len(points), (steps, min(len(points), SHAPING_ROWS)), generator=generator)
    ):
        slope = descent(Units(centers, sharpness), weights[action[rows]], points[rows], target[rows])
        momentum, power = momentum.lerp(slope, 0.2), power.lerp(slope.square(), 1 / (step + 1))
        move = momentum * power.clamp_min(1e-40).rsqrt_() * (SHAPING_RATE * (1 - step / steps))
        centers = centers.addcdiv(move[:, :d], sharpness.clamp_min(0.5))
        sharpness = sharpness.addcmul(move[:, d:-1], sharpness.clamp_min(0.3)).clamp_(0, 100)
        weights = weights + weight_step * move[:, -1].float()
    return Units(centers, sharpness), weights.T.double()


def descent(units: Units, weights: Tensor, points: Tensor, target: Tensor) -> Tensor:
    """Minus the gradient of ½Σ(target − Σⱼ weightsⱼ·φⱼ)², given ``(n, k)`` weights, as a ``(k, 2d + 1)`` matrix.

    Its columns are for the centres, the inverse widths, and a shift of all of a unit's weights.
    """
    (centers, sharpness), d = units, points.shape[1]
    phi = Gaussians(*units)(points, weights.dtype).clamp_min_(_NEGLIGIBLE)
    terms = weights * phi
    errors = target - terms.sum(1)
    powers = torch.cat([points.square(), points, torch.ones_like(points[:, :1])], 1).to(weights.dtype)
    second, first, zeroth = (terms.T @ (powers * errors[:, None])).double().split([d, d, 1], 1)
    offset = first - centers * zeroth
    spread = second - centers * (first + offset)
    return torch.cat([sharpness.square() * offset, -sharpness * spread, (errors @ phi).double()[:, None]], 1)
