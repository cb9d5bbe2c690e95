"""Making units ignore the state variables that are only noise.

Once many units depend on such a variable, their errors cancel each other, and no single unit gains by ignoring it. So
the variable is removed from all of them at once.
"""

import math

import torch
from torch import Tensor

from torchvfa.adapt.units import Units
from torchvfa.methods.adaptive.action_ridge import action_grams

_CHANCE = 5.0  # standard errors of a correlation
_RIDGE = 0.1  # in transitions at a unit's centre, as when units are chosen
_ALLOWANCE = 2.0  # a centre and a width for each unit, each of which explains 1/n of the error by chance


def unpredictable(points: Tensor, successors: Tensor) -> Tensor:
    """The indices of the varying state variables whose next value is correlated with no present one."""
    before, after = (torch.nn.functional.normalize(side - side.mean(0), dim=0).float() for side in (points, successors))
    weak = (before.T @ after).abs().amax(0) < _CHANCE / math.sqrt(len(points))
    return (weak & after.any(0)).nonzero()[:, 0]


def without_noise(units: Units, suspects: Tensor, points: Tensor, taken: Tensor, target: Tensor, n: int) -> Units:
    """The units, ignoring the ``suspects`` that explain no more of ``target`` than chance would on ``n`` transitions.

    Args:
        points, taken, target: A sample of the transitions, with ``taken`` as in `Returns`.
    """

    def error(trial: Units) -> float:
        phi = trial.features(points)
        grams, moments = action_grams(phi, taken.argmax(0), len(taken)), (taken * target).double() @ phi.double()
        grams.diagonal(0, 1, 2).add_(_RIDGE)
        explained = torch.linalg.solve_triangular(torch.linalg.cholesky(grams), moments[..., None], upper=False)
        return float(target.double().square().sum() - explained.square().sum())

    if not len(suspects) or not len(units.centers):
        return units
    least, groups = error(units), [suspects]
    while groups:
        group = groups.pop()
        trial = Units(units.centers, units.inverse_widths.index_fill(1, group, 0))
        if (found := error(trial)) <= least * (1 + _ALLOWANCE * len(units.centers) / n):
            units, least = trial, found
        elif len(group) > 1:
            groups += group.chunk(2)
    return units
