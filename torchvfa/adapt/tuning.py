"""Moving and stretching units by gradient steps. Coordinates are standardised."""

import torch
from torch import Tensor

from torchvfa.adapt.units import NEGLIGIBLE, Units
from torchvfa.nn.gaussians import Gaussians

_RATE = 0.04  # of a unit's width in the first step, so that sixty steps can move it by about one width
_WEIGHT_RATE = 0.05  # of the targets' spread, relative to that: small, since least squares sets the weights later
_BATCH_ROWS = 512  # enough that most units are active in each step


def tune_units(
    units: Units,
    weights: Tensor,
    points: Tensor,
    action: Tensor,
    target: Tensor,
    steps: int,
    generator: torch.Generator,
    importance: Tensor | None = None,
) -> tuple[Units, Tensor]:
    """Move and stretch the units by Adam steps on the squared error. Step sizes scale with each unit's width.

    ``importance`` is ``(n,)``, the weight of each point's squared error.
    """
    centers, inverse_widths = units
    weights, target = weights.T.float(), target.float()
    importance = torch.ones_like(target) if importance is None else importance
    share, d = importance / importance.sum(), points.shape[1]
    weight_step = _WEIGHT_RATE * float(share @ (target - share @ target).square()) ** 0.5
    momentum = power = centers.new_zeros(len(centers), 2 * d + 1)
    for step, rows in enumerate(
        torch.randint(len(points), (steps, min(len(points), _BATCH_ROWS)), generator=generator)
    ):
        slope = descent(
            Units(centers, inverse_widths), weights[action[rows]], points[rows], target[rows], importance[rows]
        )
        momentum, power = momentum.lerp(slope, 0.2), power.lerp(slope.square(), 1 / (step + 1))
        move = momentum * power.clamp_min(1e-40).rsqrt_() * (_RATE * (1 - step / steps))
        centers = centers.addcdiv(move[:, :d], inverse_widths.clamp_min(0.5))
        inverse_widths = inverse_widths.addcmul(move[:, d:-1], inverse_widths.clamp_min(0.3)).clamp_(0, 100)
        weights = weights + weight_step * move[:, -1].float()
    return Units(centers, inverse_widths), weights.T.double()


def descent(units: Units, weights: Tensor, points: Tensor, target: Tensor, importance: Tensor | float = 1.0) -> Tensor:
    """Minus the gradient of ½Σ importance·(target − Σⱼ weightsⱼ·φⱼ)², given ``(n, k)`` weights.

    Its ``(k, 2d + 1)`` columns are for the centres, the inverse widths, and a shift of all of a unit's weights.
    Rounds of `AdaptiveQ` are 1.2 times as fast with it as with autograd.
    """
    (centers, inverse_widths), d = units, points.shape[1]
    phi = Gaussians(*units)(points, weights.dtype).clamp_min_(NEGLIGIBLE)
    terms = weights * phi
    errors = importance * (target - terms.sum(1))
    powers = torch.cat([points.square(), points, torch.ones_like(points[:, :1])], 1).to(weights.dtype)
    second, first, zeroth = (terms.T @ (powers * errors[:, None])).double().split([d, d, 1], 1)
    offset = first - centers * zeroth
    spread = second - centers * (first + offset)
    return torch.cat([inverse_widths.square() * offset, -inverse_widths * spread, (errors @ phi).double()[:, None]], 1)
