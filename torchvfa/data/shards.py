"""Re-iterables of `Transitions` that hold one batch in memory at a time, alone or under a DataLoader."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gymnasium import Space
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from torchvfa.data import files
from torchvfa.data.npz_keys import Keys
from torchvfa.data.spaces import Spaces
from torchvfa.data.transitions import Transitions
from torchvfa.inputs import check_count

# torch's documented way to batch a new type: `DataLoader(transitions, batch_size=n)` then yields `Transitions`.
default_collate_fn_map[Transitions] = lambda rows, **_: Transitions.cat(rows, renumber=False)


class Shards(IterableDataset[Transitions]):
    """The ``.npz`` files under a folder, one batch each, ordered by name with 2 before 10.

    Args:
        path: The folder, or a single file.
        keys, action_space, grid_points: As for `Transitions.load`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        keys: Keys | None = None,
        action_space: Space | None = None,
        grid_points: int | None = None,
    ) -> None:
        root = Path(path)
        found = (file for file in root.rglob("*") if file.suffix.lower() == ".npz" and not file.name.startswith("."))
        self.paths = [root] if root.is_file() else sorted(found, key=_natural_order)
        if not self.paths:
            state = "which holds none" if root.exists() else "which does not exist"
            raise FileNotFoundError(f"path must be a folder of .npz files, got {root}, {state}.")
        self._options: dict[str, Any] = {"keys": keys, "action_space": action_space, "grid_points": grid_points}
        # The first shard need not hold every action.
        self._n_actions = max(files.count_actions(path, keys or {}) for path in self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[Transitions]:
        for path in _workers_share(self.paths):
            batch = Transitions.load(path, **self._options)
            if batch.action is not None and batch.spaces.action_space is None and not batch.spaces.action_labels:
                batch.spaces = batch.spaces.merge(Spaces(batch.spaces.state_size, self._n_actions))
            yield batch


def read_data(path: str | os.PathLike[str], columns: dict[str, Any]) -> Transitions | Shards:
    """The transitions in a file, or a stream of those in a folder."""
    path = Path(path).expanduser()
    return Shards(path, **columns) if path.is_dir() else Transitions.load(path, **columns)


class MinariBatches(IterableDataset[Transitions]):
    """A Minari dataset, in batches of whole episodes.

    Args:
        dataset: A ``MinariDataset``, or the id of a local one.
        rows: The approximate number of transitions in a batch.
        grid_points: For Box actions, the number of grid values per dimension.
    """

    def __init__(self, dataset: Any, *, rows: int = 65_536, grid_points: int | None = None) -> None:
        self.dataset, self.grid_points = files.open_minari(dataset), grid_points
        episodes = list(self.dataset.episode_indices)
        size = max(check_count("rows", rows) * len(episodes) // max(self.dataset.total_steps, 1), 1)
        self._groups = [episodes[first : first + size] for first in range(0, len(episodes), size)]

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Transitions]:
        for group in _workers_share(self._groups):
            yield Transitions(
                **files.read_episodes(self.dataset, self.dataset.iterate_episodes(group), self.grid_points)
            )


def _workers_share(items: Sequence[Any]) -> Sequence[Any]:
    """The items that this DataLoader worker reads, so that none is read twice."""
    worker = get_worker_info()
    return items if worker is None else items[worker.id :: worker.num_workers]


def _natural_order(path: Path) -> list[str | int]:
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", str(path)))]
