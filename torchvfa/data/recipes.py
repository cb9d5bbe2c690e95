"""Rebuilding an environment with its arguments and wrappers, from a live instance or from a checkpoint's record."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from torchvfa.data.environments import make_env
from torchvfa.data.normalizers import Normalizers, Statistics, wrappers_of
from torchvfa.data.records import Record, Unsaved, describe_arguments, rebuild_arguments

_LIMIT, _NO_LIMIT = "max_episode_steps", -1  # as `gymnasium.make` takes them
# Arguments and wrappers that do not change the task, and are left out. A copy must not open a window or write a video.
_INCIDENTAL_ARGUMENTS = {"render_mode", "num_envs", "vectorization_mode", "vector_kwargs", "wrappers"}
_CHECKS = {"OrderEnforcing", "PassiveEnvChecker"}
_RECORDERS = {"DictInfoToList", "Monitor", "RecordEpisodeStatistics", "RecordVideo"}
_INCIDENTAL_WRAPPERS = _CHECKS | _RECORDERS | {"HumanRendering", "RenderCollection"}
_OWN_WRAPPERS = {"NoiseCoordinates": "torchvfa.envs.noise:NoiseCoordinates"}


class Wrapping(NamedTuple):
    """A wrapper's name, class and arguments. The last two are None where they are unknown."""

    name: str
    cls: Any
    kwargs: dict[str, Any] | None

    @property
    def obstacle(self) -> str | None:
        """Why the wrapper cannot be rebuilt, or None if it can."""
        if self.cls is None or self.kwargs is None:
            return f"its wrapper {self.name} cannot be rebuilt"
        return _unsaved_argument(self.name, self.kwargs)


@dataclass(frozen=True)
class EnvRecipe:
    """A description of a single environment. Calling it makes the environment.

    Attributes:
        id: The id, which may be ``module:Name-v0``, or None for an environment that was not made from one.
        kwargs: The arguments of ``gymnasium.make`` that differ from the registered ones.
        wrappers: The wrappers around what ``gymnasium.make`` gives, the innermost first.
        statistics: The initial statistics of its normalising wrappers.
        spec: The spec to make it from, if its id is not registered.
    """

    id: str | None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Wrapping, ...] = ()
    statistics: Statistics = field(default_factory=dict)
    spec: EnvSpec | None = None

    @classmethod
    def of(cls, env: gym.Env | VectorEnv) -> "EnvRecipe":
        """The recipe of an environment, or of one copy in a vector environment."""
        if isinstance(env, VectorEnv):
            return _recipe_of_vector(env)
        spec = env.unwrapped.spec
        layers = list(wrappers_of(env))
        # `gymnasium.make` adds its checks first. Wrappers inside those were added by the entry point.
        checks = [i for i, one in enumerate(layers) if type(one).__name__ in _CHECKS]
        added = [_wrapping(one) for one in reversed(layers[: max(checks, default=len(layers))])]
        added = [one for one in added if one.name not in _INCIDENTAL_WRAPPERS]
        limit = added.pop(0).kwargs if added and added[0].cls is wrappers.TimeLimit else None
        if spec is None:
            return cls(None, wrappers=tuple(added))
        registered = gym.registry.get(spec.id, spec)
        names = [one.name for one in registered.additional_wrappers]
        if [one.name for one in added[: len(names)]] != names:  # it was unwrapped
            return cls(None, wrappers=tuple(added))
        kwargs = _changed_arguments(spec.kwargs | (limit or {_LIMIT: _NO_LIMIT}), registered)
        return cls(spec.id, kwargs, tuple(added[len(names) :]), spec=None if spec.id in gym.registry else spec)

    @classmethod
    def from_record(cls, env_id: str | None, record: Record) -> Self:
        """The inverse of `as_record`. Only Gymnasium's and this library's wrappers are looked up by name."""
        added = (
            Wrapping(name, _trusted(name) if standard else None, rebuild_arguments(kwargs))
            for name, standard, kwargs in record["wrappers"]
        )
        return cls(env_id, rebuild_arguments(record["kwargs"]), tuple(added), record["statistics"])

    def as_record(self) -> Record:
        """Everything except the id, as plain data."""
        added = [
            (name, cls is not None and cls is _trusted(name), describe_arguments(kwargs or {}))
            for name, cls, kwargs in self.wrappers
        ]
        return {"kwargs": describe_arguments(self.kwargs), "wrappers": added, "statistics": self.statistics}

    @property
    def obstacle(self) -> str | None:
        """Why the environment cannot be made, or None if it can."""
        if self.id is None:
            return "it was not made from an id"
        obstacles = [_unsaved_argument(self.id, self.kwargs), *(one.obstacle for one in self.wrappers)]
        return next(filter(None, obstacles), None)

    def __call__(self) -> gym.Env:
        if self.obstacle:
            raise ValueError(f"The environment cannot be made again: {self.obstacle}.")
        env: Any = make_env(self.spec or str(self.id), **self.kwargs)
        for one in self.wrappers:
            env = one.cls(env, **one.kwargs or {})
        Normalizers(env).write(self.statistics)
        return env

    def __str__(self) -> str:
        def call(name: str | None, kwargs: dict[str, Any] | None) -> str:
            arguments = ", ".join(f"{key}={value!r}" for key, value in (kwargs or {}).items())
            return f"{name}({arguments})" if arguments else str(name)

        return " in ".join([call(self.id, self.kwargs), *(call(one.name, one.kwargs) for one in self.wrappers)])

    @property
    def task(self) -> tuple[Any, ...]:
        """A key that is equal for two recipes of the same environment, as far as their records show."""
        registered = gym.registry.get(bare_id(self.id) or "")
        kwargs = _changed_arguments(self.kwargs, registered) if registered else self.kwargs
        return bare_id(self.id), describe_arguments(kwargs), self.as_record()["wrappers"]


def bare_id(env_id: str | None) -> str | None:
    """An id without the module that registers it."""
    return env_id and env_id.rpartition(":")[2]


def _unsaved_argument(owner: str, kwargs: dict[str, Any]) -> str | None:
    for key, value in kwargs.items():
        if isinstance(value, Unsaved):
            return f"the argument {key} of {owner} is a {value.kind}, which a file cannot hold"
    return None


def _recipe_of_vector(env: VectorEnv) -> EnvRecipe:
    core = env.unwrapped
    if isinstance(core, SyncVectorEnv):
        recipe = EnvRecipe.of(core.envs[0])
    elif isinstance(core, AsyncVectorEnv):
        with core.env_fns[0]() as single:
            recipe = EnvRecipe.of(single)
    elif core.spec and core.spec.id in gym.registry:
        recipe = EnvRecipe(core.spec.id, _changed_arguments(core.spec.kwargs, gym.spec(core.spec.id)))
    else:
        recipe = EnvRecipe(None)
    outer = (_wrapping(one) for one in reversed(list(wrappers_of(env))))
    added = itertools.chain(recipe.wrappers, (one for one in outer if one.name not in _INCIDENTAL_WRAPPERS))
    return dataclasses.replace(recipe, wrappers=tuple(added))


def _wrapping(wrapper: Any) -> Wrapping:
    """How to apply a wrapper, or the equivalent of a vector wrapper, to a single environment."""
    cls: Any = type(wrapper)
    name = cls.__name__
    if isinstance(wrapper, VectorWrapper):
        if not cls.__module__.startswith("gymnasium."):
            return Wrapping(name, None, None)
        if hasattr(wrapper, "wrapper"):  # it applies that one to each copy
            return _wrapping(wrapper.wrapper)
        cls = _trusted(name) if name.startswith("Normalize") else None  # the others' arguments act on batches
    kwargs = getattr(wrapper, "_saved_kwargs", None)  # where `RecordConstructorArgs` keeps them
    return Wrapping(name, cls, kwargs and {key: value for key, value in kwargs.items() if key != "env"})


def _trusted(name: str) -> Any:
    """The wrapper class of that name, if it is one that may be built from a file."""
    if name in _OWN_WRAPPERS:
        return load_env_creator(_OWN_WRAPPERS[name])
    found = None if name in _INCIDENTAL_WRAPPERS else vars(wrappers).get(name)
    return found if isinstance(found, type) else None


def _changed_arguments(kwargs: dict[str, Any], registered: EnvSpec) -> dict[str, Any]:
    usual = describe_arguments(registered.kwargs | {_LIMIT: registered.max_episode_steps or _NO_LIMIT})
    return {
        key: kwargs[key]
        for key, described in describe_arguments(kwargs).items()
        if key not in _INCIDENTAL_ARGUMENTS and (key, described) not in usual.items()
    }
