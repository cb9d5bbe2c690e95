"""A plain-data record of an environment's spaces, which flattens observations and numbers actions."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import gymnasium.spaces as gym
import numpy as np
import torch
from torch import Tensor

from torchvfa.data.actions import ActionSpace, GridPoints, number_actions
from torchvfa.data.names import Categories, by_name, source_columns
from torchvfa.data.records import Record, describe_space, rebuild_space, show_space
from torchvfa.inputs import as_states, as_tensor


@dataclass(frozen=True)
class Spaces:
    """A description of a task's states and actions.

    A *state* is an observation flattened into a vector of state variables.

    Attributes:
        state_size: The number ``d`` of state variables.
        n_actions: The number of action indices, or None for continuous actions and for data without actions.
        observation_space, action_space: Records of the Gymnasium spaces, or None if the data came as arrays.
        action_labels: What each action index stands for, as text or a number, or None.
        state_names: A name for each state variable, or None. Data frames and dicts are then matched by name.
        categories: The values of each categorical column. Each value is a one-hot variable, named ``column=value``.
        masked: Whether any data came with action masks.
    """

    state_size: int
    n_actions: int | None = None
    observation_space: Record | None = None
    action_space: Record | None = None
    action_labels: list[Any] | None = None
    state_names: list[str] | None = None
    categories: Categories | None = None
    masked: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.state_names is not None and not len(self.state_names) == len({*self.state_names}) == self.state_size:
            raise ValueError(f"state_names must be {self.state_size} different names, got {self.state_names}.")
        if self.action_labels is not None and len(self.action_labels) != self.n_actions:
            raise ValueError(f"action_labels must name the {self.n_actions} actions, got {len(self.action_labels)}.")

    @classmethod
    def from_gymnasium(cls, observations: gym.Space, actions: gym.Space, *, grid_points: GridPoints = None) -> Self:
        """Describe an observation space and an action space.

        A Box of float actions becomes a grid with ``grid_points`` values per dimension. The default is 5, or 3 if that
        would exceed 128 actions, or no grid if 3 would too. With 0 the actions stay continuous. A Box of integers keeps
        all of its values by default.
        """
        observation_space = describe_space(observations)
        n_actions, action_space = number_actions(actions, grid_points)
        return cls(gym.flatdim(observations), n_actions, observation_space, action_space)

    @cached_property
    def actions(self) -> ActionSpace:
        """The action space."""
        return ActionSpace(self.n_actions, self.action_space, self.action_labels)

    @property
    def one_hot(self) -> bool:
        """Whether observations are Discrete, so that a state is a row of the identity matrix."""
        return (self.observation_space or {}).get("type") == "Discrete"

    @property
    def columns(self) -> list[str]:
        """The names of the columns that make up a state, or none if it has no names."""
        return list(dict.fromkeys(source_columns(self.state_names or [], self.categories)))

    def as_dict(self) -> dict[str, Any]:
        """Plain data from which ``Spaces(**record)`` rebuilds this object."""
        return asdict(self)

    def merge(self, other: "Spaces") -> "Spaces":
        """The record that describes both, or a ValueError that says how ``other`` differs from this one."""
        if other.masked and not self.masked:
            return replace(self, masked=True).merge(other)
        if self == other:
            return self
        if self.state_size != other.state_size:
            raise ValueError(f"Expected states with {self.state_size} variables, got {other.state_size}.")
        for name in ("observation_space", "action_space"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine and theirs and mine != theirs:
                raise ValueError(f"Expected the {name.replace('_', ' ')} {show_space(mine)}, got {show_space(theirs)}.")
        if self.state_names and other.state_names and self.state_names != other.state_names:
            raise ValueError(f"Expected states with the columns {self.state_names}, got {other.state_names}.")
        if self.action_labels and other.action_labels and self.action_labels != other.action_labels:
            raise ValueError(f"Expected the actions {self.action_labels}, got {other.action_labels}.")
        counts = [spaces.n_actions for spaces in (self, other) if spaces.n_actions]
        n_actions = max(counts, default=None)
        if any(
            (spaces.action_space or spaces.action_labels) and spaces.n_actions != n_actions for spaces in (self, other)
        ):
            raise ValueError(f"Expected {self.n_actions} actions, got {other.n_actions}.")
        missing: dict[str, Any] = {
            name: value for name, value in other.as_dict().items() if getattr(self, name) is None
        }
        missing["n_actions"] = n_actions
        return replace(self, **missing)

    def encode(self, observation: Any) -> np.ndarray:
        """Flatten one observation into a new ``(d,)`` array."""
        if self._nested is None:
            state = np.array(self._by_name(observation) if self.state_names else observation)
            if state.size != self.state_size:
                hint = " For a batch of states, call method.policy." * (state.ndim > 1)
                raise ValueError(
                    f"observation must be one state with {self.state_size} variables, got shape {state.shape}.{hint}"
                )
            return state if state.ndim == 1 else state.reshape(-1)
        if not isinstance(self._nested, gym.Discrete):
            try:
                return np.asarray(gym.flatten(self._nested, observation))
            except (LookupError, TypeError, ValueError):
                raise ValueError(f"observation must lie in {self._nested}, got {observation!r}.") from None
        index, state = observation - int(self._nested.start), np.zeros(self.state_size, self._nested.dtype)
        if not 0 <= index < self.state_size:
            raise ValueError(f"observation must lie in {self._nested}, got {observation}.")
        state[index] = 1
        return state

    def as_states(self, state: Any) -> Tensor:
        """Convert flat states, a data frame or one Dict observation to a checked ``(..., d)`` float64 tensor."""
        if isinstance(state, Mapping) and isinstance(self._nested, gym.Dict):
            state = self.encode(state)
        states = as_tensor("state", self._by_name(state) if self.state_names else state, dtype=torch.float64)
        if self._nested is not None and self.state_size > 1 and states.shape[-1:] != (self.state_size,):
            raise ValueError(
                f"state must have shape (..., {self.state_size}), got {tuple(states.shape)}: a state is an observation "
                f"of {self._nested} flattened, with a one-hot code for each Discrete part. Convert an observation with "
                "method.spaces.encode, or pass it to method.act."
            )
        return as_states("state", states, self.state_size)

    def decode(self, action: Any) -> Any:
        """The action that an environment's ``step`` takes for an action index."""
        return self.actions.decode(action)

    @property
    def action_grid(self) -> np.ndarray | None:
        """The action of each index, ``(n_actions, *shape)``, or None for Discrete and continuous actions."""
        return self.actions.grid

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """The declared lower and upper bounds of a flat state, infinite where there are none."""
        if self.observation_space is None:
            infinite = torch.full((self.state_size,), torch.inf, dtype=torch.float64)
            return -infinite, infinite
        box: Any = gym.flatten_space(rebuild_space(self.observation_space))
        return torch.from_numpy(box.low.astype(np.float64)), torch.from_numpy(box.high.astype(np.float64))

    def _by_name(self, state: Any) -> Any:
        return by_name(state, self.state_names or [], self.categories)

    @cached_property
    def _nested(self) -> gym.Space | None:
        """The observation space, if flattening takes more than a reshape."""
        plain = self.observation_space is None or self.observation_space["type"] == "Box"
        return None if plain else rebuild_space(self.observation_space)
