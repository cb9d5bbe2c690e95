"""Swinging up a pendulum whose motor is too weak to lift it directly."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Policy
from torchvfa.data.policies import action_probabilities
from torchvfa.serialization import Serializable

MAX_SPEED = 10.0
EPISODE_STEPS = 40


def _advance(angle: Any, speed: Any, action: Any) -> tuple[Any, Any, Any]:
    """One step of the dynamics, on NumPy scalars or arrays: the next angle and speed, and the reward."""
    for _ in range(2):
        speed = speed + 0.05 * (-0.01 * speed + 9.8 * np.sin(angle) + 5.0 * (action - 1))
        speed = np.minimum(np.maximum(speed, -MAX_SPEED), MAX_SPEED)
        angle = angle + 0.05 * speed
    return (angle + math.pi) % math.tau - math.pi, speed, np.cos(angle)


class SwingUp(gym.Env):
    """``torchvfa/SwingUp-v0``: swing a pendulum up and balance it.

    The observation is (θ, θ̇), with θ in [−π, π) and 0 upright. Actions 0, 1 and 2 are torques −5, 0 and 5, held for
    0.1 s. The reward is cos θ after the step. Episodes start at any angle with θ̇ in [−3, 3], or at
    ``options={"state": (θ, θ̇)}``, and are truncated after 40 steps.
    """

    def __init__(self) -> None:
        high = np.array([math.pi, MAX_SPEED])
        self.observation_space = gym.spaces.Box(-high, high, dtype=np.float64)
        self.action_space = gym.spaces.Discrete(3)
        self.state = np.zeros(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        start = (options or {}).get("state", self.np_random.uniform([-math.pi, -3], [math.pi, 3]))
        self.state = np.array(start, dtype=np.float64)
        return self.state.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if action not in (0, 1, 2):
            raise ValueError(f"action must be 0, 1 or 2, got {action!r}.")
        angle, speed, reward = _advance(self.state[0], self.state[1], int(action))
        self.state = np.array([angle, speed])
        return self.state.copy(), float(reward), False, False, {}


class SwingUpModel(Serializable):
    """The exact model of `SwingUp`: ``(states, actions) -> (next_states, rewards, terminated)``."""

    def __call__(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        angle, speed = state.numpy(force=True).T
        angle, speed, reward = _advance(angle, speed, action.numpy(force=True))
        next_state, reward = (torch.from_numpy(array).to(state) for array in (np.stack([angle, speed], 1), reward))
        return next_state, reward, torch.zeros_like(reward, dtype=torch.bool)


class SwingUpSymmetry(Serializable):
    """The mirror image of a `SwingUp` state, which has the same value. ``actions`` gives each action's mirror image."""

    actions = (2, 1, 0)

    def __call__(self, state: Tensor) -> Tensor:
        return -state


def swing_up_score(policy: Policy) -> float:
    """The mean return of a deterministic policy from 40 evenly spaced angles at rest. The optimum is 26.4."""
    angles = torch.arange(40, dtype=torch.float64) * math.tau / 40 - math.pi
    state, total = torch.stack([angles, torch.zeros_like(angles)], 1), 0.0
    for _ in range(EPISODE_STEPS):
        state, reward, _ = SwingUpModel()(state, action_probabilities(policy, state, 3).argmax(1))
        total += float(reward.mean())
    return total
