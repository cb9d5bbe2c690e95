"""Puddle world: crossing a square while avoiding two costly regions."""

import math

import numpy as np

from torchvfa.envs.base import Domain
from torchvfa.inputs import check_number

_MOVES = ((-0.05, 0.0), (0.05, 0.0), (0.0, -0.05), (0.0, 0.05))
_PUDDLES = ((0.1, 0.45, 0.75, 0.75), (0.45, 0.45, 0.4, 0.8))  # each centre line's range in x, and in y
_RADIUS, _GOAL = 0.1, 1.9


class PuddleWorld(Domain):
    """``torchvfa/PuddleWorld-v0`` (Boyan & Moore, 1995; Sutton, 1996).

    Actions 0 to 3 move 0.05 left, right, down and up in the unit square. A step costs 1, plus 400 times its distance
    inside the edge of a puddle, if it lands in one. Episodes start anywhere outside the goal, and end at x + y ≥ 1.9.

    Args:
        noise: The standard deviation of the Gaussian noise on a move, in x and in y.
    """

    def __init__(self, noise: float = 0.01) -> None:
        super().__init__([0, 0], [1, 1], len(_MOVES))
        self.noise = check_number("noise", noise, 0)

    def _start(self) -> np.ndarray:
        while (state := self.np_random.random(2)).sum() >= _GOAL:
            pass
        return state

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        x, y = (
            min(max(place + move + self.noise * self.np_random.standard_normal(), 0.0), 1.0)
            for place, move in zip(state, _MOVES[action], strict=True)
        )
        distance = min(
            math.hypot(max(left - x, 0, x - right), max(bottom - y, 0, y - top))
            for left, right, bottom, top in _PUDDLES
        )
        return [x, y], -1 - 400 * max(_RADIUS - distance, 0.0), x + y >= _GOAL
