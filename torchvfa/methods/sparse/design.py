"""The design matrix of a sparse method: the features of all transitions, standardised, and products with them."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.inputs import check_memory
from torchvfa.linalg import thin_product
from torchvfa.methods.core.coverage import find_gaps
from torchvfa.methods.core.feature_table import Chunk, FeatureTable, entries
from torchvfa.methods.core.moments import groups, take
from torchvfa.methods.core.scales import FeatureScales
from torchvfa.solvers.features import select_sparse

_FLAT = 1e-24  # a variance below this share of the mean square is rounding error
_PIECE_ROWS = 512  # transitions whose features stay in the processor's cache


class WholeTable(FeatureTable):
    """A `FeatureTable` that holds all of the transitions in one cached chunk."""

    _design: "Design | None" = None

    def extend(self, batches: Iterable[Transitions]) -> None:
        super().extend(batches)
        self._design = None

    def __iter__(self) -> Iterator[Chunk]:
        if self._sources_kept < len(self._sources):
            batches = [chunk.data for chunk in self.kept]
            self._check_room(sum(map(len, batches)))
            new = [batch for source in self._sources[self._sources_kept :] for batch in source]
            data = Transitions.cat(batches + new, renumber=False)
            phi, next_phi = self._join(itertools.chain(self.kept, self._compute([new])), len(data))
            self.kept = [Chunk(data, phi, next_phi)]
            self._sources_kept = len(self._sources)
        return iter(self.kept)

    def _check_room(self, rows: int) -> None:
        rows += sum(len(batch) for source in self._sources[self._sources_kept :] for batch in source)
        check_memory(
            f"Holding {self.k:,} features of {rows:,} transitions",
            4 * rows * entries(self._probe) // len(self._probe),
            "Use fewer transitions or features, or sparse features, or LSTD, which streams.",
            device=self._probe.device,
        )

    def _join(self, chunks: Iterator[Chunk], rows: int) -> Iterable[Tensor]:
        """Φ and Φ′ of all the chunks. Dense ones are copied into place one by one, which halves the peak memory."""
        if self._probe.layout != torch.strided:
            return map(torch.cat, zip(*((chunk.phi, chunk.next_phi) for chunk in chunks), strict=True))
        both, end = self._probe.new_empty(2, rows, self.k), 0
        for chunk in chunks:
            start, end = end, end + len(chunk.data)
            both[0, start:end], both[1, start:end] = chunk.phi, chunk.next_phi
        return both.unbind()

    def design(self, outputs: int, standardize: bool) -> "Design":
        """The `Design` of all the transitions, which is cached."""
        self._design = self._design or Design(next(iter(self)), outputs, standardize)
        return self._design


class Design:
    """The standardised features (φ − mean)·gain. Weight ``a·k + j`` belongs to feature j of output a.

    Standardising gives each feature a mean square of one. If one feature is constant, it is the intercept, and the
    others are centred as well. The standardised matrix is never stored, so sparse features stay sparse.

    Attributes:
        constant: The index of the constant feature, or None.
        gaps: Which actions are untried where.
        spreads: Each standardised feature's root mean square.
        floors: A lower limit for that, from `FeatureScales.floors`.
    """

    def __init__(self, chunk: Chunk, outputs: int, standardize: bool) -> None:
        self.chunk, self.outputs, self.k = chunk, outputs, chunk.phi.shape[1]
        phi, action = chunk.phi, chunk.data.action
        action = torch.zeros_like(chunk.data.reward, dtype=torch.int64) if outputs == 1 or action is None else action
        # Solvers run in inference mode, which cannot transpose a sparse tensor made outside it.
        self._blocks = [(rows, take(phi, rows).t()) for _, rows in groups(action, outputs)]
        self._next_block = chunk.next_phi.t()
        with phi.device:
            scales = FeatureScales()
        scales.reset(self.k, outputs)
        pieces = (
            [(phi, action)] if phi.is_sparse else zip(phi.split(_PIECE_ROWS), action.split(_PIECE_ROWS), strict=True)
        )
        for piece in pieces:
            scales.add(*piece)
        self.gaps = find_gaps(scales)
        squares, floors = scales.mean_squares, scales.floors(len(phi) ** -0.5)
        self.constant: int | None = None
        self.mean, self.gain = torch.zeros_like(squares), torch.ones_like(squares)
        if standardize:
            squares = self._center(scales.signed / len(phi), squares)
            self.gain = squares.maximum(floors).rsqrt().where(squares > 1e-300, 0)
        self.spreads, self.floors = squares.sqrt() * self.gain, floors.sqrt() * self.gain

    def _center(self, mean: Tensor, squares: Tensor) -> Tensor:
        """Look for an intercept, and return the mean squares about the mean if there is one, or else about zero."""
        phi, live = self.chunk.phi, ~self.chunk.data.terminated
        variance = squares - mean.square()
        narrow = (variance < 1e-6 * squares).nonzero()[:, 0]  # where that subtraction loses its digits
        variance[narrow] = (_columns(phi, narrow) - mean[narrow]).square().mean(0)
        drift = ((_columns(self.chunk.next_phi, narrow) - mean[narrow]) * live[:, None]).square().mean(0)
        flat = narrow[variance[narrow] + drift <= _FLAT * squares[narrow]]
        if not len(flat):
            return squares
        self.constant = int(flat[squares[flat].argmax()])
        self.mean, self._level = mean, float(mean[self.constant])
        variance = variance.where(variance > _FLAT * squares, 0)
        mean[self.constant], variance[self.constant] = 0, squares[self.constant]
        return variance

    def columns(self, phi: Tensor, features: Tensor) -> Tensor:
        """The dense, standardised columns at ``features`` of the chunk's ``phi`` or ``next_phi``."""
        return _columns(phi, features).sub_(self.mean[features]).mul_(self.gain[features])

    def correlate(self, errors: Tensor) -> Tensor:
        """Φₐᵀ·errors over each output's own transitions: from ``(n, m)`` to ``(outputs·k, m)``."""
        return torch.cat([self._times(block, take(errors, rows)) for rows, block in self._blocks])

    def correlate_next(self, errors: Tensor) -> Tensor:
        """Φ′ᵀ·errors: from ``(n, m)`` to ``(k, m)``."""
        return self._times(self._next_block, errors)

    def _times(self, block: Tensor, errors: Tensor) -> Tensor:
        product = torch.sparse.mm(block, errors) if block.is_sparse else thin_product(errors.T, block.T).T
        return product.addr_(self.mean, errors.sum(0), alpha=-1).mul_(self.gain[:, None])

    def standard(self, rows: Tensor) -> Chunk:
        """The transitions at ``rows``, with dense, standardised features."""
        pair = self.chunk.phi, self.chunk.next_phi
        phi, next_phi = (take(part, rows).to_dense().sub_(self.mean).mul_(self.gain) for part in pair)
        return Chunk(self.chunk.data[rows], phi, next_phi)

    def values(self, x: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The ``(n, outputs, m)`` values of ``(outputs·k, m)`` weights at the states and at the successors."""
        weights = x.view(self.outputs, self.k, -1).transpose(0, 1).flatten(1)
        used = weights.any(1).nonzero()[:, 0]
        now, after = (
            self.columns(take(phi, rows), used) @ weights[used] for phi in (self.chunk.phi, self.chunk.next_phi)
        )
        return now.view(len(now), self.outputs, -1), after.view(len(now), self.outputs, -1)

    def to_weights(self, x: Tensor) -> Tensor:
        """The ``(k, outputs)`` weights of the original features, from ``(outputs·k,)`` weights of standardised ones."""
        weights = x.view(self.outputs, -1).T * self.gain[:, None]
        if self.constant is not None:
            weights[self.constant] -= self.mean @ weights / self._level
        return weights

    def from_weights(self, weights: Tensor) -> Tensor:
        """The inverse of `to_weights`."""
        weights = weights.view(self.k, -1).clone()
        if self.constant is not None:
            weights[self.constant] += self.mean @ weights / self._level
        return (weights / self.gain[:, None]).where(self.gain[:, None] > 0, 0).T.flatten()


def _columns(phi: Tensor, features: Tensor) -> Tensor:
    if phi.is_sparse:
        return select_sparse(phi, 1, features).to_dense()
    return phi.gather(1, features.expand(len(phi), -1))  # unlike index_select, this reads along the rows
