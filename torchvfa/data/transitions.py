"""A batch of transitions: the one form in which data reaches a method."""

import functools
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor
from tqdm import tqdm

from torchvfa.data import files
from torchvfa.data.spaces import Spaces
from torchvfa.inputs import (
    as_flags,
    as_indices,
    as_matrix,
    as_tensor,
    as_vector,
    check_entries,
    check_memory,
    check_number,
)

_COLUMNS = ("state", "reward", "next_state", "terminated", "action", "truncated", "episode", "action_probability")


class Transitions:
    """``n`` steps of experience, a row each. Arguments may be tensors, arrays, lists or data frames.

    Args:
        state, next_state: ``(n, d)``, or ``(n,)`` for one coordinate.
        reward: ``(n,)``.
        terminated: Where the task ended, so that nothing is bootstrapped from ``next_state``.
        action: Indices from 0.
        truncated: Where the episode was cut short, by a time limit for instance. Values bootstrap through it.
        episode: An id for each row's episode. Hold-outs, bootstraps and start states use it.
        action_probability: The probability with which each action was taken.
        spaces: What the states and actions mean. By default it is inferred from the arrays.
    """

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
        spaces: Spaces | None = None,
    ) -> None:
        self.state = as_matrix("state", _flat("state", state), columns=spaces.state_size if spaces else None)
        (n, d), device = self.state.shape, self.state.device
        self.next_state = as_matrix("next_state", _flat("next_state", next_state), rows=n, columns=d, device=device)
        if self.state.dtype != self.next_state.dtype:
            self.state, self.next_state = self.state.double(), self.next_state.double()
        column: dict[str, Any] = {"length": n, "device": device}
        self.reward = as_vector("reward", reward, dtype=torch.float64, **column).detach()
        self.terminated = as_flags("terminated", terminated, **column)
        self.truncated = as_flags("truncated", torch.zeros(n) if truncated is None else truncated, **column)
        n_actions = spaces.n_actions if spaces else None
        self.action = None if action is None else as_indices("action", action, below=n_actions, **column)
        self.episode = None if episode is None else as_indices("episode", episode, **column)
        self.action_probability: Tensor | None = None
        if action_probability is not None:
            chance = as_vector("action_probability", action_probability, dtype=torch.float64, **column).detach()
            check_entries("action_probability", chance, (chance > 0) & (chance <= 1), "probabilities in (0, 1]")
            self.action_probability = chance
        self.spaces = spaces or Spaces(d, None if self.action is None else int(self.action.max()) + 1)

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"Transitions({len(self)} rows, {self.spaces.state_size} coordinates, {self.spaces.n_actions} actions)"

    def __getitem__(self, rows: Any) -> Self:
        """Select rows by an index, a slice, indices or a mask."""
        rows = [rows] if isinstance(rows, int) else rows
        return self._map(lambda column: column[rows])

    def to(self, device: torch.device | str) -> Self:
        """The same rows on ``device``."""
        return self._map(lambda column: column.to(device))

    def columns(self) -> dict[str, Tensor]:
        """The columns that are present, by their constructor names."""
        return {name: getattr(self, name) for name in _COLUMNS if getattr(self, name) is not None}

    def discount(self, gamma: float) -> Tensor:
        """``gamma`` for each row, and zero where the episode terminated."""
        return (~self.terminated).double() * gamma

    @property
    def continues(self) -> Tensor:
        """Whether each row's trajectory goes on in the next row. Traces and returns stop where it does not."""
        joined = ~(self.terminated | self.truncated)
        joined[-1:] = False
        joined[:-1] &= (self.next_state[:-1] == self.state[1:]).all(1)
        if self.episode is not None:
            joined[:-1] &= self.episode[:-1] == self.episode[1:]
        return joined

    def hold_out(self, share: float, generator: torch.Generator) -> Tensor:
        """A random mask over about ``share`` of the rows: whole episodes if there are several, else single rows.

        Given two rows or more, it neither holds out all of them nor none.
        """
        share = check_number("share", share, 0, 1, strict=True)
        group = torch.arange(len(self))
        if self.episode is not None and (self.episode != self.episode[0]).any():
            group = self.episode.unique(return_inverse=True)[1].cpu()
        groups = int(group.max()) + 1
        held = torch.randperm(groups, generator=generator) < min(max(round(share * groups), 1), groups - 1)
        return held[group].to(self.reward.device)

    @classmethod
    def cat(cls, batches: Iterable["Transitions"], *, renumber: bool = True) -> Self:
        """Join batches, keeping the optional columns that all of them have.

        Episodes of different batches get different ids, unless ``renumber`` is off.
        """
        parts = list(batches)
        if not parts:
            raise ValueError("batches must hold at least one Transitions, got none.")
        spaces = functools.reduce(Spaces.merge, (part.spaces for part in parts))
        tables = [part.columns() for part in parts]
        names = [name for name in _COLUMNS if all(name in table for table in tables)]
        if renumber and "episode" in names:
            first = 0
            for table in tables:
                ids, numbers = table["episode"].unique(return_inverse=True)
                table["episode"], first = numbers + first, first + len(ids)
        return cls._trusted({name: torch.cat([table[name] for table in tables]) for name in names}, spaces)

    def save(self, path: str | PathLike[str]) -> None:
        """Write an ``.npz`` file, atomically."""
        files.write_npz(path, self.columns(), self.spaces)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read an ``.npz`` file with observations, actions, rewards, next_observations, terminals and timeouts."""
        return cls(**files.read_npz(path))

    @classmethod
    def from_minari(cls, dataset: Any) -> Self:
        """Read a Minari dataset."""
        return cls(**files.read_minari(dataset))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self._trusted({name: change(column) for name, column in self.columns().items()}, self.spaces)

    @classmethod
    def _trusted(cls, columns: dict[str, Tensor], spaces: Spaces) -> Self:
        """Assemble columns that have been checked already."""
        data = object.__new__(cls)
        vars(data).update(dict.fromkeys(_COLUMNS), **columns, spaces=spaces)
        return data


def _flat(name: str, states: Any) -> Tensor:
    tensor = as_tensor(name, states).detach()
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return tensor.flatten(1) if tensor.ndim > 2 else tensor


class Batches:
    """Transitions, or a re-iterable of them, as one re-iterable of checked batches.

    Args:
        data: What the user passed to ``fit``.
        prepare: Called on each batch in each pass; returns the batch to use.
    """

    def __init__(self, data: "Data", prepare: Callable[[Transitions], Transitions] = lambda batch: batch) -> None:
        if not isinstance(data, Transitions) and (not isinstance(data, Iterable) or isinstance(data, Iterator | str)):
            raise TypeError(
                f"data must be Transitions or a re-iterable of them, such as a list, got {type(data).__name__}."
            )
        self._source: Iterable[Transitions] = [data] if isinstance(data, Transitions) else data
        self._prepare = prepare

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
                yield self._prepare(batch)
        if empty:
            raise ValueError("data must hold at least one row, got none.")

    def whole(self) -> Transitions:
        """All rows in one batch, for methods that cannot stream."""
        parts, rows = [], 0
        for batch in self:
            rows += len(batch)
            entries = 2 * rows * (2 * batch.state.shape[1] + 4)  # the parts, and their copy
            check_memory(f"Holding the first {rows:,} rows", entries, "Use fewer rows, or a method that streams.")
            parts.append(batch)
        return parts[0] if len(parts) == 1 else Transitions.cat(parts)


Data = Transitions | Iterable[Transitions]
