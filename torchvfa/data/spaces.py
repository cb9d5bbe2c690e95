"""A plain-data record of an environment's spaces, which flattens observations and numbers actions."""

import itertools
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import gymnasium.spaces as gym
import numpy as np
import torch
from torch import Tensor

from torchvfa.inputs import check_count

MAX_GRID_ACTIONS = 1024
_DEFAULT_GRID_ACTIONS = 128


@dataclass(frozen=True)
class Spaces:
    """What states and actions mean.

    Attributes:
        state_size: The length ``d`` of a flat state.
        n_actions: The number of action indices, or None for data without actions.
        observation_space, action_space: Descriptions of the Gymnasium spaces, or None if inferred from arrays.
    """

    state_size: int
    n_actions: int | None = None
    observation_space: dict[str, Any] | None = None
    action_space: dict[str, Any] | None = None

    @classmethod
    def from_gymnasium(cls, observations: gym.Space, actions: gym.Space, *, grid_points: int | None = None) -> Self:
        """Record two spaces. Box actions become a grid of ``grid_points`` values a coordinate (by default 5, or 3)."""
        observation_space = _describe(observations)
        if isinstance(actions, gym.Discrete):
            return cls(gym.flatdim(observations), int(actions.n), observation_space, _describe(actions))
        if not isinstance(actions, gym.Box):
            raise ValueError(f"env's action space must be Discrete or Box, got {actions}.")
        points = _grid_points(actions, grid_points)
        action_space = _describe(actions) | {"points": points}
        return cls(gym.flatdim(observations), points**actions.low.size, observation_space, action_space)

    @property
    def one_hot(self) -> bool:
        """Whether observations are Discrete, so that a state is a row of the identity matrix."""
        return (self.observation_space or {}).get("type") == "Discrete"

    def as_dict(self) -> dict[str, Any]:
        """Plain data from which ``Spaces(**record)`` rebuilds this object."""
        return asdict(self)

    def merge(self, other: "Spaces") -> "Spaces":
        """The record that describes both, or a ValueError that says how ``other`` differs from this one."""
        if self == other:
            return self
        if self.state_size != other.state_size:
            raise ValueError(f"Expected states with {self.state_size} coordinates, got {other.state_size}.")
        for name in ("observation_space", "action_space"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine and theirs and mine != theirs:
                raise ValueError(f"Expected the {name.replace('_', ' ')} {_show(mine)}, got {_show(theirs)}.")
        counts = [spaces.n_actions for spaces in (self, other) if spaces.n_actions]
        if any(spaces.action_space and spaces.n_actions != max(counts) for spaces in (self, other)):
            raise ValueError(f"Expected {self.n_actions} actions, got {other.n_actions}.")
        observation_space = self.observation_space or other.observation_space
        return Spaces(
            self.state_size, max(counts, default=None), observation_space, self.action_space or other.action_space
        )

    def encode(self, observation: Any) -> np.ndarray:
        """Flatten one observation into a new ``(d,)`` array."""
        if self._nested is None:
            state = np.array(observation)
            return state if state.ndim == 1 else state.reshape(-1)
        if not isinstance(self._nested, gym.Discrete):
            return np.asarray(gym.flatten(self._nested, observation))
        index, state = observation - int(self._nested.start), np.zeros(self.state_size, self._nested.dtype)
        if not 0 <= index < self.state_size:
            raise ValueError(f"observation must lie in {self._nested}, got {observation}.")
        state[index] = 1
        return state

    def decode(self, index: int) -> Any:
        """The action that an environment's ``step`` takes for an action index."""
        if self.action_grid is not None:
            return self.action_grid[index].copy()
        return index + self.action_space["start"] if self.action_space else index

    @cached_property
    def action_grid(self) -> np.ndarray | None:
        """The Box action of each index, ``(n_actions, *shape)``, or None for discrete actions."""
        if not self.action_space or "points" not in self.action_space:
            return None
        box = _rebuild(self.action_space)
        axes = np.linspace(box.low.ravel(), box.high.ravel(), self.action_space["points"], dtype=np.float64).T
        return np.array(list(itertools.product(*axes))).astype(box.dtype).reshape(-1, *box.shape)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """The declared lower and upper bounds of a flat state, infinite where there are none."""
        if self.observation_space is None:
            infinite = torch.full((self.state_size,), torch.inf, dtype=torch.float64)
            return -infinite, infinite
        box: Any = gym.flatten_space(_rebuild(self.observation_space))
        return torch.from_numpy(box.low.astype(np.float64)), torch.from_numpy(box.high.astype(np.float64))

    @cached_property
    def _nested(self) -> gym.Space | None:
        """The observation space, if flattening takes more than a reshape."""
        plain = self.observation_space is None or self.observation_space["type"] == "Box"
        return None if plain else _rebuild(self.observation_space)


def _grid_points(box: gym.Box, points: int | None) -> int:
    if not box.is_bounded():
        raise ValueError(f"env's action space must have finite bounds to be cut into a grid, got {box}.")
    size, limit = box.low.size, _DEFAULT_GRID_ACTIONS if points is None else MAX_GRID_ACTIONS
    if points is None:
        points = 5 if 5**size <= limit else 3
    points = check_count("grid_points", points, 2)
    if points**size > limit:
        raise ValueError(
            f"env's action space has {size} coordinates, so a grid of {points} points has {points}^{size} actions, "
            f"which is too large: the limit is {_DEFAULT_GRID_ACTIONS}, or {MAX_GRID_ACTIONS} if you set grid_points."
        )
    return points


def _describe(space: gym.Space) -> dict[str, Any]:
    match space:
        case gym.Box():
            return {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": str(space.dtype)}
        case gym.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case gym.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case gym.MultiBinary():
            return {"type": "MultiBinary", "shape": list(space.shape)}
        case gym.Tuple():
            return {"type": "Tuple", "parts": [_describe(part) for part in space.spaces]}
        case gym.Dict():
            return {"type": "Dict", "keys": list(space.spaces), "parts": [_describe(part) for part in space.values()]}
    raise ValueError(
        f"env's observation space must be Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict, got {space}."
    )


def _rebuild(record: Any) -> Any:
    match record["type"]:
        case "Box":
            low, high = (np.array(record[side], dtype=record["dtype"]) for side in ("low", "high"))
            return gym.Box(low, high, dtype=record["dtype"])
        case "Discrete":
            return gym.Discrete(record["n"], start=record["start"])
        case "MultiDiscrete":
            return gym.MultiDiscrete(record["nvec"], start=record["start"])
        case "MultiBinary":
            return gym.MultiBinary(record["shape"])
        case "Tuple":
            return gym.Tuple([_rebuild(part) for part in record["parts"]])
    return gym.Dict([(key, _rebuild(part)) for key, part in zip(record["keys"], record["parts"], strict=True)])


def _show(record: dict[str, Any]) -> str:
    text = " ".join(str(_rebuild(record)).split())
    return text + (f" on a grid of {record['points']} points" if "points" in record else "")
