"""The noisy linear-quadratic regulator, whose best policy is known in closed form."""

from typing import Any

import gymnasium as gym
import numpy as np

from torchvfa.inputs import check_count, check_number

_RADIUS = 0.95  # the spectral radius of A: without control, a disturbance takes about twenty steps to fade
_LIMIT = 3.0  # the bound on an action: over five times the typical optimal action, so it hardly ever binds


class LinearQuadratic(gym.Env):
    """s′ = As + Ba + w, at a cost of ‖s‖² + ‖a‖² a step, where w is Gaussian. It starts from a standard normal state.

    A is a random rotation times 0.95, and B is Gaussian, so every action dimension affects every state variable.

    Args:
        states, actions: The dimensions of s and a.
        noise: The standard deviation of each entry of w.
        instance: Seeds A and B.
    """

    def __init__(self, states: int = 6, actions: int = 3, noise: float = 0.3, instance: int = 0) -> None:
        d, m = check_count("states", states), check_count("actions", actions)
        rng = np.random.default_rng(check_count("instance", instance, 0))
        self.noise = check_number("noise", noise, 0)
        self.dynamics = _RADIUS * np.linalg.qr(rng.standard_normal((d, d))).Q
        self.controls = rng.standard_normal((d, m)) / np.sqrt(d)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (d,), np.float64)
        self.action_space = gym.spaces.Box(-_LIMIT, _LIMIT, (m,), np.float64)
        self.state = np.zeros(d)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.standard_normal(len(self.state))
        return self.state.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        action = np.clip(action, -_LIMIT, _LIMIT)
        cost = self.state @ self.state + action @ action
        self.state = self.np_random.normal(self.dynamics @ self.state + self.controls @ action, self.noise)
        return self.state.copy(), -float(cost), False, False, {}

    def best_gain(self, gamma: float = 1.0) -> np.ndarray:
        """The ``(m, d)`` matrix K of the optimal unconstrained policy, a = −Ks, from the Riccati equation."""
        a, b = np.sqrt(gamma) * self.dynamics, np.sqrt(gamma) * self.controls
        curvature = np.eye(len(a))
        for _ in range(400):  # the error shrinks at least as fast as the square of the radius
            gain = np.linalg.solve(np.eye(b.shape[1]) + b.T @ curvature @ b, b.T @ curvature @ a)
            curvature = np.eye(len(a)) + a.T @ curvature @ (a - b @ gain)
        return gain
