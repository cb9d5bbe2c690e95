"""The features of a data set's states and successors, computed in chunks and cached if they fit."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa.data import Policy, Transitions
from torchvfa.data.states import stack_states
from torchvfa.distributed import ALONE
from torchvfa.functional.actions import greedy_actions, narrow
from torchvfa.linalg import thin_product
from torchvfa.methods.core.backup import Backup
from torchvfa.methods.core.coverage import tried_actions
from torchvfa.methods.core.sharding import Sharding

Target = Policy | Tensor | None  # a policy, or ``(k, n_actions)`` weights that stand for their greedy policy

_CHUNK_ENTRIES = 2**19  # 4 MB of features, which stay in the processor's cache
_MIN_CHUNK_ROWS = 1024  # fewer transitions would make the matrix products slow


@dataclass(frozen=True)
class Chunk:
    """``m`` transitions, with the ``(m, k)`` features of their states and successors, dense or sparse.

    ``next_phi`` is arbitrary where the episode terminated.
    """

    data: Transitions
    phi: Tensor
    next_phi: Tensor
    _recent: list["Prediction"] = field(default_factory=list, repr=False)
    _allowed: list[tuple[Tensor, Tensor | None]] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, data: Transitions, features: Callable[[Tensor], Tensor]) -> "Chunk":
        """Evaluate ``features``, skipping terminal states, and successors that are also the next transition's state."""
        states, successor = stack_states(data.state, data.next_state, data.continues, ~data.terminated)
        table = features(states)
        table = table.to_sparse_coo() if table.layout != torch.strided else table
        phi = (
            table.index_select(0, torch.arange(len(data), device=states.device))
            if table.is_sparse
            else table[: len(data)]
        )
        return cls(data, phi, table.index_select(0, successor))

    def backup(
        self, policy: Target, *, gamma: float, lam: float = 0.0, n_actions: int | None, gaps: Tensor | None = None
    ) -> Backup:
        """As `Backup.of`. ``policy`` may also be ``(k, n_actions)`` weights, whose greedy policy avoids ``gaps``."""
        if isinstance(policy, Tensor):
            probs = one_hot(self.predict(policy, gaps).greedy, policy.shape[1]).double()
            return Backup.toward(self.data, probs, gamma=gamma, lam=lam)
        return Backup.of(self.data, policy, gamma=gamma, lam=lam, n_actions=n_actions)

    def predict(self, weights: Tensor, gaps: Tensor | None = None) -> "Prediction":
        """The values of ``(k, outputs)`` weights. The last two results are cached for policy iteration."""
        allowed = self.allowed(gaps)
        for prediction in self._recent:
            if prediction.next_mask is allowed and torch.equal(prediction.weights, weights):
                return prediction
        self._recent[:] = [*self._recent[-1:], Prediction(self.phi, self.next_phi, weights.clone(), allowed)]
        return self._recent[-1]

    def allowed(self, gaps: Tensor | None) -> Tensor | None:
        """The actions open to a greedy policy at the successors: legal and tried, or just legal if none is both."""
        if gaps is None or not len(gaps):
            return self._legal
        if not (self._allowed and torch.equal(self._allowed[0][0], gaps)):
            tried = tried_actions(self.next_phi, gaps)
            mask = tried if self._legal is None else narrow(self._legal, tried)
            self._allowed[:] = [(gaps.clone(), None if mask.all() else mask)]
        return self._allowed[0][1]

    @cached_property
    def _legal(self) -> Tensor | None:
        return self.data.next_legal

    @property
    def entries(self) -> int:
        """Roughly how many float64 numbers it takes to hold the chunk."""
        return 2 * (entries(self.phi) + self.data.state.numel()) + 4 * len(self.data)


@dataclass(frozen=True)
class Prediction:
    """The values of some weights on a chunk. Each is computed on first use."""

    phi: Tensor
    next_phi: Tensor
    weights: Tensor
    next_mask: Tensor | None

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
        """``(m,)``, the greedy actions at the successors, among those in ``next_mask``."""
        return greedy_actions(self.next_values.contiguous(), self.next_mask)

    def _apply(self, phi: Tensor) -> Tensor:
        # With the outputs along the slow axis, the product and reductions over them are several times faster.
        return phi @ self.weights if phi.is_sparse else thin_product(self.weights.T, phi.T).T


def entries(matrix: Tensor) -> int:
    """How many float64 numbers it takes to hold a dense or sparse matrix."""
    return matrix.numel() if matrix.layout == torch.strided else 3 * matrix._nnz()  # noqa: SLF001  (torch has no other name)


class FeatureTable:
    """A re-iterable of `Chunk`. It computes the features once if they fit in ``room``, and otherwise in every pass.

    Args:
        features: From ``(n, d)`` states to checked ``(n, k)`` float64 features.
        batches: A re-iterable of checked batches.
        room: How many float64 numbers it may cache.
        sharding: If given, the table holds only this rank's share of the transitions.

    Attributes:
        k: The number of features.
        kept: After a pass, the cached chunks: the first ones, as many as fit and at least one.
        communicator: The ranks over which sums on this table must be added up.
    """

    def __init__(
        self,
        features: Callable[[Tensor], Tensor],
        batches: Iterable[Transitions],
        *,
        room: float = 2**22,
        sharding: Sharding | None = None,
    ) -> None:
        self.features, self.room = features, room
        first = next(iter(batches))
        # Features cost about the same for a small batch as for two states, so such a batch is its own probe.
        whole = isinstance(batches, list) and len(batches) == 1 and len(first) <= _MIN_CHUNK_ROWS and not sharding
        self.kept: list[Chunk] = [Chunk.of(first, features)] if whole else []
        self._probe = self.kept[0].phi if whole else features(first.state[:2])
        self.k, self.device = self._probe.shape[1], self._probe.device
        self._sharding, self.communicator = sharding, sharding.communicator if sharding else ALONE
        self._sources = [batches]
        self._sources_kept = int(whole)

    def extend(self, batches: Iterable[Transitions]) -> None:
        """Append transitions."""
        self._sources.append(batches)
        self.kept = self.kept if self._sources_kept else []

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
        batches = itertools.chain(*sources)
        for batch in self._sharding(batches) if self._sharding else batches:
            for start in range(0, len(batch), size):
                yield Chunk.of(batch[start : start + size], self.features)
