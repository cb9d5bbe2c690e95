"""Two rooms joined by a door. The value jumps across the wall, which a kernel reaches straight through."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torchvfa.inputs import as_matrix

SIZE = np.array([2.0, 1.0])
WALL, DOOR = 1.0, 0.7
GOAL = (1.6, 0.4)
MOVES = 0.1 * np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
MOVE_NOISE, REWARD_NOISE = 0.03, 0.2


def _advance(state: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Where ``(..., 2)`` shifts lead. A wall cancels the part of a move that would cross it."""
    target = state + shift
    blocked = (target < 0) | (target > SIZE)
    crosses = (state[..., 0] < WALL) != (target[..., 0] < WALL)
    blocked[..., 0] |= crosses & (state[..., 1] + target[..., 1] < 2 * DOOR)
    return np.where(blocked, state, target)


def _mean_reward(state: np.ndarray) -> np.ndarray:
    return ((state[..., 0] > GOAL[0]) & (state[..., 1] < GOAL[1])).astype(np.float64)


class TwoRooms(gym.Env):
    """``torchvfa/TwoRooms-v0``, after Mahadevan & Maggioni (2006) and Taylor & Parr (2009), with its own parameters.

    The observation is (x, y) in [0, 2] × [0, 1]. A wall at x = 1 has a door above y = 0.7. Actions 0 to 3 move 0.1 up,
    right, down and left, with Gaussian noise of deviation 0.03 in each coordinate. A step from the corner x > 1.6,
    y < 0.4 pays 1, and every reward has Gaussian noise of deviation 0.2. Episodes start anywhere, or at
    ``options={"state": (x, y)}``, and never terminate.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(np.zeros(2), SIZE, dtype=np.float64)
        self.action_space = gym.spaces.Discrete(len(MOVES))
        self.state = np.zeros(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = np.array((options or {}).get("state", self.np_random.uniform(0, SIZE)), dtype=np.float64)
        return self.state.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if action not in range(len(MOVES)):
            raise ValueError(f"action must be 0, 1, 2 or 3, got {action!r}.")
        reward = _mean_reward(self.state) + self.np_random.normal(0, REWARD_NOISE)
        self.state = _advance(self.state, MOVES[int(action)] + self.np_random.normal(0, MOVE_NOISE, 2))
        return self.state.copy(), float(reward), False, False, {}


def two_rooms_policy(state: Any) -> Tensor:
    """A direct way to the goal from ``(n, 2)`` states: up to the door, right, then down."""
    x, y = as_matrix("state", state, columns=2).T
    return torch.where(x < WALL, (y > DOOR + 0.1).long(), 1 + (x > GOAL[0] + 0.1).long())


def two_rooms_model(state: Any, action: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The expected rewards of ``(n, 2)`` states and ``(n,)`` actions, and 64 equally likely successors of each.

    Returns:
        ``(n, 64, 2)`` next states, ``(n,)`` rewards and ``(n,)`` termination flags.
    """
    start = as_matrix("state", state, columns=2, dtype=torch.float64)
    here, move = start.numpy(force=True), MOVES[torch.as_tensor(action).numpy(force=True)]
    next_state = torch.from_numpy(_advance(here[:, None], move[:, None] + _noise_grid())).to(start)
    return next_state, torch.from_numpy(_mean_reward(here)).to(start), start.new_zeros(len(start), dtype=torch.bool)


@functools.cache
def _noise_grid() -> np.ndarray:
    """8 × 8 quantiles of the noise in a move, scaled to its variance."""
    quantiles = torch.special.ndtri((torch.arange(8, dtype=torch.float64) + 0.5) / 8)
    quantiles *= MOVE_NOISE / quantiles.std(correction=0)
    return torch.cartesian_prod(quantiles, quantiles).numpy()
