"""The base class of most domains, with a state that can be set and Discrete actions."""

from typing import Any

import gymnasium as gym
import numpy as np


class Domain(gym.Env):
    """An environment whose observation is its whole state, which ``reset(options={"state": ...})`` sets.

    A subclass implements `_start` and `_advance`, and draws its random numbers from ``np_random``.

    Args:
        low, high: The bounds of a state.
        n_actions: The number of actions.
    """

    def __init__(self, low: Any, high: Any, n_actions: int) -> None:
        self.observation_space = gym.spaces.Box(np.array(low, float), np.array(high, float), dtype=np.float64)
        self.action_space = gym.spaces.Discrete(n_actions)
        self.state = np.array(low, float)
        self._actions = range(n_actions)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        state = np.array(options["state"] if options and "state" in options else self._start(), float).reshape(-1)
        if state not in self.observation_space:
            raise ValueError(f"state must lie in {self.observation_space}, got {state}.")
        self.state = state
        return state.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if action not in self._actions:
            raise ValueError(f"action must be a whole number from 0 to {self._actions[-1]}, got {action!r}.")
        state, reward, terminated = self._advance(self.state.tolist(), int(action))
        self.state = np.array(state, float)
        return self.state.copy(), reward, terminated, False, {}

    def _start(self) -> Any:
        """A start state."""
        raise NotImplementedError

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        """The next state, the reward, and whether the episode has terminated."""
        raise NotImplementedError

    def _draw(self, cumulative: np.ndarray) -> int:
        """An index drawn from cumulative probabilities."""
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], side="right"))
