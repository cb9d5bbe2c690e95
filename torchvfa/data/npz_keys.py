"""Finding the columns of `Transitions` among the arrays of an ``.npz`` file."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

KEYS = {  # each column's standard key, and then its aliases
    "state": ("observations", "observation", "obs", "states", "state"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "next_state": (
        "next_observations",
        "next_observation",
        "next_obs",
        "next_states",
        "next_state",
        "obs_next",
        "new_obs",
        "obs2",
    ),
    "terminated": ("terminals", "terminal", "terminations", "terminated", "terminateds"),
    "truncated": ("timeouts", "timeout", "truncations", "truncated", "truncateds"),
    "episode": ("episodes", "episode", "episode_ids", "episode_id", "eps_id"),
    "episode_start": ("episode_starts", "episode_start", "is_first"),
    "action_probability": ("action_probabilities", "action_probability"),
    "action_vector": ("action_vectors", "action_vector"),
    "action_mask": ("action_masks", "action_mask"),
    "next_action_mask": ("next_action_masks", "next_action_mask"),
    "done": ("dones", "done"),
    "header": ("torchvfa",),
}
Columns = dict[str, Any]
Keys = Mapping[str, str | None]


def read_arrays(path: str | os.PathLike[str], names: Iterable[str], keys: Keys) -> tuple[Columns, list[str]]:
    """The columns among ``names`` that a file has, and all of its keys."""
    with _opened(path) as archive:
        found = archive.files
    chosen = _chosen_keys(path, found, keys)
    with _opened(path) as archive:
        return {name: archive[chosen[name]] for name in names if name in chosen}, found


def _chosen_keys(path: str | os.PathLike[str], found: list[str], keys: Keys) -> dict[str, str]:
    """The key of each column that is present: the user's, or else a usual one."""
    given: Columns = {
        _column_name(name): key[0] if isinstance(key, list) and len(key) == 1 else key for name, key in keys.items()
    }
    if absent := [key for key in given.values() if key is not None and key not in found]:
        raise ValueError(f"Cannot read {path}: it lacks the key {absent[0]!r}; it has {', '.join(found)}.")
    free = {key.lower(): key for key in found if key not in given.values()}
    usual = {name: next((free[key] for key in spellings if key in free), None) for name, spellings in KEYS.items()}
    return {name: key for name, key in (usual | given).items() if key}


def _column_name(name: str) -> str:
    for column, spellings in KEYS.items():
        if name in spellings:
            return column
    raise ValueError(f"keys must name columns among {', '.join(list(KEYS)[:-1])}, got {name!r}.")


def check_unrecognised(path: str | os.PathLike[str], columns: Columns, found: list[str], keys: Keys) -> None:
    """Raise if next states or episode ends are missing, but an array under an unknown key could hold them."""
    settled, used = {*columns, *map(_column_name, keys)}, _chosen_keys(path, found, keys).values()
    if ("next_state" in settled and "next_state" in columns) or not {"state", "reward"} <= columns.keys():
        return
    for key in found:
        if key in used or "/" in key:  # a slash marks D4RL's metadata
            continue
        try:
            with _opened(path) as archive:
                array = archive[key]
        except ValueError:  # an array of objects, which cannot be a column
            continue
        is_column = array.size == columns["reward"].size and array.shape[:1] == columns["reward"].shape[:1]
        marks = is_column and (array.dtype.kind in "biuUS" or (array == array.round()).all())
        if marks and not settled & {"truncated", "episode", "episode_start"}:
            name = "truncated" if np.isin(array, (0, 1)).all() else "episode"
        elif array.shape == columns["state"].shape and "next_state" not in settled:
            name = "next_state"
        else:
            continue
        raise ValueError(
            f"it has no {KEYS[name][0]}, and the array {key!r} has their shape. Pass keys={{{name!r}: {key!r}}} if "
            f"it holds them, or keys={{{name!r}: None}} if not."
        )


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a complete .npz file of rectangular, numeric arrays: {error}.") from None
