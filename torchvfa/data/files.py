"""Reading and writing transitions. Readers return the arguments of `Transitions`."""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from torchvfa.data.spaces import Spaces
from torchvfa.inputs import as_flags, as_tensor

NPZ_FORMAT = 1
_KEYS = {
    "state": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_state": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
    "episode": "episodes",
    "action_probability": "action_probabilities",
}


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
    arrays: dict[str, Any] = {_KEYS[name]: column.cpu().numpy() for name, column in columns.items()}
    with atomic_write(path) as file:
        np.savez(file, **arrays, torchvfa=json.dumps({"format": NPZ_FORMAT, "spaces": spaces.as_dict()}))


def read_npz(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a file of `write_npz`, or one written elsewhere with the same keys."""
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            found = archive.files
            columns: dict[str, Any] = {name: archive[key] for name, key in _KEYS.items() if key in found}
            header = json.loads(archive["torchvfa"].item()) if "torchvfa" in found else None
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a complete .npz file of numeric arrays: {error}.") from None
    missing = [_KEYS[name] for name in ("state", "reward", "terminated") if name not in columns]
    if missing:
        raise ValueError(f"{path} lacks the key {' and '.join(missing)}; it has {', '.join(found) or 'none'}.")
    if header:
        if header["format"] > NPZ_FORMAT:
            raise ValueError(
                f"{path} has format {header['format']}, from a later release. Upgrade torchvfa to read it."
            )
        columns["spaces"] = Spaces(**header["spaces"])
    return columns if "next_state" in columns else _with_successors(columns)


def _with_successors(columns: dict[str, Any]) -> dict[str, Any]:
    """Take each successor from the following row.

    An episode's last row has none. It is kept if terminal, since no successor is needed there, and otherwise dropped.
    """
    n = len(as_tensor("observations", columns["state"]))
    for name, column in columns.items():
        if name in _KEYS and column.shape[:1] != (n,):
            raise ValueError(f"{_KEYS[name]} must have {n} rows, like observations, got shape {column.shape}.")
    terminated = as_flags("terminals", columns["terminated"]).numpy()
    last = terminated | as_flags("timeouts", columns.get("truncated", np.zeros(n))).numpy()
    last[-1:] = True
    if "episode" in columns:
        last[:-1] |= np.diff(columns["episode"].ravel()) != 0
    dropped = last & ~terminated
    derived = {"next_state": columns["state"][np.arange(n) + ~last], "truncated": np.roll(dropped, -1) & ~last}
    columns = {"episode": np.cumsum(last) - last} | columns | derived
    return {name: column[~dropped] if name in _KEYS else column for name, column in columns.items()}


def read_minari(dataset: Any) -> dict[str, Any]:
    """Read the episodes of a Minari dataset with discrete actions."""
    if not hasattr(dataset, "iterate_episodes"):
        raise TypeError(f"dataset must be a MinariDataset, from minari.load_dataset, got {type(dataset).__name__}.")
    if not isinstance(dataset.action_space, Discrete):
        raise ValueError(f"dataset's action space must be Discrete, got {dataset.action_space}.")
    spaces = Spaces.from_gymnasium(dataset.observation_space, dataset.action_space)
    episodes = []
    for number, episode in enumerate(dataset.iterate_episodes()):
        steps = len(episode.rewards)
        observations = iterate(batch_space(dataset.observation_space, steps + 1), episode.observations)
        states = np.stack([spaces.encode(observation) for observation in observations])
        episodes.append(
            {
                "state": states[:-1],
                "next_state": states[1:],
                "action": episode.actions - dataset.action_space.start,
                "reward": episode.rewards,
                "terminated": episode.terminations,
                "truncated": episode.truncations,
                "episode": np.full(steps, number),
            }
        )
    if not episodes:
        raise ValueError("dataset must hold at least one episode, got none.")
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]} | {"spaces": spaces}
