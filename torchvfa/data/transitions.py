"""A batch of transitions: the form in which every method takes its data."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from gymnasium import Space
from torch import Tensor
from tqdm import tqdm

from torchvfa.data import files, table_files
from torchvfa.data.actions import GridPoints
from torchvfa.data.masks import as_mask, check_legal, check_some_legal, masks_at
from torchvfa.data.matching import match_actions, match_states
from torchvfa.data.names import by_name, match_names, names_of
from torchvfa.data.spaces import Spaces
from torchvfa.data.states import distinct_rows
from torchvfa.data.tables import Layout
from torchvfa.distributed import ALONE, Communicator
from torchvfa.inputs import (
    as_flags,
    as_indices,
    as_matrix,
    as_tensor,
    as_vector,
    check_entries,
    check_memory,
)

_MASKS = ("action_mask", "next_action_mask")
_COLUMNS = (
    "state",
    "reward",
    "next_state",
    "terminated",
    "action",
    "truncated",
    "episode",
    "action_probability",
    "action_vector",
    *_MASKS,
)
_RECURRING = 0.8  # continuous tasks repeat states too, at a wall or a fixed start, but far less often than this


class Transitions:
    """A batch of ``n`` transitions, stored as columns. Arguments may be tensors, arrays, lists or data frames.

    Args:
        state, next_state: ``(n, d)``, or ``(n,)`` for one variable. The columns of data frames are matched by name.
        reward: ``(n,)``.
        terminated: True where ``next_state`` is terminal, so that its value is zero.
        action: Action indices, from 0.
        truncated: True where the episode was cut short, as by a time limit. ``next_state``'s value is still used.
        episode: Each transition's episode id, for cross-validation, bootstrap resampling and finding start states.
        action_probability: The behaviour policy's probability of each action.
        action_vector: ``(n, m)``, each Box action as it was taken. ``action`` is then the nearest grid point.
        action_mask, next_action_mask: ``(n, n_actions)``, true at the legal actions of each state and next state. If
            only one is given, the other is looked up by state.
        spaces: A description of the states and actions. By default it is inferred from the arrays.

    Attributes:
        origin: For data read from a table, a sentence on how many transitions it gave, and which rows were left out.
    """

    origin: str | None = None

    def __init__(
        self,
        *,
        state: Any,
        reward: Any,
        next_state: Any,
        terminated: Any,
        action: Any = None,
        truncated: Any = None,
        episode: Any = None,
        action_probability: Any = None,
        action_vector: Any = None,
        action_mask: Any = None,
        next_action_mask: Any = None,
        spaces: Spaces | None = None,
    ) -> None:
        names = names_of(state) if hasattr(state, "columns") else None
        if spaces and spaces.state_names:
            state, next_state = (by_name(side, spaces.state_names, spaces.categories) for side in (state, next_state))
        elif names and (spelled := match_names(names, names_of(next_state) or [])):
            next_state = next_state[spelled]
        self.state = as_matrix("state", _flat("state", state), columns=spaces.state_size if spaces else None)
        (n, d), device = self.state.shape, self.state.device
        self.next_state = as_matrix("next_state", _flat("next_state", next_state), rows=n, columns=d, device=device)
        if self.state.dtype != self.next_state.dtype:  # round both alike, or equal states would differ
            self.state, self.next_state = _as_if_float32(self.state), _as_if_float32(self.next_state)
        self.next_state = _rejoined(self.state, self.next_state)
        column: dict[str, Any] = {"length": n, "device": device}
        self.reward = as_vector("reward", reward, dtype=torch.float64, **column).detach()
        self.terminated = as_flags("terminated", terminated, **column)
        self.truncated = as_flags("truncated", torch.zeros(n) if truncated is None else truncated, **column)
        n_actions = spaces.n_actions if spaces else None
        self.action_mask: Tensor | None = None
        self.next_action_mask: Tensor | None = None
        for name, mask in zip(_MASKS, (action_mask, next_action_mask), strict=True):
            if mask is not None:
                setattr(self, name, mask := as_mask(name, mask, (n, n_actions), device))
                n_actions = mask.shape[1]
        self.action_vector: Tensor | None = None
        if action_vector is not None:
            vectors = _flat("action_vector", action_vector)
            self.action_vector = as_matrix("action_vector", vectors, rows=n, dtype=torch.float64, device=device)
        self.action = None if action is None else as_indices("action", action, below=n_actions, **column)
        self.episode = None if episode is None else as_indices("episode", episode, **column)
        self.action_probability: Tensor | None = None
        if action_probability is not None:
            chance = as_vector("action_probability", action_probability, dtype=torch.float64, **column).detach()
            check_entries("action_probability", chance, (chance > 0) & (chance <= 1), "probabilities in (0, 1]")
            self.action_probability = chance
        n_actions = n_actions or (None if self.action is None else int(self.action.max()) + 1)
        self.spaces = spaces or Spaces(d, n_actions, state_names=names if names and len({*names}) == d else None)
        self._complete_masks()

    def _complete_masks(self) -> None:
        """Derive whichever mask is missing from the other, and check both."""
        if self.action_mask is None and self.next_action_mask is None:
            return
        self.spaces = _masked(self.spaces)
        joined, live = self.continues[:, None], ~self.terminated
        if self.action_mask is None:
            assert self.next_action_mask is not None
            found = masks_at(self.state, self.next_state[live], self.next_action_mask[live])[0]
            self.action_mask = self.next_action_mask.where(joined, found.roll(-1, 0)).roll(1, 0)
        elif self.next_action_mask is None:
            found, unknown = masks_at(self.next_state, self.state, self.action_mask)
            if (unknown := unknown & live).any():
                raise ValueError(
                    f"next_action_mask is needed: next_state at index {int(unknown.nonzero()[0])} is not among the "
                    "states, so action_mask does not say which actions are legal there."
                )
            self.next_action_mask = self.action_mask.roll(-1, 0).where(joined, found)
        check_some_legal("action_mask", self.action_mask)
        check_some_legal("next_action_mask", self.next_action_mask | self.terminated[:, None])
        if self.action is not None:
            check_legal("action", self.action, self.action_mask)

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"Transitions({len(self)} rows, {self.spaces.state_size} variables, {self.spaces.n_actions} actions)"

    def __getitem__(self, rows: Any) -> Self:
        """Select transitions by an index, a slice, a list of indices or a boolean mask."""
        rows = [rows] if isinstance(rows, int) else rows
        return self._map(lambda column: column[rows])

    def to(self, device: torch.device | str) -> Self:
        """The same transitions on ``device``."""
        return self._map(lambda column: column.to(device))

    def columns(self) -> dict[str, Tensor]:
        """The columns that are present, by their constructor names."""
        return {name: getattr(self, name) for name in _COLUMNS if getattr(self, name) is not None}

    def discount(self, gamma: float) -> Tensor:
        """``gamma`` for each transition, and zero where the episode terminated."""
        return (~self.terminated).double() * gamma

    @property
    def continues(self) -> Tensor:
        """Whether the following transition continues each one's trajectory. Traces and returns are cut where not."""
        joined = ~(self.terminated | self.truncated)
        joined[-1:] = False
        joined[:-1] &= (self.next_state[:-1] == self.state[1:]).all(1)
        if self.episode is not None:
            joined[:-1] &= self.episode[:-1] == self.episode[1:]
        return joined

    @property
    def next_legal(self) -> Tensor | None:
        """``next_action_mask``, but all true at terminal states, so that a maximum over actions is always defined."""
        return None if self.next_action_mask is None else self.next_action_mask | self.terminated[:, None]

    def tail(self) -> Tensor:
        """The last transition's next state, followed by its episode id if it has one. See `resumes`."""
        ids = [] if self.episode is None else [self.episode[-1:].double()]
        return torch.cat([self.next_state[-1].double(), *ids])

    def resumes(self, tail: Tensor) -> bool:
        """Whether the first transition continues from an earlier batch's `tail`, so that a trace may carry over."""
        state, episode = tail.tensor_split([self.state.shape[1]])
        same_episode = self.episode is None or bool((episode == self.episode[0]).all())
        return same_episode and torch.equal(state, self.state[0].double())

    def is_tabular(self) -> bool:
        """Whether the state space looks finite: it is Discrete, or most next states occur twice or more as states."""
        if self.spaces.one_hot:
            return True
        first, number = distinct_rows(torch.cat([self.state, self.next_state]))
        state, next_state = number.chunk(2)
        departures = state.bincount(minlength=len(first))
        recurring = departures[next_state.where(~self.terminated, state)] > 1
        return bool(recurring.double().mean() > _RECURRING)

    def with_reward(self, reward: Tensor) -> Self:
        """The same transitions with different ``(n,)`` rewards."""
        return self.unchecked(self.columns() | {"reward": reward.double()}, self.spaces)

    def matched(self, spaces: Spaces | None) -> Self:
        """The same transitions, with named variables and labelled actions reordered to match ``spaces``."""
        if spaces is None or spaces is self.spaces:
            return self
        columns, matched = match_actions(*match_states(self.columns(), self.spaces, spaces), spaces)
        return self if matched is self.spaces else self.unchecked(columns, matched)

    @classmethod
    def cat(cls, batches: Iterable["Transitions"], *, renumber: bool = True) -> Self:
        """Concatenate batches, keeping the optional columns that all of them have.

        If only some have action masks, the others allow every action. Episodes from different batches get different
        ids, unless ``renumber`` is false.
        """
        parts = list(batches)
        if not parts:
            raise ValueError("batches must hold at least one Transitions, got none.")
        parts = [part.matched(parts[0].spaces) for part in parts]
        spaces = functools.reduce(Spaces.merge, (part.spaces for part in parts))
        tables = [part.columns() for part in parts]
        if any(part.action_mask is not None for part in parts):
            for table in tables:
                legal = table["terminated"].new_ones(len(table["reward"]), spaces.n_actions or 1)
                table |= {name: legal for name in _MASKS if name not in table}
        names = [name for name in _COLUMNS if all(name in table for table in tables)]
        if renumber and "episode" in names:
            first = 0
            for table in tables:
                ids, numbers = table["episode"].unique(return_inverse=True)
                table["episode"], first = numbers + first, first + len(ids)
        return cls.unchecked({name: torch.cat([table[name] for table in tables]) for name in names}, spaces)

    def save(self, path: str | PathLike[str]) -> None:
        """Write an ``.npz`` file, atomically."""
        files.write_npz(path, self.columns(), self.spaces)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        keys: Mapping[str, str | None] | None = None,
        action_space: Space | None = None,
        grid_points: GridPoints = None,
        **columns: Any,
    ) -> Self:
        """Read a CSV or Parquet table, or an ``.npz`` file with observations, actions, rewards, terminals and so on.

        Args:
            path: The file.
            keys: For ``.npz``, the key of each column that has an unusual one, as in ``{"next_state": "obs2"}``.
                None says that the file lacks that column.
            action_space: For ``.npz``, the Gymnasium space of actions that are not indices from 0.
            grid_points: For Box actions, the number of grid values per dimension.
            columns: For a table, the arguments of `from_frame`. For ``.npz``, further ``keys``.
        """
        path = Path(path).expanduser()
        if path.suffix.lower() not in table_files.SUFFIXES:
            return cls(**files.read_npz(path, {**(keys or {}), **columns}, action_space, grid_points))
        if keys or action_space is not None:
            raise ValueError(
                "keys and action_space are for .npz files. Name a table's columns as state, action, reward."
            )
        try:
            layout = Layout(**columns, grid_points=grid_points)
            return cls._from_table(layout, table_files.read_file(path, layout.names))
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: {error}") from None

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        state: str | Sequence[str],
        action: str | Sequence[str],
        reward: str,
        episode: str | None = None,
        time: str | None = None,
        terminated: str | None = None,
        truncated: str | None = None,
        decimal: str | None = None,
        grid_points: GridPoints = None,
    ) -> Self:
        """Read a pandas or Polars frame with one row per step. Consecutive rows of an episode make a transition.

        An episode's last row supplies only a next state, unless it is terminal. A row with a missing cell is left out,
        with a warning. `origin` accounts for every row.

        Args:
            frame: The table. The other arguments name its columns.
            state: Numbers, booleans, or categories, which are one-hot encoded.
            action: Text, booleans or numbers, which ``act`` gives back. Over 100 distinct numbers make a Box.
            reward: The reward for that row's action.
            episode: Any ids. Episodes may be interleaved.
            time: Numbers or dates that order an episode's rows. By default they are in order.
            terminated: True where the task ended with that row.
            truncated: True in the last row before the episode was cut short.
            decimal: "." or ",", for numbers in text such as 1,234 that could be read with either.
            grid_points: For Box actions, the number of grid values per dimension.
        """
        layout = Layout(state, action, reward, episode, time, terminated, truncated, decimal, grid_points)
        return cls._from_table(layout, table_files.read_frame(frame, layout.names))

    @classmethod
    def _from_table(cls, layout: Layout, table: table_files.Table) -> Self:
        arguments, origin = layout.convert(table)
        data = cls(**arguments)
        data.origin = origin
        return data

    @classmethod
    def from_minari(cls, dataset: Any, *, grid_points: GridPoints = None) -> Self:
        """Read a Minari dataset. Box actions are rounded to a grid of ``grid_points`` values per dimension."""
        return cls(**files.read_minari(dataset, grid_points=grid_points))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self.unchecked({name: change(column) for name, column in self.columns().items()}, self.spaces)

    @classmethod
    def unchecked(cls, columns: dict[str, Tensor], spaces: Spaces) -> Self:
        """Assemble columns that have been checked already, without copying them."""
        data = object.__new__(cls)
        vars(data).update(dict.fromkeys(_COLUMNS), **columns, spaces=spaces)
        data.spaces = spaces if data.action_mask is None else _masked(spaces)
        return data


def _flat(name: str, states: Any) -> Tensor:
    tensor = as_tensor(name, states).detach()
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return tensor.flatten(1) if tensor.ndim > 2 else tensor


def _masked(spaces: Spaces) -> Spaces:
    return spaces if spaces.masked else dataclasses.replace(spaces, masked=True)


def _as_if_float32(state: Tensor) -> Tensor:
    rounded = state.float().double()
    return rounded.where(rounded.isfinite(), state.double())


def _rejoined(state: Tensor, next_state: Tensor) -> Tensor:
    """``next_state``, set to the following state wherever the two differ only by rounding to float32."""
    if state.dtype == torch.float32 or sum(bool((side == side.float()).all()) for side in (state, next_state)) != 1:
        return next_state
    ends, starts = next_state[:-1], state[1:]
    rounded = (ends.float() == starts.float()).all(1) & (ends != starts).any(1)
    return torch.cat([starts.where(rounded[:, None], ends), next_state[-1:]]) if rounded.any() else next_state


class Batches:
    """Transitions, or a re-iterable of them, as one re-iterable of checked batches.

    Args:
        data: What the user passed to ``fit``.
        prepare: Called on each batch in each pass; returns the batch to use.
        communicator: The ranks that all see these data. Methods that support it divide their work among them.

    Attributes:
        in_memory: Whether the batches are in a list, as opposed to being read or generated in each pass.
    """

    def __init__(
        self,
        data: "Data",
        prepare: Callable[[Transitions], Transitions] | None = None,
        *,
        communicator: Communicator | None = None,
    ) -> None:
        if not isinstance(data, Transitions) and (not isinstance(data, Iterable) or isinstance(data, Iterator | str)):
            raise TypeError(
                f"data must be Transitions or a re-iterable of them, such as a list, got {type(data).__name__}."
            )
        self._source: Iterable[Transitions] = [data] if isinstance(data, Transitions) else data
        self._prepare = prepare
        self.in_memory: bool = isinstance(self._source, list | tuple) or (isinstance(data, Batches) and data.in_memory)
        self.communicator: Communicator = communicator or (data.communicator if isinstance(data, Batches) else ALONE)

    def __iter__(self) -> Iterator[Transitions]:
        empty = True
        # The bar shows on a terminal only, and only once a pass has taken some seconds.
        streamed = not isinstance(self._source, list | Batches)
        bar: dict[str, Any] = {"desc": "Reading", "unit": " batches", "delay": 3, "leave": False, "disable": None}
        for batch in tqdm(self._source, **bar) if streamed else self._source:
            if not isinstance(batch, Transitions):
                raise TypeError(f"data must yield Transitions, got {type(batch).__name__}.")
            if len(batch):
                empty = False
                yield batch if self._prepare is None else self._prepare(batch)
        if empty:
            raise ValueError("data must hold at least one row, got none.")

    def whole(self) -> Transitions:
        """All transitions in one batch, for methods that cannot stream."""
        parts, rows = [], 0
        for batch in self:
            rows += len(batch)
            entries = 2 * rows * (2 * batch.state.shape[1] + 4)  # the parts, and their copy
            check_memory(f"Holding the first {rows:,} rows", entries, "Use fewer rows, or a method that streams.")
            parts.append(batch)
        return parts[0] if len(parts) == 1 else Transitions.cat(parts)


Data = Transitions | Iterable[Transitions]
