"""Single and vector Gymnasium environments behind one interface that never steps across an episode's end."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from torchvfa.data.spaces import Spaces

Environment = str | gym.Env | VectorEnv
Outcome = tuple[np.ndarray, float, bool, bool]  # next state, reward, terminated, truncated


def make_env(env: Environment | EnvSpec, **options: Any) -> gym.Env | VectorEnv:
    """Make an environment from its id, which may be ``module:Name-v0``. An environment is returned as it is."""
    if isinstance(env, gym.Env | VectorEnv):
        return env
    if not isinstance(env, str | EnvSpec):
        raise TypeError(f"env must be an id, a gymnasium.Env or a VectorEnv, got {type(env).__name__}.")
    try:
        return gym.make(env, **options)
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"env must be the id of an installed Gymnasium environment, got {env!r}: {error}") from None


def env_spaces(env: gym.Env | VectorEnv, grid_points: int | None = None) -> Spaces:
    """The spaces of one copy of ``env``."""
    if isinstance(env, VectorEnv):
        return Spaces.from_gymnasium(env.single_observation_space, env.single_action_space, grid_points=grid_points)
    return Spaces.from_gymnasium(env.observation_space, env.action_space, grid_points=grid_points)


def _all_actions(spaces: Spaces) -> np.ndarray:
    return np.array([spaces.decode(index) for index in range(spaces.n_actions or 0)])


class SingleDriver:
    """Steps one environment with action indices. ``states`` holds its current flat state."""

    def __init__(self, env: gym.Env, spaces: Spaces, seed: int | None) -> None:
        self.env, self.spaces = env, spaces
        self._seed = seed
        self._decode = spaces.decode if spaces.action_grid is not None else _all_actions(spaces).tolist().__getitem__
        self.states = [self._reset()]

    def _reset(self) -> np.ndarray:
        # How the episode began and what was done since is enough to replay it.
        self._start = self.env.np_random.bit_generator.state if self._seed is None else self._seed
        self._actions: list[int] = []
        observation, self._seed = self.env.reset(seed=self._seed)[0], None
        return self.spaces.encode(observation)

    def step(self, actions: Sequence[int]) -> Sequence[Outcome | None]:
        """Take one action for each copy. The outcome is None for a copy that only reset."""
        observation, reward, terminated, truncated, _ = self.env.step(self._decode(actions[0]))
        self._actions.append(actions[0])
        state = self.spaces.encode(observation)
        self.states = [self._reset() if terminated or truncated else state]
        return ((state, float(reward), terminated, truncated),)

    def position(self) -> dict[str, Any]:
        """Plain data from which `replay` returns to the present state."""
        return {"start": self._start, "actions": list(self._actions)}

    def replay(self, position: dict[str, Any]) -> bool:
        """Return to a saved position, if all randomness comes from ``env.np_random``. Says whether it tried."""
        if not position:
            return False
        if isinstance(position["start"], int):
            self._seed = position["start"]
        else:
            self.env.np_random.bit_generator.state = position["start"]
        self.states = [self._reset()]
        for action in position["actions"]:
            self.step([action])
        return True


class VectorDriver:
    """The same interface over a vector environment, in any of its three autoreset modes."""

    def __init__(self, env: VectorEnv, spaces: Spaces, seed: int | None) -> None:
        self.env, self.spaces = env, spaces
        # Sync and async environments write their mode to metadata that instances can share, so ask the instance first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._all_actions = _all_actions(spaces).astype(env.single_action_space.dtype)
        self._resetting = np.zeros(env.num_envs, dtype=bool)
        self.states = self._encode(env.reset(seed=seed)[0])

    def _encode(self, observations: Any) -> list[np.ndarray]:
        if isinstance(self.env.single_observation_space, gym.spaces.Box):
            return list(np.array(observations).reshape(self.env.num_envs, -1))
        return [self.spaces.encode(observation) for observation in iterate(self.env.observation_space, observations)]

    def step(self, actions: Sequence[int]) -> Sequence[Outcome | None]:
        """Take one action for each copy. The outcome is None for a copy that only reset."""
        observations, rewards, terminated, truncated, info = self.env.step(self._all_actions.take(actions, 0))
        self.states = self._encode(observations)
        reached, ended, skipped = list(self.states), terminated | truncated, self._resetting
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode is AutoresetMode.SAME_STEP:
            for copy in np.flatnonzero(ended):
                reached[copy] = self.spaces.encode(info["final_obs"][copy])
        elif ended.any():
            self.states = self._encode(self.env.reset(options={"reset_mask": ended})[0])
        outcomes = zip(reached, rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        return [None if skip else outcome for skip, outcome in zip(skipped.tolist(), outcomes, strict=True)]

    def position(self) -> dict[str, Any]:
        """Nothing: the copies of a vector environment cannot be replayed one by one."""
        return {}

    def replay(self, position: dict[str, Any]) -> bool:
        """Keep the fresh episodes."""
        return False
