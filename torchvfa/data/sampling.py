"""Drawing samples from data that may be too large to hold."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from torchvfa.data.transitions import Batches, Transitions

_GOLDEN = 0.618034  # its multiples, modulo 1, are evenly spread and have no period


class _Rows(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any) -> Self: ...


Rows = TypeVar("Rows", bound=_Rows)


def shuffled(count: int, generator: torch.Generator, device: torch.device) -> Tensor:
    """A random permutation, the same on every device."""
    return torch.randperm(count, generator=generator, device=generator.device).to(device)


def reservoir_sample(
    batches: Iterable[Rows], size: int, generator: torch.Generator, join: Callable[[list[Rows]], Rows]
) -> tuple[Rows, int]:
    """Up to ``size`` rows, drawn uniformly in one pass and kept in order, and the total number of rows.

    Args:
        batches: At least one batch of any kind of rows.
        join: A function that concatenates batches, such as `Transitions.cat`.
    """
    parts: list[Rows] = []
    keys: list[Tensor] = []
    seen = held = 0

    def thin() -> tuple[Rows, Tensor]:
        rows, all_keys = parts[0] if len(parts) == 1 else join(parts), torch.cat(keys)
        if len(rows) <= size:
            return rows, all_keys
        kept = all_keys.topk(size, sorted=False).indices.sort().values
        return rows[kept], all_keys[kept]

    for batch in batches:
        parts.append(batch)
        keys.append(torch.rand(len(batch), generator=generator, dtype=torch.float64, device=generator.device))
        seen += len(batch)
        held += len(batch)
        if held > 2 * size:
            rows, their_keys = thin()
            parts, keys, held = [rows], [their_keys], size
    return thin()[0], seen


def spread_rows(n: int, size: int, device: torch.device) -> Tensor | slice:
    """At most ``size`` of ``n`` row indices, spread evenly but not periodically.

    Unlike a random sample, this needs no seed and leaves no large gap.
    """
    if n <= size:
        return slice(None)
    places = torch.arange(size, device=device, dtype=torch.float64)
    return ((places + (places * _GOLDEN).frac()) * (n / size)).long().unique()


def spread_sample(batches: Batches, size: int) -> Transitions:
    """The `spread_rows` of a stream, in two passes."""
    parts, start = [], 0
    rows = spread_rows(sum(map(len, batches)), size, torch.device("cpu"))
    if isinstance(rows, slice):
        return batches.whole()
    for batch in batches:
        mine = rows[(start <= rows) & (rows < start + len(batch))] - start
        parts += [batch[mine.to(batch.state.device)]] if len(mine) else []
        start += len(batch)
    return Transitions.cat(parts)
