"""Two continuous tasks with true values from dynamic programming on a fine grid."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from scipy.interpolate import RegularGridInterpolator
from torch import Tensor

from torchvfa.data import FiniteModel
from torchvfa.envs import Domain, PuddleWorld

Values = Callable[[Tensor], np.ndarray]


class Regulator(Domain):
    """x′ = 0.9x + 0.3u + N(0, 0.2²), at a cost of x² + 0.1u², for five u from −1 to 1. Starts are uniform in ±2."""

    noise, controls = 0.2, np.linspace(-1, 1, 5)

    def __init__(self) -> None:
        super().__init__([-np.inf], [np.inf], len(self.controls))

    @staticmethod
    def mean_step(x: Any, u: Any) -> tuple[Any, Any]:
        return 0.9 * x + 0.3 * u, -(x**2) - 0.1 * u**2

    def _start(self) -> float:
        return self.np_random.uniform(-2, 2)

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        mean, reward = self.mean_step(state[0], self.controls[action])
        return [self.np_random.normal(mean, self.noise)], float(reward), False


def gaussian_moves(mean: np.ndarray, grid: np.ndarray, deviation: float) -> np.ndarray:
    """The chance of landing nearest to each point of ``grid``, along a new last axis."""
    below = torch.special.ndtr(torch.from_numpy((grid[1:] + grid[:-1]) / 2 - mean[..., None]) / deviation)
    return np.diff(below.numpy(), prepend=0, append=1)


@functools.cache
def regulator_values(gamma: float) -> Values:
    grid = np.linspace(-5, 5, 401)
    mean, reward = Regulator.mean_step(grid[:, None], Regulator.controls)
    values = FiniteModel(gaussian_moves(mean, grid, Regulator.noise), reward).optimal_values(gamma=gamma)
    return lambda state: np.interp(state[:, 0], grid, values)


@functools.cache
def puddle_values(gamma: float, *, uniform: bool = False) -> Values:
    """The optimal values, or those of the ``uniform`` policy."""
    grid, env = np.linspace(0, 1, 101), PuddleWorld(noise=0)
    landings = np.array([[env._advance([x + 0.05, y], 0)[1:] for y in grid] for x in grid])
    reward, goes_on, values = landings[..., 0], 1 - landings[..., 1], np.zeros((len(grid), len(grid)))
    back, stay, forth = (gaussian_moves(grid + move, grid, PuddleWorld().noise) for move in (-0.05, 0, 0.05))
    # The optimal policy needs half of these sweeps to reach the goal. The uniform one needs ten horizons.
    for _ in range(round(10 / (1 - gamma)) if uniform else 100):
        after = reward + gamma * goes_on * values
        q = [x @ after @ y.T for x, y in ((back, stay), (forth, stay), (stay, back), (stay, forth))]
        values = np.mean(q, 0) if uniform else np.max(q, 0)
    return RegularGridInterpolator((grid, grid), values)


gym.register("Regulator-v0", Regulator, max_episode_steps=50)
TRUE_VALUES = {"Regulator-v0": regulator_values, "torchvfa/PuddleWorld-v0": puddle_values}
