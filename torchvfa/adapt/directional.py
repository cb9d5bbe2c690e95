"""Fitting a `DirectionalNetwork` by weighted least squares, while its units are adapted, added and pruned.

Points should be whitened, and end with a coordinate that is 1.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchvfa.adapt.elimination import eliminate
from torchvfa.adapt.growth import draw_by_error, select_units
from torchvfa.linalg import cholesky_solver
from torchvfa.nn.directional import CHUNK_ROWS, DirectionalNetwork, bump

_CANDIDATES, _SCORING_ROWS = 64, 1500  # over twenty points for each candidate
_FIRST_GROWTH, _GROWTH = 32, 12  # units a call: then about a tenth of a grown network
_BLUNTEST, _SHARPEST = 0.5, 4.0  # a candidate's inverse width, in standard deviations along its direction
_UNITS_PER_ROOT_ROW = 2.0  # so that the data for each unit grow with the data
_BATCH_ROWS = 256
_TURN_RATE = 0.06  # the length of a direction's first steps, so that sixty steps can replace a wide unit
_WEIGHT_RATE = 0.003  # in units of the error's scale. Least squares sets the weights afterwards
_WARM_UP = 5  # steps before Adam's estimate of the gradient's size can be trusted
_ROUNDING = 1e-6  # of a diagonal entry: what float32 products lose

_PRIOR = 0.01  # the precision of a classifier's weights: a unit may shift the log-odds by about ten
_SUREST, _LONGEST_STEP = 9.0, 3.0  # log-odds: limits on the weights of confident and of misclassified points
_NEWTON_STEPS, _STEP_LENGTHS = 4, (1.0, 0.4, 0.1, 0.01, 0.0)  # the last length ensures that the loss never rises


class Examples(NamedTuple):
    """``(n, d)`` points, their ``(n, m)`` targets and their ``(n,)`` positive weights."""

    points: Tensor
    targets: Tensor
    weights: Tensor

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Points and targets, drawn with replacement in proportion to the weights."""
        rows = draw_by_error(self.weights, count, generator).to(self.points.device)
        return self.points[rows], self.targets[rows]


def refit(
    network: DirectionalNetwork,
    examples: Examples,
    generator: torch.Generator,
    *,
    capacity: int,
    ridge: float,
    steps: int,
    scale: Tensor | None = None,
    final_targets: Tensor | None = None,
) -> None:
    """Fit the directions by Adam, add the best candidate units, prune to ``capacity``, and solve for the weights.

    Args:
        ridge: The penalty on the squared weights, relative to the weighted mean squared error.
        steps: The number of Adam steps.
        scale: The ``(m,)`` scales by which the outputs' errors are divided. By default, the targets' standard
            deviations.
        final_targets: What the weights are solved for, if not the targets that choose the units.
    """
    points, targets, weights = examples
    scale = targets.double().std(0, correction=0).to(targets) if scale is None else scale
    scale = scale.maximum(_ROUNDING * targets.abs().amax(0))
    scale = scale.where(scale > 0, 1)
    scaled = Examples(points, targets / scale, weights / weights.mean())
    network.weights, network.linear = network.weights / scale, network.linear / scale
    if network.n_active:
        _turn(network, scaled, steps, generator)
    directions = torch.cat([network.directions, _best_candidates(network, scaled, ridge, generator)], 1)
    capacity = min(capacity, int(_UNITS_PER_ROOT_ROW * math.sqrt(len(points))))
    _solve(
        network, directions, scaled, scaled.targets if final_targets is None else final_targets / scale, capacity, ridge
    )
    network.weights, network.linear = network.weights * scale, network.linear * scale


def nudge(network: DirectionalNetwork, activations: Tensor, changes: Examples, *, damping: float) -> None:
    """Change the outputs by ``changes.targets``, as nearly as the present units allow.

    ``damping`` penalises the change of the weights, so outputs far from the examples stay as they were.
    """
    root = (changes.weights / changes.weights.sum()).sqrt()[:, None]
    features = torch.cat([activations, changes.points], 1).mul_(root)
    gram = (features.T @ features).double()
    gram.diagonal().mul_(1 + _ROUNDING).add_(damping)
    step = cholesky_solver(torch.linalg.cholesky(gram))(((changes.targets * root).T @ features).T)
    network.weights = network.weights + step[: network.n_active]
    network.linear = network.linear + step[network.n_active :]


def refit_classifier(
    network: DirectionalNetwork,
    points: Tensor,
    labels: Tensor,
    generator: torch.Generator,
    *,
    capacity: int,
    steps: int,
) -> None:
    """`refit` for a network that gives the log-odds of ``(n,)`` flags, by iteratively reweighted least squares."""
    labels = labels.to(points)[:, None]
    logits = network.in_chunks(points).clamp(-_SUREST, _SUREST)
    errors = labels - logits.sigmoid()
    curvature = (logits.sigmoid() * (-logits).sigmoid()).maximum(errors.abs() / _LONGEST_STEP)
    working = Examples(points, logits + errors / curvature, curvature[:, 0])
    refit(network, working, generator, capacity=capacity, ridge=_PRIOR / float(curvature.sum()), steps=steps)

    features = torch.cat([bump(points @ network.directions), points], 1).double()
    weights, lengths = torch.cat([network.weights, network.linear]).double(), features.new_tensor(_STEP_LENGTHS)
    for _ in range(_NEWTON_STEPS):
        chances = (features @ weights).sigmoid()
        hessian = (features * (chances * (1 - chances))).T @ features
        hessian.diagonal().add_(_PRIOR)
        trials = weights + torch.linalg.solve(hessian, features.T @ (labels - chances) - _PRIOR * weights) * lengths
        losses = softplus(features @ trials * (1 - 2 * labels)).sum(0) + _PRIOR / 2 * trials.square().sum(0)
        weights = trials[:, losses.argmin(), None]
    network.weights, network.linear = weights[: network.n_active].to(points), weights[network.n_active :].to(points)


def _turn(network: DirectionalNetwork, examples: Examples, steps: int, generator: torch.Generator) -> None:
    """Adam on the squared error. All parameters lie in one vector, because a step's cost is mostly its calls."""
    parts = network.directions, network.weights, network.linear
    parameters = torch.cat([part.flatten() for part in parts])
    descent, momentum, power = parameters.new_zeros(3, len(parameters))
    rates = torch.full_like(parameters, _WEIGHT_RATE)
    rates[: parts[0].numel()] = _TURN_RATE / math.sqrt(len(parts[0]))

    def views(vector: Tensor) -> list[Tensor]:
        return list(map(Tensor.view_as, vector.split([part.numel() for part in parts]), parts))

    directions, weights, linear = views(parameters)
    for_directions, for_weights, for_linear = views(descent)
    batches = (column.split(_BATCH_ROWS) for column in examples.draw(steps * _BATCH_ROWS, generator))
    for step, (points, targets) in enumerate(zip(*batches, strict=True)):
        offsets = points @ directions
        activations = bump(offsets)
        errors = torch.addmm(targets, activations, weights, alpha=-1).addmm_(points, linear, alpha=-1)
        torch.mm(activations.T, errors, out=for_weights)
        torch.mm(points.T, errors, out=for_linear)
        torch.mm(points.T, offsets.mul_(activations).mul_(errors @ -weights.T), out=for_directions)
        momentum.lerp_(descent, 0.15)
        power.lerp_(descent.square(), max(1 / (step + 1), 0.05))
        pace = min(1, (step + 1) / _WARM_UP, 2 * (1 - step / steps))
        parameters.addcmul_(momentum * rates, (power + 1e-12).rsqrt_(), value=pace)
    network.directions, network.weights, network.linear = directions, weights, linear


def _best_candidates(
    network: DirectionalNetwork, examples: Examples, ridge: float, generator: torch.Generator
) -> Tensor:
    """The directions of the new units that best explain the errors.

    A candidate is centred on a point with a large error, and points at another point, so it follows the data's own
    correlations. Random factors on its coordinates bring some candidates close to an axis.
    """
    points, targets = examples.draw(min(len(examples.points), _SCORING_ROWS), generator)
    errors, free = targets - network(points), points[:, :-1]
    centers = free[draw_by_error(errors.norm(dim=1), _CANDIDATES, generator).to(points.device)]
    others = free[torch.randint(len(points), (_CANDIDATES,), generator=generator).to(points.device)]
    unevenness, sharpness = torch.rand(2, _CANDIDATES, 1, generator=generator).to(points)
    factors = (2 * unevenness * torch.randn(centers.shape, generator=generator).to(points)).exp()
    slopes = (centers - others) * factors
    spreads = (slopes @ free.T).std(1, correction=0, keepdim=True)
    slopes *= _BLUNTEST * (_SHARPEST / _BLUNTEST) ** sharpness / spreads.where(spreads > 1e-3, math.inf)
    candidates = torch.cat([slopes, -(slopes * centers).sum(1, keepdim=True)], 1).T
    present, penalty = torch.cat([bump(points @ network.directions), points], 1), ridge * len(points)
    count = _GROWTH if network.n_active else _FIRST_GROWTH
    chosen = select_units(bump(points @ candidates), present, errors, count, ridge=penalty, present_ridge=penalty)
    return candidates[:, chosen]


def _solve(
    network: DirectionalNetwork, directions: Tensor, examples: Examples, final: Tensor, capacity: int, ridge: float
) -> None:
    """Give the network the ``capacity`` units that fit the targets best, and the weights that fit ``final``."""
    points, targets, weights = examples
    (n, d), k = points.shape, directions.shape[1]
    targets = torch.cat([targets, final], 1)
    level = weights @ targets / n
    # Wide units are nearly constant, and float32 would lose their variation unless they were centred.
    means = torch.cat([bump(points[:: 1 + n // CHUNK_ROWS] @ directions).mean(0), points.new_zeros(d)])
    sums = points.new_zeros(k + d, k + d + targets.shape[1], dtype=torch.float64)
    for chunk, target, root in zip(
        *(x.split(CHUNK_ROWS) for x in (points, targets - level, weights.sqrt())), strict=True
    ):
        columns = torch.cat([bump(chunk @ directions), chunk, target], 1)
        columns[:, : k + d] -= means
        columns *= root[:, None]
        sums += columns[:, : k + d].T @ columns
    gram, choosing, solving = sums.split([k + d, final.shape[1], final.shape[1]], 1)
    gram.diagonal()[:-1].mul_(1 + _ROUNDING).add_(ridge * n)
    kept = torch.arange(k + d, device=points.device)
    if k > capacity:
        solution = cholesky_solver(torch.linalg.cholesky(gram))(choosing)
        kept = kept[~eliminate(gram, solution, at_least=k - capacity, spared=kept >= k)[0]]
    solution = cholesky_solver(torch.linalg.cholesky(gram[kept][:, kept]))(solving[kept]).to(points)
    solution = solution.contiguous()  # as a loaded network is, or the two would round differently
    solution[-1] += level[final.shape[1] :] - means[kept] @ solution
    network.directions, network.weights, network.linear = directions[:, kept[:-d]], solution[:-d], solution[-d:]
