"""The features of transitions, a chunk of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions
from torchvfa.functional import greedy_actions
from torchvfa.methods.targets import Backup
from torchvfa.products import thin_product

_CHUNK_ENTRIES = 2**19
_MIN_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Chunk:
    """Some rows with their ``(m, k)`` features, dense or sparse. ``next_phi`` means nothing where a row terminated."""

    data: Transitions
    phi: Tensor
    next_phi: Tensor
    _recent: list["Prediction"] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, data: Transitions, features: Callable[[Tensor], Tensor]) -> "Chunk":
        """Evaluate ``features``, except at terminal states and at successors that the next row starts from."""
        m = len(data)
        rows = torch.arange(m, device=data.state.device)
        unseen = ~(data.continues | data.terminated)
        table = features(torch.cat([data.state, data.next_state[unseen]]))
        table = table.to_sparse_coo() if table.layout != torch.strided else table
        successors = torch.where(unseen, m - 1 + unseen.cumsum(0), rows + ~data.terminated)
        phi = table.index_select(0, rows) if table.is_sparse else table[:m]
        return cls(data, phi, table.index_select(0, successors))

    def backup(self, policy: Policy | Tensor | None, *, gamma: float, lam: float, n_actions: int | None) -> Backup:
        """As `Backup.of`, where ``(k, n_actions)`` weights may stand for the policy that is greedy in them."""
        if not isinstance(policy, Tensor):
            return Backup.of(self.data, policy, gamma=gamma, lam=lam, n_actions=n_actions)
        greedy = torch.nn.functional.one_hot(self.predict(policy).greedy, policy.shape[1])
        return Backup.toward(self.data, greedy.double(), gamma=gamma, lam=lam)

    def predict(self, weights: Tensor) -> "Prediction":
        """What ``(k, outputs)`` weights give here. The last two answers are kept, since policy iteration asks again."""
        for prediction in self._recent:
            if torch.equal(prediction.weights, weights):
                return prediction
        self._recent[:] = [*self._recent[-1:], Prediction(self.phi, self.next_phi, weights.clone())]
        return self._recent[-1]

    @property
    def entries(self) -> int:
        """Roughly how many float64 numbers it takes to hold the chunk."""
        return 2 * (entries(self.phi) + self.data.state.numel()) + 4 * len(self.data)


@dataclass(frozen=True)
class Prediction:
    """The values of some weights on a chunk, each worked out when first asked for."""

    phi: Tensor
    next_phi: Tensor
    weights: Tensor

    @cached_property
    def values(self) -> Tensor:
        """``(m, outputs)``, at the states."""
        return self._apply(self.phi)

    @cached_property
    def next_values(self) -> Tensor:
        """``(m, outputs)``, at the successors."""
        return self._apply(self.next_phi)

    @cached_property
    def greedy(self) -> Tensor:
        """``(m,)``, the greedy actions at the successors."""
        return greedy_actions(self.next_values.contiguous())

    def _apply(self, phi: Tensor) -> Tensor:
        # With the outputs along the slow axis, the product and reductions over them are several times faster.
        return phi @ self.weights if phi.is_sparse else thin_product(self.weights.T, phi.T).T


def backup_at(backup: Backup, rows: Tensor) -> Backup:
    """Some rows of a backup."""
    return Backup(*(column[rows] for column in vars(backup).values()))


def entries(matrix: Tensor) -> int:
    """How many float64 numbers it takes to hold a dense or sparse matrix."""
    return matrix.numel() if matrix.layout == torch.strided else 3 * matrix._nnz()


class FeatureTable:
    """A re-iterable of chunks. It computes features once if all of them fit in ``room``, and else in each pass.

    Args:
        features: From ``(n, d)`` states to checked ``(n, k)`` float64 features.
        batches: A re-iterable of checked batches.
        room: How many float64 numbers it may keep.

    Attributes:
        k: The number of features.
        kept: The leading chunks, as many as fit and at least one, once there has been a pass.
        derived: Whatever a method has worked out from the features alone, and wants again for the next policy.
    """

    def __init__(
        self, features: Callable[[Tensor], Tensor], batches: Iterable[Transitions], *, room: float = 2**22
    ) -> None:
        self.features, self.room = features, room
        self._probe = features(next(iter(batches)).state[:2])
        self.k = self._probe.shape[1]
        self.kept: list[Chunk] = []
        self.derived: dict[str, Any] = {}
        self._sources = [batches]
        self._sources_kept = 0

    def extend(self, batches: Iterable[Transitions]) -> None:
        """Add rows at the end."""
        self._sources.append(batches)
        self.kept = self.kept if self._sources_kept else []
        self.derived.clear()

    def add_up(self, totals: Iterable[Tensor]) -> None:
        """Turn sums over this table's rows into sums over all the data, in place. They differ in a `SharedTable`."""

    def gather(self, value: Any) -> list[Any]:
        """``value`` from each process that holds a share of the data."""
        return [value]

    def __iter__(self) -> Iterator[Chunk]:
        if self.kept and not self._sources_kept:  # an earlier pass ran out of room
            yield from self._compute(self._sources)
            return
        kept = list(self.kept)
        yield from kept
        used = sum(chunk.entries for chunk in kept)
        for chunk in self._compute(self._sources[self._sources_kept :]):
            used += chunk.entries
            if used <= self.room or not kept:
                kept.append(chunk)
            yield chunk
        self.kept, self._sources_kept = kept, len(self._sources) if used <= self.room else 0

    def _compute(self, sources: list[Iterable[Transitions]]) -> Iterator[Chunk]:
        size = max(_CHUNK_ENTRIES // self.k // 2 * 2, _MIN_CHUNK_ROWS)  # even, so that doubled samples stay in pairs
        for batch in (batch for source in sources for batch in source):
            for start in range(0, len(batch), size):
                yield Chunk.of(batch[start : start + size], self.features)
