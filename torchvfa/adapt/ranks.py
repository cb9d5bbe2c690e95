"""Keeping the ranks of a distributed run in step. Outside such a run these do nothing."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed


def pooled(rows: Tensor, group: Any) -> Tensor:
    """The rows of all ranks, which may have different numbers of them."""
    if not _running():
        return rows
    parts: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(parts, rows.cpu(), group)
    return torch.cat(parts).to(rows)


def add_up(tensors: Iterable[Tensor], group: Any) -> None:
    """Overwrite contiguous ``tensors`` with their sums over all ranks."""
    for tensor in tensors if _running() else ():
        distributed.all_reduce(tensor, group=group)


def follow_first(tensors: Iterable[Tensor], group: Any) -> None:
    """Overwrite contiguous ``tensors`` with the first rank's."""
    for tensor in tensors if _running() else ():
        distributed.broadcast(tensor, group=group, group_src=0)


def _running() -> bool:
    return distributed.is_available() and distributed.is_initialized()
