"""Where an equi-gradient descent ends. The rule plays the part of a step size."""

import math

from torch import Tensor

from torchvfa.solvers.path import StopRule

STOP_RULES = ("fitted", "residual")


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
