"""Irrelevant state variables, which a method that selects its features should learn to ignore."""

from typing import Any

import gymnasium as gym
import numpy as np

from torchvfa.data.environments import make_env
from torchvfa.inputs import check_count, check_number


class NoiseCoordinates(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Flattens the observation, and appends variables of Gaussian noise that are independent at each step.

    Args:
        env: A single environment, or its id.
        count: The number of variables to add.
        scale: Their standard deviation.
    """

    def __init__(self, env: gym.Env | str, count: int, scale: float = 1.0) -> None:
        self.count, self.scale = check_count("count", count, 0), check_number("scale", scale, 0)
        gym.utils.RecordConstructorArgs.__init__(self, count=count, scale=scale)
        made = make_env(env)
        if not isinstance(made, gym.Env):
            raise TypeError("env must be an id or a single environment, got a vector environment.")
        super().__init__(made)
        flat: Any = gym.spaces.flatten_space(made.observation_space)
        infinite = np.full(self.count, np.inf)
        self.observation_space = gym.spaces.Box(
            np.r_[flat.low, -infinite], np.r_[flat.high, infinite], dtype=np.float64
        )

    def observation(self, observation: Any) -> np.ndarray:
        flat: Any = gym.spaces.flatten(self.env.observation_space, observation)
        return np.concatenate([flat, self.np_random.normal(0, self.scale, self.count)])
