"""When equi-gradient TD(λ) stops: within one descent, where the rule acts as a step size, and within a fit."""

import math

from torch import Tensor

from torchvfa.linalg import root_mean_square
from torchvfa.solvers.path import StopRule

STOP_RULES = ("fitted", "residual")
_DRIFT = 0.1  # of the values' size. If they approach their limit geometrically, they are then within about 1% of it


def stop_rule(kind: str, ratio: float, features: Tensor, target: Tensor) -> StopRule:
    """Stop where ‖ŷ‖² rises to ratio·‖y‖² (``fitted``), or where ‖y − ŷ‖² falls to it (``residual``)."""
    level = ratio * float(target @ target)
    offset, sign = (0 * target, 1) if kind == "fitted" else (target, -1)

    def share(start: Tensor, end: Tensor) -> float | None:
        last = features @ end - offset
        if sign * (float(last @ last) - level) < 0:
            return None
        # Along the segment the squared norm is a·t² + 2b·t + c + level, and it crosses the level once.
        first = features @ start - offset
        step = last - first
        a, b, c = float(step @ step), float(step @ first), float(first @ first) - level
        return min(max((sign * math.sqrt(max(b * b - a * c, 0)) - b) / a, 0), 1) if a > 0 else 0.0

    return share


def has_settled(halfway: Tensor, values: Tensor, scale: float, *, ignore_mean: bool) -> bool:
    """Whether the values have stopped drifting over the second half of an iteration.

    Every descent moves them a little at random, so only two systematic changes count: a shift of their mean, and growth
    along the values themselves.

    Args:
        halfway, values: The values at the same states, after half of the iteration and now.
        scale: The size of the rewards, so that values near zero can settle too.
        ignore_mean: Whether the mean is solved for separately. It then counts neither as drift nor as size.
    """
    change, values = (values - halfway).flatten(), values.flatten()
    if ignore_mean:
        change, values = change - change.mean(), values - values.mean()
    size = root_mean_square(values)
    growth = float((change * values).mean()) / size if size else 0.0
    return max(abs(float(change.mean())), abs(growth)) <= _DRIFT * (size + scale)
