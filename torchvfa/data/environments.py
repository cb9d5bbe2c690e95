"""Single and vector Gymnasium environments behind one interface that never steps across an episode's end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from torchvfa.data.spaces import Spaces

Environment = str | gym.Env | VectorEnv
PerCopy = Sequence[Any] | np.ndarray


class Steps(NamedTuple):
    """What a driver logs, as ``(steps, copies, ...)`` arrays. A copy that only reset in some step is not ``live``."""

    state: np.ndarray
    next_state: np.ndarray
    action: np.ndarray
    chance: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    live: np.ndarray

    @classmethod
    def of(cls, log: list[Any], copies: int) -> "Steps":
        """From the fields of each step in turn. The log is flat, because tuples would busy the garbage collector."""
        size = len(cls._fields)
        states = (np.array(log[i::size]).reshape(len(log) // size, copies, -1) for i in range(2))
        types = (np.int64, np.float64, np.float64, bool, bool, bool)
        return cls(*states, *(np.array(log[i::size], kind).reshape(-1, copies) for i, kind in enumerate(types, 2)))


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

    def step(self, actions: PerCopy, chances: PerCopy, log: list[Any]) -> tuple[int, Sequence[int]]:
        """Take one action for each copy, and log it for `Steps`. Returns how many copies moved, and which ended."""
        observation, reward, terminated, truncated, _ = self.env.step(self._decode(action := actions[0]))
        self._actions.append(action)
        state, ended = self.spaces.encode(observation), terminated or truncated
        log += self.states[0], state, action, chances[0], float(reward), terminated, truncated, True
        self.states = [self._reset() if ended else state]
        return 1, (0,) if ended else ()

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
            self.step([action], [1], [])
        return True


class VectorDriver:
    """The same interface over a vector environment, in any of its three autoreset modes."""

    def __init__(self, env: VectorEnv, spaces: Spaces, seed: int | None) -> None:
        self.env, self.spaces = env, spaces
        # Sync and async environments write their mode to metadata that instances can share, so ask the instance first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._all_actions = _all_actions(spaces).astype(env.single_action_space.dtype)
        self._live = np.ones(env.num_envs, dtype=bool)
        self.states = self._encode(env.reset(seed=seed)[0])

    def _encode(self, observations: Any) -> np.ndarray:
        if isinstance(self.env.single_observation_space, gym.spaces.Box):
            return np.array(observations).reshape(self.env.num_envs, -1)
        return np.array(list(map(self.spaces.encode, iterate(self.env.observation_space, observations))))

    def step(self, actions: PerCopy, chances: PerCopy, log: list[Any]) -> tuple[int, Sequence[int]]:
        """As for one environment."""
        observations, rewards, terminated, truncated, info = self.env.step(self._all_actions.take(actions, 0))
        before, live, ended = self.states, self._live, np.logical_or(terminated, truncated)
        self.states = reached = self._encode(observations)
        finished = ended.nonzero()[0].tolist()
        if self._mode is AutoresetMode.NEXT_STEP:
            self._live = ~ended
        elif finished and self._mode is AutoresetMode.SAME_STEP:
            reached = reached.copy()
            reached[finished] = [self.spaces.encode(info["final_obs"][copy]) for copy in finished]
        elif finished:
            self.states = self._encode(self.env.reset(options={"reset_mask": ended})[0])
        log += before, reached, actions, chances, rewards.copy(), terminated.copy(), truncated.copy(), live
        return int(np.count_nonzero(live)), finished

    def position(self) -> dict[str, Any]:
        """Nothing: the copies of a vector environment cannot be replayed one by one."""
        return {}

    def replay(self, position: dict[str, Any]) -> bool:
        """Keep the fresh episodes."""
        return False
