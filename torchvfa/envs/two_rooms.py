"""Two rooms joined by a door. The value function is discontinuous at the wall, which a smooth kernel cannot see."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Policy, action_probabilities
from torchvfa.envs.base import Domain
from torchvfa.inputs import as_matrix, check_number

SIZE = np.array([2.0, 1.0])
WALL, DOOR = 1.0, 0.7
GOAL = (1.6, 0.4)
MOVES = 0.1 * np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
MOVE_NOISE, REWARD_NOISE = 0.03, 0.2


def _move(state: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Where ``(..., 2)`` shifts lead. A wall cancels the part of a move that would cross it."""
    target = state + shift
    blocked = (target < 0) | (target > SIZE)
    crosses = (state[..., 0] < WALL) != (target[..., 0] < WALL)
    blocked[..., 0] |= crosses & (state[..., 1] + target[..., 1] < 2 * DOOR)
    return np.where(blocked, state, target)


def _mean_reward(state: np.ndarray) -> np.ndarray:
    return ((state[..., 0] > GOAL[0]) & (state[..., 1] < GOAL[1])).astype(np.float64)


class TwoRooms(Domain):
    """``torchvfa/TwoRooms-v0``, after Mahadevan & Maggioni (2006) and Taylor & Parr (2009), with its own parameters.

    The observation is (x, y) in [0, 2] × [0, 1]. A wall at x = 1 has a door above y = 0.7. Actions 0 to 3 move 0.1 up,
    right, down and left, with Gaussian noise of standard deviation 0.03 in x and y. A step from the corner x > 1.6,
    y < 0.4 earns 1, and every reward has Gaussian noise of standard deviation 0.2. Episodes start anywhere, or at
    ``options={"state": (x, y)}``, and never terminate.
    """

    def __init__(self) -> None:
        super().__init__(np.zeros(2), SIZE, len(MOVES))

    def _start(self) -> np.ndarray:
        return self.np_random.uniform(0, SIZE)

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        here, noise = np.array(state), self.np_random.normal(0, (MOVE_NOISE, MOVE_NOISE, REWARD_NOISE))
        return _move(here, MOVES[action] + noise[:2]).tolist(), float(_mean_reward(here) + noise[2]), False


def two_rooms_policy(state: Any) -> Tensor:
    """A policy that heads straight for the goal from ``(n, 2)`` states: up to the door, right, then down."""
    x, y = as_matrix("state", state, columns=2).T
    return torch.where(x < WALL, (y > DOOR + 0.1).long(), 1 + (x > GOAL[0] + 0.1).long())


def two_rooms_model(state: Any, action: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The expected rewards of ``(n, 2)`` states and ``(n,)`` actions, and 64 equally likely next states for each.

    Returns:
        ``(n, 64, 2)`` next states, ``(n,)`` rewards and ``(n,)`` termination flags.
    """
    start = as_matrix("state", state, columns=2, dtype=torch.float64)
    here, move = start.numpy(force=True), MOVES[torch.as_tensor(action).numpy(force=True)]
    next_state = torch.from_numpy(_move(here[:, None], move[:, None] + _noise_grid())).to(start)
    return next_state, torch.from_numpy(_mean_reward(here)).to(start), start.new_zeros(len(start), dtype=torch.bool)


def two_rooms_values(policy: Policy, *, gamma: float) -> tuple[Tensor, Tensor]:
    """The centres of a 100 × 50 grid of cells and the policy's values there, by dynamic programming on the cells."""
    cells = torch.tensor([100, 50])
    scale = cells / torch.from_numpy(SIZE)
    state = (torch.cartesian_prod(*map(torch.arange, cells.tolist())) + 0.5) / scale
    probs = action_probabilities(policy, state, len(MOVES))
    row, action = probs.nonzero().T
    next_state, reward, _ = two_rooms_model(state[row], action)
    column, line = (next_state * scale).long().minimum(cells - 1).unbind(2)
    successor, values = column * cells[1] + line, state.new_zeros(len(state))
    for _ in range(math.ceil(14 / (1 - check_number("gamma", gamma, 0, 0.999)))):
        backups = probs[row, action] * (reward + gamma * values[successor].mean(1))
        values = torch.zeros_like(values).index_add_(0, row, backups)
    return state, values


@functools.cache
def _noise_grid() -> np.ndarray:
    """8 × 8 quantiles of the noise in a move, scaled to its variance."""
    quantiles = torch.special.ndtri((torch.arange(8, dtype=torch.float64) + 0.5) / 8)
    quantiles *= MOVE_NOISE / quantiles.std(correction=0)
    return torch.cartesian_prod(quantiles, quantiles).numpy()
