"""The action space: which actions exist, which are legal, and how to number, sample and search them."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import gymnasium.spaces as gym
import numpy as np
import torch
from torch import Tensor

from torchvfa.data.records import Record, describe_space, rebuild_space
from torchvfa.inputs import as_indices, as_tensor, check_count, check_entries, check_finite

MAX_GRID_ACTIONS = 1024
NO_GRID = 0  # the ``grid_points`` that leaves Box actions continuous

GridPoints = int | Sequence[int] | None
Action = int | list[float]  # an index, or a flat vector where there is no grid

_DEFAULT_GRID_ACTIONS = 128  # beyond this, most actions of a default grid would have too little data
_ZOOMS = (1 / 4, 1 / 16)  # the step sizes of the search between grid points, as fractions of the grid's spacing


class ActionSpace:
    """The actions of a task, as ``spaces.actions`` gives them.

    Discrete actions are numbered from 0. MultiDiscrete, MultiBinary and Box actions are the points of a grid, numbered
    with the last dimension varying fastest. A Box without a grid is continuous: its actions are vectors, not indices.

    Attributes:
        n: The number of action indices, or None for continuous actions.
        labels: A name or a number for each index, or None.
        space: The Gymnasium space, or None if the data gave only indices.
    """

    def __init__(self, n: int | None, record: Record | None = None, labels: Sequence[Any] | None = None) -> None:
        self.n, self.labels = n, labels
        self.space: Any = record and rebuild_space(record)
        self._points = record and record.get("points")
        self._start = int(self.space.start) if isinstance(self.space, gym.Discrete) else 0

    @property
    def is_box(self) -> bool:
        """Whether an action is a vector within bounds, which transitions keep in ``action_vector``."""
        return isinstance(self.space, gym.Box)

    @property
    def is_real(self) -> bool:
        """Whether the space is a Box of floats, so that there are actions between the points of any grid."""
        return self.is_box and self.space.dtype.kind == "f"

    @property
    def grid_points(self) -> GridPoints:
        """The ``grid_points`` that gives this numbering."""
        return self._points or (NO_GRID if self.is_box else None)

    @cached_property
    def grid(self) -> np.ndarray | None:
        """The action of each index, ``(n, *shape)``, or None for Discrete and for continuous actions."""
        if not self._axes:
            return None
        return np.array(list(itertools.product(*self._axes)), self.space.dtype).reshape(-1, *self.space.shape)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """The ``(m,)`` lower and upper bounds of a flat Box action."""
        low, high = (torch.from_numpy(side.astype(np.float64).ravel()) for side in (self.space.low, self.space.high))
        return low, high

    def vectors(self) -> Tensor:
        """Each action as a row of numbers, ``(n, m)``: its point of the grid, or else its index."""
        points = np.arange(self.n or 1) if self.grid is None else self.grid
        return torch.from_numpy(points.astype(np.float64).reshape(len(points), -1))

    def name(self, index: int) -> str:
        """What to call an action in a message or a picture."""
        return str(self.labels[index] if self.labels else self.decode(index))

    def decode(self, action: Any) -> Any:
        """An index, or a flat vector, in the form that the environment takes. With no environment, its label."""
        if self.n is None or isinstance(action, list):
            vector = np.reshape(action, self.space.shape).astype(self.space.dtype)
            return vector.clip(self.space.low, self.space.high)
        if self.grid is not None:
            return self.grid[action].copy()
        return self.labels[action] if self.labels and self.space is None else action + self._start

    def encode(self, actions: Any) -> dict[str, Any]:
        """Convert ``n`` actions from the environment's form to the columns of `Transitions`.

        ``action`` is the index, which for a Box is that of the nearest grid point. ``action_vector`` is a Box action as
        it was given.
        """
        values = check_finite("actions", as_tensor("actions", actions, dtype=torch.float64))
        if isinstance(self.space, gym.Discrete):
            return {
                "action": as_indices(
                    f"actions minus {self._start}" if self._start else "actions", values - self._start, below=self.n
                )
            }
        values, size = values.reshape(len(values), -1), math.prod(self.space.shape)
        if values.shape[1] != size:
            raise ValueError(f"actions must have {size} columns, like {self.space}, got {values.shape[1]}.")
        columns: dict[str, Any] = {"action": None, "action_vector": values if self.is_box else None}
        if self._axes:
            axes = zip(self._axes, values.numpy(force=True).T, strict=True)
            places = [np.searchsorted((axis[1:] + axis[:-1]) / 2, column) for axis, column in axes]
            columns["action"] = torch.from_numpy(np.ravel_multi_index(places, self._counts))
            if not self.is_box:
                check_entries("actions", values, values == self.vectors()[columns["action"]], f"points of {self.space}")
        return columns

    def sample(self, rng: np.random.Generator, mask: np.ndarray | None = None) -> Action:
        """A uniformly random legal action."""
        if self.n is None:
            return rng.uniform(*(side.numpy() for side in self.bounds)).tolist()
        if mask is None:
            return int(rng.integers(self.n))
        legal = mask.nonzero()[0]
        return int(legal[rng.integers(len(legal))])

    def read_mask(self, mask: Any) -> np.ndarray:
        """One state's mask as ``(n,)`` booleans.

        The given mask may have an entry for each action. For a grid it may instead have one for each value of each
        dimension, either in one array (sb3-contrib's convention) or in a tuple of arrays (Gymnasium's). Where both
        have the same length, as for two binary dimensions, a MultiDiscrete or MultiBinary mask is read per dimension.
        """
        if self.n is None:
            raise ValueError("action_mask needs numbered actions, and these are continuous. Set grid_points.")
        if isinstance(mask, Tensor):
            mask = mask.numpy(force=True)
        given = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
        flags = given.astype(bool) if given.dtype.kind in "biuf" else None
        if flags is None or (given.dtype != bool and (flags != given).any()):
            raise ValueError(f"action_mask must hold booleans, or 0 and 1, got {given[:8].tolist()}.")
        if len(self._counts) > 1 and len(flags) == sum(self._counts) and (len(flags) != self.n or not self.is_box):
            return reduce(np.logical_and.outer, np.split(flags, np.cumsum(self._counts)[:-1])).ravel()
        if len(flags) != self.n:
            raise ValueError(f"action_mask must have an entry for each of the {self.n} actions, got {len(flags)}.")
        return flags

    def refine(self, start: Tensor, values: Callable[[Tensor], Tensor]) -> Tensor:
        """Search for better continuous actions near ``(n, m)`` grid points, one dimension at a time.

        Args:
            start: The best point of the grid in each of n states.
            values: A function from ``(k, n, m)`` trial actions to their ``(n, k)`` values.
        """
        low, high = (side.to(start) for side in self.bounds)
        spacings = torch.diag((high - low) / (start.new_tensor(self._counts) - 1))
        offsets, states = start.new_tensor([0, -1, 1, -2, 2]), torch.arange(len(start), device=start.device)
        for zoom, spacing in itertools.product(_ZOOMS, spacings):
            trials = (start + zoom * spacing * offsets[:, None, None]).clamp(low, high)
            start = trials[values(trials).argmax(1), states]
        return start

    @cached_property
    def _axes(self) -> list[np.ndarray]:
        return _grid_axes(self.space, self._points)

    @cached_property
    def _counts(self) -> list[int]:
        return [len(axis) for axis in self._axes]


def number_actions(space: gym.Space, grid_points: GridPoints = None) -> tuple[int | None, Record]:
    """The number of action indices of a Gymnasium space (None if it is continuous), and the space's record."""
    if not isinstance(space, gym.Discrete | gym.MultiDiscrete | gym.MultiBinary | gym.Box):
        raise ValueError(f"env's action space must be Discrete, MultiDiscrete, MultiBinary or Box, got {space}.")
    record = describe_space(space)
    if isinstance(space, gym.Discrete):
        return int(space.n), record
    if isinstance(space, gym.Box):
        points = _grid_points(space, grid_points)
        if not points:
            return None, record
        record["points"] = points
        count = math.prod(points) if isinstance(points, list) else points**space.low.size
    else:
        count = (
            math.prod(space.nvec.ravel().tolist())
            if isinstance(space, gym.MultiDiscrete)
            else 2 ** math.prod(space.shape)
        )
    if count > MAX_GRID_ACTIONS:
        remedy = " Lower grid_points, or pass 0 for continuous actions." * isinstance(space, gym.Box)
        raise ValueError(
            f"The grid of env's action space, {space}, has {count:,} actions, which is too large: the limit is "
            f"{MAX_GRID_ACTIONS:,}.{remedy}"
        )
    return count, record


def _grid_points(box: gym.Box, points: GridPoints) -> int | list[int]:
    """The number of grid values per dimension: one number, or a list for a Box of integers."""
    if not box.is_bounded():
        raise ValueError(f"env's action space must have finite bounds, got {box}.")
    if isinstance(points, Sequence):
        return [check_count("grid_points", count) for count in points]
    if points is not None and points != NO_GRID:
        points = check_count("grid_points", points, 2)
    default = next((count for count in (5, 3) if count**box.low.size <= _DEFAULT_GRID_ACTIONS), NO_GRID)
    if box.dtype.kind == "f":
        return default if points is None else points
    counts = [int(high) - int(low) + 1 for low, high in zip(box.low.flat, box.high.flat, strict=True)]
    if not points and math.prod(counts) <= MAX_GRID_ACTIONS:
        return counts
    return [min(count, points or default or 2) for count in counts]


def _grid_axes(space: gym.Space | None, points: Any) -> list[np.ndarray]:
    """The values along each dimension of the grid, or an empty list if there is no grid."""
    if isinstance(space, gym.MultiDiscrete):
        return [start + np.arange(count) for start, count in zip(space.start.flat, space.nvec.flat, strict=True)]
    if isinstance(space, gym.MultiBinary):
        return [np.arange(2)] * math.prod(space.shape)
    if not (isinstance(space, gym.Box) and points):
        return []
    sides = zip(space.low.flat, space.high.flat, np.broadcast_to(points, space.low.size), strict=True)
    return [np.linspace(float(low), float(high), n).astype(space.dtype).astype(np.float64) for low, high, n in sides]
