"""Reading and writing transitions. Readers return the arguments of `Transitions`."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from torchvfa.data.actions import GridPoints
from torchvfa.data.npz_keys import KEYS, Columns, Keys, check_unrecognised, read_arrays
from torchvfa.data.spaces import Spaces
from torchvfa.inputs import as_flags, as_indices, as_tensor, as_vector, check_finite
from torchvfa.migrations import FORMAT, check_format


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that replaces ``path`` only once it is complete."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_npz(path: str | os.PathLike[str], columns: dict[str, Tensor], spaces: Spaces) -> None:
    """Write columns under their conventional keys, with the spaces as JSON under ``torchvfa``."""
    arrays: dict[str, Any] = {KEYS[name][0]: column.cpu().numpy() for name, column in columns.items()}
    with atomic_write(path) as file:
        np.savez(file, **arrays, torchvfa=json.dumps({"format": FORMAT, "spaces": spaces.as_dict()}))


def read_npz(path: str | os.PathLike[str], keys: Keys, action_space: Space | None, grid_points: GridPoints) -> Columns:
    """Read a file of `write_npz`, or one written elsewhere. The arguments are those of `Transitions.load`."""
    columns, found = read_arrays(path, KEYS, keys)
    try:
        if "header" not in columns:
            check_unrecognised(path, columns, found, keys)
            return _from_foreign(columns, found, action_space, grid_points)
        header = json.loads(columns.pop("header").item())
        check_format("it", header["format"])
        _check_keys(columns, found)
        columns = columns if "next_state" in columns else _with_successors(columns)
        return columns | {"spaces": Spaces(**header["spaces"])}
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def count_actions(path: str | os.PathLike[str], keys: Keys) -> int:
    """One more than the largest action in a file, or 0, without reading its other arrays."""
    action = read_arrays(path, ["action"], keys)[0].get("action", np.empty(0))
    return int(as_tensor(f"{path}'s actions", action).nan_to_num().max()) + 1 if action.size else 0


def _check_keys(columns: Columns, found: list[str]) -> None:
    missing = [KEYS[name][0] for name in ("state", "reward", "terminated") if name not in columns]
    if missing:
        doubt = " dones may mark time limits too. Add timeouts, or if it does not, rename it." * ("done" in columns)
        raise ValueError(f"it lacks the key {' and '.join(missing)}; it has {', '.join(found) or 'none'}.{doubt}")


def _from_foreign(columns: Columns, found: list[str], action_space: Space | None, grid_points: GridPoints) -> Columns:
    if "terminated" not in columns and {"done", "truncated"} <= columns.keys():  # as Stable-Baselines3 keeps them
        done = as_flags("dones", columns["done"])
        columns["terminated"] = (done & ~as_flags("timeouts", columns["truncated"], length=len(done))).numpy()
    _check_keys(columns, found)
    n = len(as_vector("rewards", columns["reward"]))
    for name, column in columns.items():
        if column.shape[:1] != (n,) and (
            name not in ("state", "action_mask") or "next_state" in columns or not column.ndim
        ):
            raise ValueError(f"{KEYS[name][0]} must have {n} rows, like rewards, got shape {column.shape}.")
    if not n:
        raise ValueError("it holds no rows.")
    for name in ("terminated", "truncated"):
        columns[name] = as_flags(KEYS[name][0], columns.get(name, np.zeros(n))).numpy()
    columns = _with_marked_ends(columns)
    columns["state"] = check_finite("observations", _flat("observations", columns["state"])).numpy()
    columns = _with_episodes(columns) if "next_state" in columns else _with_successors(columns)
    if action_space is not None and "action" in columns:
        described = Spaces.from_gymnasium(Discrete(1), action_space, grid_points=grid_points)
        spaces = Spaces(columns["state"].shape[1], described.n_actions, None, described.action_space)
        return columns | spaces.actions.encode(columns["action"]) | {"spaces": spaces}
    try:
        as_indices("actions", columns.get("action", []))
    except ValueError as error:
        raise ValueError(f"{error} For other actions, pass their Gymnasium space as action_space=.") from None
    return columns


def _with_marked_ends(columns: Columns) -> Columns:
    """Merge ``dones`` and ``episode_starts`` into ``truncated``, and group interleaved rows by episode if needed."""
    cut = np.zeros_like(columns["truncated"])
    if "done" in columns:
        cut |= as_flags("dones", columns.pop("done")).numpy()
    if "episode_start" in columns:
        cut[:-1] |= as_flags("episode_starts", columns.pop("episode_start")).numpy()[1:]
    columns["truncated"] = columns["truncated"] | (cut & ~columns["terminated"])
    if "episode" not in columns:
        return columns
    ids, first, number = np.unique(columns["episode"].ravel(), return_index=True, return_inverse=True)
    if ids.dtype.kind in "US":
        columns["episode"] = number
    if "next_state" in columns or np.count_nonzero(np.diff(number)) < len(ids):
        return columns
    if len(columns["state"]) != len(number):
        raise ValueError("its episodes are interleaved, so it needs next_observations or one observation a row.")
    order = first[number].argsort(kind="stable")
    return {name: column[order] for name, column in columns.items()}


def _flat(key: str, states: np.ndarray) -> Tensor:
    return as_tensor(key, states).reshape(len(states), -1)


def _episode_ends(columns: Columns) -> np.ndarray:
    ends = columns["terminated"] | columns["truncated"]
    ends[-1] = True
    if "episode" in columns:
        ends[:-1] |= np.diff(columns["episode"].ravel()) != 0
    return ends


def _with_episodes(columns: Columns) -> Columns:
    """Fill in any missing next states of terminal rows, and number the episodes if the rows are in their order."""
    state, successor = columns["state"], _flat("next_observations", columns["next_state"]).numpy()
    if successor.shape != state.shape:
        raise ValueError(f"next_observations must have shape {state.shape}, like observations, got {successor.shape}.")
    successor = np.where(columns["terminated"][:, None] & np.isnan(successor), state, successor)
    check_finite("next_observations", as_tensor("next_observations", successor))
    ends = _episode_ends(columns)
    joined = (successor[:-1].astype(np.float32) == state[1:].astype(np.float32)).all(1)
    in_order = not ends.all() and (joined | ends[:-1]).all()
    numbered = {"episode": np.cumsum(ends) - ends} if in_order else {}
    return numbered | columns | {"state": state, "next_state": successor}


def _with_successors(columns: Columns) -> Columns:
    """Take each next state from the following observation.

    Unless each episode has one more observation than it has steps, its last row has no next state. That row is kept if
    it is terminal, since none is needed there, and otherwise dropped.
    """
    observations, ends = columns["state"], _episode_ends(columns)
    n, episode = len(ends), np.cumsum(ends) - ends
    columns = {"episode": episode} | columns
    # The mask, like the state, belongs to an observation, so the next mask is the following observation's.
    sides = [name for name in ("state", "action_mask") if name in columns and f"next_{name}" not in columns]
    sides = [name for name in sides if len(columns[name]) == len(observations)]
    if len(observations) == n + ends.sum():
        rows = np.arange(n) + episode
        successors = {f"next_{name}": columns[name][rows + 1] for name in sides}
        return columns | successors | {name: columns[name][rows] for name in sides}
    if len(observations) != n:
        raise ValueError(
            f"observations must have {n} rows, like rewards, or {n + ends.sum()} with each episode's last observation, "
            f"got {len(observations)}."
        )
    dropped = ends & ~columns["terminated"]
    if dropped.all():
        raise ValueError("it lacks the key next_observations, and no row is followed by another of its episode.")
    columns |= {f"next_{name}": columns[name][np.arange(n) + ~ends] for name in sides}
    columns["truncated"] = np.roll(dropped, -1) & ~ends
    return {name: column[~dropped] for name, column in columns.items()}


def open_minari(dataset: Any) -> Any:
    """A Minari dataset, given one or the id of a local one."""
    if isinstance(dataset, str):
        try:
            import minari

            return minari.load_dataset(dataset)
        except ImportError as error:
            raise ImportError(f"Minari datasets need an extra ({error}): pip install 'torchvfa[minari]'") from None
    if not hasattr(dataset, "iterate_episodes"):
        raise TypeError(f"dataset must be a MinariDataset or the id of one, got {type(dataset).__name__}.")
    return dataset


def read_minari(dataset: Any, *, grid_points: GridPoints = None) -> Columns:
    """Read all episodes of a Minari dataset. Box actions are rounded to a grid of ``grid_points`` per dimension."""
    dataset = open_minari(dataset)
    return read_episodes(dataset, dataset.iterate_episodes(), grid_points)


def read_episodes(dataset: Any, episodes: Iterable[Any], grid_points: GridPoints) -> Columns:
    """Read some episodes of a Minari dataset."""
    spaces = Spaces.from_gymnasium(dataset.observation_space, dataset.action_space, grid_points=grid_points)
    parts = []
    for episode in episodes:
        steps, states = len(episode.rewards), episode.observations
        if not isinstance(dataset.observation_space, Box):
            observations = iterate(batch_space(dataset.observation_space, steps + 1), states)
            states = np.stack([spaces.encode(observation) for observation in observations])
        parts.append(
            {
                "state": states[:-1],
                "next_state": states[1:],
                "action": episode.actions,
                "reward": episode.rewards,
                "terminated": episode.terminations,
                "truncated": episode.truncations,
                "episode": np.full(steps, episode.id),
            }
        )
        if "action_mask" in (episode.infos or {}):
            masks = np.stack([spaces.actions.read_mask(mask) for mask in episode.infos["action_mask"]])
            parts[-1] |= {"action_mask": masks[:-1], "next_action_mask": masks[1:]}
    if not parts:
        raise ValueError("dataset must hold at least one episode, got none.")
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return columns | spaces.actions.encode(columns["action"]) | {"spaces": spaces}
