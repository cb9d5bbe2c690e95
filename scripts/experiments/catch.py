"""A small task from pixels, and a convolutional encoder for it."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

SIZE = 12


class Catch(gym.Env):
    """A paddle three pixels wide earns 1 for catching a falling ball, and −1 for missing it.

    The ball drifts sideways and bounces off the walls. The image shows its last place too, more faintly.
    """

    observation_space = gym.spaces.Box(0, 255, (1, SIZE, SIZE), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row, self.paddle = 0, SIZE // 2
        self.column, self.drift = self.np_random.integers(SIZE), self.np_random.integers(-1, 2)
        return self._fall(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = min(max(self.paddle + action - 1, 1), SIZE - 2)
        image, landed = self._fall(), self.row == SIZE - 1
        return image, landed * (1.0 if abs(self.column - self.paddle) <= 1 else -1.0), landed, False, {}

    def _fall(self) -> np.ndarray:
        image = np.zeros((1, SIZE, SIZE), np.uint8)
        image[0, self.row, self.column] = 128
        if not 0 <= self.column + self.drift < SIZE:
            self.drift = -self.drift
        self.row, self.column = self.row + 1, self.column + self.drift
        image[0, self.row, self.column] = image[0, -1, self.paddle - 1 : self.paddle + 2] = 255
        return image


def encoder(outputs: int) -> nn.Sequential:
    """One convolution and two dense layers."""
    convolution = [nn.Conv2d(1, 8, 4, stride=2), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*convolution, nn.Linear(8 * (SIZE // 2 - 1) ** 2, 64), nn.ReLU(), nn.Linear(64, outputs))


class PlainCNN(BaseFeaturesExtractor):
    """The encoder with ReLU features in place of Gaussian ones."""

    def __init__(self, observation_space: gym.Space) -> None:
        super().__init__(observation_space, 64)
        self.layers = encoder(64).append(nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations)


gym.register("Catch-v0", Catch, max_episode_steps=SIZE, reward_threshold=0.9)
