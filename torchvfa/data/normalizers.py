"""The running statistics of Gymnasium's ``NormalizeObservation`` and ``NormalizeReward``, as plain data."""

import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

Statistics = dict[str, list[Any]]  # by attribute, a value for each copy of the environment that has its own

_ATTRIBUTES = {"obs_rms": RunningMeanStd, "return_rms": RunningMeanStd, "discounted_reward": np.ndarray}


def wrappers_of(env: gym.Env | VectorEnv) -> Iterator[Any]:
    """An environment's wrappers, the outermost first."""
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env


def copies_have(env: Any, name: str) -> bool:
    """Whether ``env`` steps separate copies of a single environment, which all have an attribute."""
    return isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", name))


class Normalizers:
    """Reads and writes the statistics of an environment's normalising wrappers. Most environments have none."""

    def __init__(self, env: gym.Env | VectorEnv) -> None:
        copies: Any = env.unwrapped
        self._copies = copies
        self._wrappers = {
            name: wrapper
            for wrapper in wrappers_of(env)
            for name, kind in _ATTRIBUTES.items()
            if isinstance(vars(wrapper).get(name), kind)
        }
        self._in_copies = [
            name
            for name, kind in _ATTRIBUTES.items()
            if copies_have(copies, name) and isinstance(copies.get_attr(name)[0], kind)
        ]

    def read(self) -> Statistics:
        """A copy of the current statistics."""
        found = {name: self._copies.get_attr(name) for name in self._in_copies}
        found |= {name: [getattr(wrapper, name)] for name, wrapper in self._wrappers.items()}
        return {name: list(map(_as_plain, values)) for name, values in found.items()}

    def write(self, statistics: Statistics) -> None:
        """Set the statistics from `read`, which may come from an environment with a different number of copies."""
        for name, values in statistics.items():
            if name in self._wrappers:
                setattr(self._wrappers[name], name, _from_plain(values[0]))
            elif name in self._in_copies:
                each = itertools.islice(itertools.cycle(values), self._copies.num_envs)
                self._copies.set_attr(name, list(map(_from_plain, each)))

    def hold(self, statistics: Statistics) -> None:
        """Prepare a single environment for evaluation, by freezing its observation statistics at ``statistics``.

        Reward normalisation is turned off, since returns on a changing scale cannot be compared.
        """
        self.write(statistics)
        for name, wrapper in self._wrappers.items():
            wrapper.update_running_mean = False
            if name == "return_rms":
                wrapper.return_rms.var = np.float64(1 - wrapper.epsilon)


def _as_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return torch.from_numpy(np.array(value))
    return {"mean": _as_plain(value.mean), "var": _as_plain(value.var), "count": float(value.count)}


def _from_plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.numpy().copy()
    moments = RunningMeanStd()
    moments.mean, moments.var, moments.count = _from_plain(value["mean"]), _from_plain(value["var"]), value["count"]
    return moments
