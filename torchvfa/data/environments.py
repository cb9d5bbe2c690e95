"""Drivers that step single and vector environments through one interface, and handle their resets and masks."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from torch import nn

from torchvfa.data.actions import GridPoints
from torchvfa.data.normalizers import Normalizers, copies_have
from torchvfa.data.spaces import Spaces

Environment = str | gym.Env | VectorEnv | Callable[[], gym.Env | VectorEnv]
PerCopy = Sequence[Any] | np.ndarray


class StepLog(NamedTuple):
    """What a driver logs, as ``(steps, copies, ...)`` arrays. A copy that only reset in some step is not ``live``."""

    state: np.ndarray
    next_state: np.ndarray
    action: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    live: np.ndarray
    mask: np.ndarray | None
    next_mask: np.ndarray | None

    @classmethod
    def of(cls, log: list[Any], copies: int, *, vectors: bool) -> "StepLog":
        """Build it from a flat list of each step's fields. A list of tuples would keep the garbage collector busy."""
        size = len(cls._fields)
        steps = len(log) // size
        states = [np.array(log[i::size]).reshape(steps, copies, -1) for i in range(2)]
        action = np.array(log[2::size], np.float64 if vectors else np.int64).reshape(steps, copies, *[-1] * vectors)
        types = (np.float64, np.float64, bool, bool, bool)
        numbers = [np.array(log[i::size], kind).reshape(-1, copies) for i, kind in enumerate(types, 3)]
        masks = [None if log[i] is None else np.array(log[i::size]).reshape(steps, copies, -1) for i in (8, 9)]
        return cls._make([*states, action, *numbers, *masks])


def make_env(env: Environment | EnvSpec, **options: Any) -> gym.Env | VectorEnv:
    """Make an environment from a factory or an id, which may be ``module:Name-v0``. An instance is passed through."""
    if not isinstance(env, str | EnvSpec):
        made = env() if callable(env) and not isinstance(env, gym.Env | VectorEnv | nn.Module) else env
        if not isinstance(made, gym.Env | VectorEnv):
            raise TypeError(
                f"env must be an id, a gymnasium.Env, a VectorEnv or their factory, got {type(made).__name__}."
            )
        return made
    try:
        return gym.make(env, **options)
    except gym.error.DependencyNotInstalled as error:
        raise ValueError(f"{getattr(env, 'id', env)} needs another package. {error}") from None
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"env must be the id of an installed Gymnasium environment, got {env!r}: {error}") from None


def env_spaces(env: gym.Env | VectorEnv, grid_points: GridPoints = None) -> Spaces:
    """The spaces of one copy of ``env``."""
    if isinstance(env, VectorEnv):
        return Spaces.from_gymnasium(env.single_observation_space, env.single_action_space, grid_points=grid_points)
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise TypeError(f"env must have a Gymnasium space as its {name}, and {type(env).__name__} does not.")
    return Spaces.from_gymnasium(env.observation_space, env.action_space, grid_points=grid_points)


def checked_reset(env: gym.Env, seed: int | None) -> tuple[Any, dict[str, Any]]:
    """``env.reset``, with a clear error if it does not follow Gymnasium's API."""
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise TypeError(f"env's reset must return (observation, info), got {reprlib.repr(result)}.")
    return result[0], result[1] or {}


def checked_step(env: gym.Env, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    """``env.step``, with a clear error if it does not follow Gymnasium's API."""
    result = env.step(action)
    if result is None or len(result) != 5:
        raise TypeError(
            f"env's step must return (observation, reward, terminated, truncated, info), got {reprlib.repr(result)}."
        )
    return result


MaskReader = Callable[[dict[str, Any]], Any]
_MASK_KEY, _MASK_METHOD = "action_mask", "action_masks"  # Gymnasium's convention, and sb3-contrib's


def mask_reader(env: gym.Env, info: dict[str, Any]) -> MaskReader | None:
    """A function from a step's ``info`` to its action mask, or None if ``env`` gave no mask at its reset."""
    if _MASK_KEY in info:
        return methodcaller("get", _MASK_KEY)
    return partial(_ask_for_mask, env) if env.has_wrapper_attr(_MASK_METHOD) else None


def _ask_for_mask(env: gym.Env, _: dict[str, Any]) -> Any:
    mask = env.get_wrapper_attr(_MASK_METHOD)
    return mask() if callable(mask) else mask  # a vector environment's `call` takes either, too


def as_reward(reward: Any) -> float:
    """An environment's reward, which may be an array with one entry."""
    try:
        return float(reward)
    except (TypeError, ValueError):
        values = np.asarray(reward)
    if values.size != 1 or values.dtype.kind not in "biuf":
        raise ValueError(f"env's reward must be one number, got {reward!r}.")
    return float(values.item())


def checked_mask(spaces: Spaces, mask: Any, terminated: bool = False) -> np.ndarray:
    """An environment's mask as ``(n_actions,)`` booleans. Only at a terminal state may it be empty or missing."""
    if mask is None and not terminated:
        raise ValueError(f'env gave info["{_MASK_KEY}"] at its reset, so it must give one after every step.')
    flags = np.zeros(spaces.n_actions or 1, bool) if mask is None else spaces.actions.read_mask(mask)
    if not (terminated or flags.any()):
        raise ValueError("env's action mask has no legal action. Only a terminal state may have none.")
    return flags


def check_unmasked(info: dict[str, Any]) -> None:
    """Raise if an environment that gave no mask at its reset gives one now."""
    if _MASK_KEY in info:
        raise ValueError(f'env gave info["{_MASK_KEY}"] after a step, so it must give one at every reset too.')


class SingleDriver:
    """Steps one environment with action indices, or with flat vectors where there is no grid.

    Attributes:
        states, masks: The current state and its action mask, each in a one-item list. ``masks`` may be None.
    """

    def __init__(self, env: gym.Env, spaces: Spaces, seed: int | None) -> None:
        self.env, self.spaces = env, spaces
        self.normalizers = Normalizers(env)
        self._normalizes = bool(self.normalizers.read())
        self._seed = seed
        self._decode: Callable[[Any], Any] = spaces.actions.decode
        if isinstance(env.action_space, gym.spaces.Discrete):  # a look-up is faster
            self._decode = list(map(self._decode, range(int(env.action_space.n)))).__getitem__
        self._reset()

    def _reset(self) -> None:
        # The random state at the reset, and the actions since, are enough to replay the episode.
        self._start = _random_state(self.env.np_random) if self._seed is None else self._seed
        self._statistics = self._normalizes and self.normalizers.read()
        self._actions: list[Any] = []
        observation, info = checked_reset(self.env, self._seed)
        self._seed, self._read_mask = None, mask_reader(self.env, info)
        self.states = [self.spaces.encode(observation)]
        self.masks = self._read_mask and [checked_mask(self.spaces, self._read_mask(info))]

    def step(self, actions: PerCopy, probs: PerCopy, log: list[Any]) -> tuple[int, Sequence[int]]:
        """Take one action for each copy, and log it for `StepLog`. Returns how many copies moved, and which ended."""
        observation, reward, terminated, truncated, info = checked_step(self.env, self._decode(action := actions[0]))
        self._actions.append(action)
        state, masks = self.spaces.encode(observation), self.masks
        if self._read_mask:
            self.masks = [checked_mask(self.spaces, self._read_mask(info), terminated)]
        elif info:
            check_unmasked(info)
        try:
            reward = float(reward)  # the usual case, without the cost of a call
        except (TypeError, ValueError):
            reward = as_reward(reward)
        log += self.states[0], state, action, probs[0], reward, terminated, truncated, True, masks, self.masks
        if terminated or truncated:
            self._reset()
            return 1, (0,)
        self.states = [state]
        return 1, ()

    def position(self) -> dict[str, Any]:
        """Plain data from which `replay` returns to the current state."""
        return {"start": _as_lists(self._start), "actions": list(self._actions), "statistics": self._statistics}

    def replay(self, position: dict[str, Any]) -> bool:
        """Replay a saved episode, and return whether there was one. All randomness must come from ``np_random``."""
        start, generator = position.get("start"), self.env.np_random
        self.normalizers.write(position.get("statistics") or {})
        if isinstance(start, int):
            self._seed = start
        elif start and isinstance(generator, np.random.RandomState):
            generator.set_state(start)
        elif start:
            generator.bit_generator.state = start
        self._reset()
        if start is None:
            return False
        for action in position["actions"]:
            self.step([action], [1], [])
        return True


def _random_state(generator: Any) -> Any:
    """The state of either of NumPy's generators, or None for any other."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else None


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


class VectorDriver:
    """The same interface over a vector environment, in any of its three autoreset modes."""

    def __init__(self, env: VectorEnv, spaces: Spaces, seed: int | None) -> None:
        self.env, self.spaces = env, spaces
        # Sync and async environments write their mode to metadata that instances can share, so ask the instance first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        indices = range(spaces.n_actions or 0)
        self._all_actions = np.array(list(map(spaces.decode, indices)), env.single_action_space.dtype)
        self._copies: Any = env.unwrapped
        self.normalizers = Normalizers(env)
        self._reset(seed)

    def _reset(self, seed: int | None) -> None:
        self._live = np.ones(self.env.num_envs, dtype=bool)
        observations, info = self.env.reset(seed=seed)
        self.states = self._encode(observations)
        self._asks = _MASK_KEY not in info and copies_have(self._copies, _MASK_METHOD)
        self.masks = self._read_masks(info, ~self._live) if self._asks or _MASK_KEY in info else None
        if self._asks and self._mode is AutoresetMode.SAME_STEP:
            raise ValueError(
                f"In same-step autoreset mode, {_MASK_METHOD}() cannot give the mask of an episode's last state. "
                f'Use another mode, or put the mask in info["{_MASK_KEY}"].'
            )

    def _encode(self, observations: Any) -> np.ndarray:
        if isinstance(self.env.single_observation_space, gym.spaces.Box):
            return np.array(observations).reshape(self.env.num_envs, -1)
        return np.array(list(map(self.spaces.encode, iterate(self.env.observation_space, observations))))

    def _read_masks(self, info: dict[str, Any], may_be_empty: np.ndarray) -> np.ndarray:
        masks = self._copies.call(_MASK_METHOD) if self._asks else info.get(_MASK_KEY, [None] * len(may_be_empty))
        return np.array([checked_mask(self.spaces, *each) for each in zip(masks, may_be_empty, strict=True)])

    def step(self, actions: PerCopy, probs: PerCopy, log: list[Any]) -> tuple[int, Sequence[int]]:
        """As `SingleDriver.step`."""
        decoded = (
            self._all_actions.take(actions, 0)
            if self.spaces.n_actions
            else np.array([*map(self.spaces.decode, actions)])
        )
        observations, rewards, terminated, truncated, info = self.env.step(decoded)
        before, masks, live, ended = self.states, self.masks, self._live, np.logical_or(terminated, truncated)
        self.states = reached = self._encode(observations)
        finished = ended.nonzero()[0].tolist()
        if masks is None:
            check_unmasked(info)
        next_masks = None if masks is None else self._read_masks(info, terminated)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._live = ~ended
            # A copy that only resets in the next step ignores its action, so any will do.
            self.masks = None if next_masks is None else next_masks | terminated[:, None]
        elif finished and self._mode is AutoresetMode.SAME_STEP:
            reached, self.masks = reached.copy(), next_masks
            reached[finished] = [self.spaces.encode(info["final_obs"][copy]) for copy in finished]
            if next_masks is not None:
                next_masks = np.where(
                    ended[:, None], self._read_masks(info["final_info"], terminated | ~ended), next_masks
                )
        elif finished:
            observations, after_reset = self.env.reset(options={"reset_mask": ended})
            self.states = self._encode(observations)
            if next_masks is not None:
                self.masks = np.where(ended[:, None], self._read_masks(after_reset, ~ended), next_masks)
        else:
            self.masks = next_masks
        flags = terminated.copy(), truncated.copy(), live
        log += before, reached, actions, probs, rewards.copy(), *flags, masks, next_masks
        return int(np.count_nonzero(live)), finished

    def position(self) -> dict[str, Any]:
        """Only the wrappers' statistics: the copies of a vector environment cannot be replayed one by one."""
        return {"statistics": self.normalizers.read()}

    def replay(self, position: dict[str, Any]) -> bool:
        """Start fresh episodes, with the saved statistics."""
        self.normalizers.write(position.get("statistics") or {})
        self._reset(None)
        return False
