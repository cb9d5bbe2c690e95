"""Balancing a pendulum on a cart."""

import math

import numpy as np
import torch

from torchvfa.envs.base import Domain
from torchvfa.inputs import check_number
from torchvfa.nn import RBF, Concat, Constant

MAX_ANGLE, MAX_SPEED = math.pi / 2, 10.0
_GRAVITY, _MASS, _CART_MASS, _LENGTH = 9.8, 2.0, 8.0, 0.5
_SUBSTEPS, _SUBSTEP = 2, 0.05


class Balance(Domain):
    """``torchvfa/Balance-v0``: the inverted pendulum of Lagoudakis & Parr (2003), who discount it by 0.95.

    The observation is (θ, θ̇), with 0 upright; both start within ±0.2. Actions 0, 1 and 2 push the cart with −50, 0
    and 50 N for 0.1 s. Falling past the horizontal gives a reward of −1 and ends the episode. All other rewards are 0.

    Args:
        noise: Each push gets uniform noise of up to this many newtons.
    """

    def __init__(self, noise: float = 10.0) -> None:
        super().__init__([-MAX_ANGLE, -MAX_SPEED], [MAX_ANGLE, MAX_SPEED], 3)
        self.noise = check_number("noise", noise, 0)

    def _start(self) -> np.ndarray:
        return self.np_random.uniform(-0.2, 0.2, 2)

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        force = 50.0 * (action - 1) + self.noise * (2 * self.np_random.random() - 1)
        angle, speed = state
        for _ in range(_SUBSTEPS):
            angle, speed = _runge_kutta(angle, speed, force)
        fallen = abs(angle) > MAX_ANGLE
        state = [min(max(angle, -MAX_ANGLE), MAX_ANGLE), min(max(speed, -MAX_SPEED), MAX_SPEED)]
        return state, -1.0 if fallen else 0.0, fallen


class BalanceFeatures(Concat):
    """The paper's features for `Balance`: a constant, and Gaussians of width 1 on {−π/4, 0, π/4} × {−1, 0, 1}."""

    def __init__(self) -> None:
        steps = torch.tensor([-1, 0, 1], dtype=torch.float64)
        gaussians = RBF(torch.cartesian_prod(steps * math.pi / 4, steps), 1.0)
        super().__init__([Constant(2), gaussians.requires_grad_(False)])


def _runge_kutta(angle: float, speed: float, force: float) -> tuple[float, float]:
    half = _SUBSTEP / 2
    first = _acceleration(angle, speed, force)
    second = _acceleration(angle + half * speed, speed + half * first, force)
    third = _acceleration(angle + half * (speed + half * first), speed + half * second, force)
    fourth = _acceleration(angle + _SUBSTEP * (speed + half * second), speed + _SUBSTEP * third, force)
    angle += _SUBSTEP * (speed + _SUBSTEP / 6 * (first + second + third))
    return angle, speed + _SUBSTEP / 6 * (first + 2 * second + 2 * third + fourth)


def _acceleration(angle: float, speed: float, force: float) -> float:
    sin, share = math.sin(angle), math.cos(angle) / (_MASS + _CART_MASS)
    torque = _GRAVITY * sin - share * (_MASS * _LENGTH * speed * speed * sin + force)
    return torque / (_LENGTH * (4 / 3 - share * _MASS * math.cos(angle)))
