"""Converting a table of logs, with a row for each step, to the arguments of `Transitions`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from torchvfa.data.actions import MAX_GRID_ACTIONS, GridPoints, number_actions
from torchvfa.data.cells import Column
from torchvfa.data.names import Categories, indicator_name
from torchvfa.data.spaces import Spaces
from torchvfa.data.steps import Steps
from torchvfa.data.table_files import Table
from torchvfa.inputs import check_choice, check_memory

MAX_CATEGORIES = 200  # a column of text with more is an id, a date or a note

_MAX_SETTINGS = 100  # a numeric action with more distinct values is continuous
_GRID_POINTS = {1: 21, 2: 9}  # by action dimensions: fine enough that rounding hardly changes a logged controller
_MEASURED = 20  # more distinct texts than this that start with a digit are dates, or numbers with a unit

Names = str | Sequence[str]


@dataclass(frozen=True)
class Layout:
    """Which column holds what. `Transitions.from_frame` describes each."""

    state: Names | None = None
    action: Names | None = None
    reward: str | None = None
    episode: str | None = None
    time: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    decimal: str | None = None
    grid_points: GridPoints = None

    def __post_init__(self) -> None:
        if missing := [role for role in ("state", "action", "reward") if not _listed(getattr(self, role))]:
            raise ValueError(f"A table needs the names of its columns for {' and '.join(missing)}.")
        if len({*_listed(self.state)}) < len(_listed(self.state)):
            raise ValueError(f"state must name each column once, got {self.state}.")
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))

    @property
    def names(self) -> list[str]:
        """Each column that is used, once."""
        roles = self.state, self.action, self.reward, self.episode, self.time, self.terminated, self.truncated
        return list(dict.fromkeys(name for role in roles for name in _listed(role)))

    def convert(self, table: Table) -> tuple[dict[str, Any], str]:
        """The arguments of `Transitions`, and an account of the rows that made them."""
        columns: dict[Any, Column] = {
            name: Column(name, cells, table.place, self.decimal) for name, cells in table.cells.items()
        }
        filled = ~np.logical_and.reduce([column.blank for column in columns.values()])
        if not filled.any():
            raise ValueError("The table has no rows.")
        if empty := [name for name, column in columns.items() if column.blank.all()]:
            raise ValueError(f"Column {empty[0]!r} is empty in every row.")
        state, names, categories = _states([columns[name] for name in _listed(self.state)])
        choices = [_choices(columns[name]) for name in _listed(self.action)]
        action, reward = np.column_stack([codes for _, codes in choices]), columns[self.reward].numbers()
        markers = {role: columns.get(getattr(self, role)) for role in ("episode", "time", "terminated", "truncated")}
        steps = Steps(state, action, reward, filled, table.place, **markers)
        n_actions, record, labels = self._action_space(action[steps.rows], [texts for texts, _ in choices])
        spaces = Spaces(len(names), n_actions, None, record, labels, names, categories or None)
        taken = action[steps.rows]
        actions = spaces.actions.encode(taken) if record else {"action": _distinct(taken)[1]}
        return steps.columns | actions | {"spaces": spaces}, steps.account()

    def _action_space(self, taken: np.ndarray, texts: list[list[Any] | None]) -> tuple[int | None, Any, Any]:
        """The number of actions, and either the description of a Box or the label of each action."""
        settings = _distinct(taken)[0]
        if not any(texts) and (len(settings) > _MAX_SETTINGS or self.grid_points is not None):
            box = Box(taken.min(0), taken.max(0), dtype=np.int64 if (taken == taken.round()).all() else np.float64)
            points = _GRID_POINTS.get(taken.shape[1]) if self.grid_points is None else self.grid_points
            return *number_actions(box, points), None
        if len(settings) > MAX_GRID_ACTIONS:
            raise ValueError(f"The action takes {len(settings):,} values, and the limit is {MAX_GRID_ACTIONS:,}.")
        whole = (settings == settings.round()).all(0)
        parts = [
            [words[int(value)] if words else int(value) if is_whole else value + 0.0 for value in values.tolist()]
            for values, words, is_whole in zip(settings.T, texts, whole, strict=True)
        ]
        return len(settings), None, parts[0] if len(parts) == 1 else [list(label) for label in zip(*parts, strict=True)]


def _listed(names: Any) -> list[Any]:
    return [] if names is None else [names] if isinstance(names, str | int) else list(names)


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in order, and each row's index among them."""
    codes = np.zeros(len(rows), np.int64)
    for column in rows.T:
        values, places = np.unique(column, return_inverse=True)
        _, first, codes = np.unique(codes * len(values) + places, return_index=True, return_inverse=True)
    return rows[first], codes


def _choices(column: Column) -> tuple[list[Any] | None, np.ndarray]:
    """The labels of an action column, unless it holds numbers, and each cell's number or index."""
    if column.is_flags and not {*map(str.lower, column.labels()[0])} - {"true", "false"}:
        return [False, True], column.numbers()
    return (None, column.numbers()) if column.is_numeric and not column.is_flags else column.labels()


def _states(columns: list[Column]) -> tuple[np.ndarray, list[str], Categories]:
    """The state variables, with NaN for a missing cell, their names, and the categories of each text column."""
    parts, names, categories = [], [], {}
    for column in columns:
        if column.is_numeric:
            parts.append(column.numbers())
            names.append(str(column.name))
            continue
        labels, codes = column.labels()
        if len(labels) > MAX_CATEGORIES or sum(label.lstrip("+-")[:1].isdigit() for label in labels) > _MEASURED:
            cause = f"with {len(labels):,} different texts it is no category. Convert it to numbers, or leave it out"
            raise column.error(int(column.blank.argmin()), cause)
        check_memory(
            f"A state variable for each value of {column.name!r}", 5 * len(codes) * len(labels), "Use fewer rows."
        )
        parts.append(np.where(np.isnan(codes)[:, None], np.nan, codes[:, None] == np.arange(len(labels))))
        names += [indicator_name(column.name, label) for label in labels]
        categories[column.name] = labels
    return np.column_stack(parts), names, categories
