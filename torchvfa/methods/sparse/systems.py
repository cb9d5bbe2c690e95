"""The linear systems of the sparse methods. They compute columns of A on demand, in blocks over the actions."""

import copy
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchvfa.methods.core import Backup
from torchvfa.methods.core.feature_table import Chunk, entries
from torchvfa.methods.core.moments import Moments, differences, take
from torchvfa.methods.linear.brm import add_residuals, borrowed_terms, pair_weights, partners
from torchvfa.methods.linear.second_draws import SecondDraws
from torchvfa.methods.sparse.design import Design
from torchvfa.solvers import System

_CACHED_ENTRIES = 2**17  # 1 MB of features, which stay in the processor's cache
_PIECE_ROWS = 1024  # enough transitions for fast products, and even, so that double samples stay in pairs


class DesignSystem(System):
    """A system whose unknowns are the weights of a `Design`.

    Attributes:
        intercepts: The indices of the constant feature's weights, for the outputs that have data.
    """

    intercepts: Tensor
    _sizes: Tensor

    def norms(self) -> Tensor:
        return self._sizes


class FormedSystem(DesignSystem):
    """``system`` with A formed in memory, from the `TDSystem.sums` of its transitions, which it overwrites."""

    def __init__(self, system: "TDSystem", sums: Tensor) -> None:
        matrix = sums.div_(system.rows)
        super().__init__(matrix.T if system.symmetric else matrix, system.vector)  # a row is faster to read
        self.intercepts, self._sizes, self.symmetric = system.intercepts, system.norms(), system.symmetric


class TDSystem(DesignSystem):
    """A = ΦᵀW·X and b = ΦᵀW·r, where X = Φ − γΦ′ and W holds the transitions' weights.

    Args:
        design, backup: The features, and how each transition bootstraps.

    Attributes:
        rows: The number of transitions in the system.
    """

    def __init__(self, design: Design, backup: Backup) -> None:
        self.design, self.backup, (self._own, self._ahead) = design, backup, backup.coefficients()
        self._weigh(torch.ones_like(design.chunk.data.terminated))

    def on(self, rows: Tensor) -> Self:
        """The system of the transitions where an ``(n,)`` mask is true."""
        system = copy.copy(self)
        system._weigh(rows)  # noqa: SLF001  (a copy of this object)
        return system

    def sums(self, rows: Tensor) -> Tensor:
        """n·A as a dense matrix, over the transitions where an ``(n,)`` mask is true."""
        with rows.device:
            moments = Moments()
        moments.reset(self.design.k, self.design.outputs)
        for piece in rows.nonzero()[:, 0].split(_PIECE_ROWS):
            self._add(moments, self.design.standard(piece), self.backup[piece])
        return moments.sums.view(len(self), -1)

    def _add(self, moments: Moments, chunk: Chunk, backup: Backup) -> None:
        moments.add(chunk, backup)

    def _weigh(self, rows: Tensor) -> None:
        design, self.rows = self.design, int(rows.sum())
        self._weights = (self._ratios() * rows / self.rows)[:, None]
        self.vector = self._left(design.chunk.data.reward[:, None] * self._weights)[:, 0]
        self.column_cost, self._sizes = entries(design.chunk.phi), self._norms()
        trained = (self._weights * self._own).any(0).nonzero()[:, 0]
        self.intercepts = trained[:0] if design.constant is None else trained * design.k + design.constant

    def columns(self, index: Tensor) -> Tensor:
        return self._left(self._right(index).mul_(self._weights))

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._left_columns(rows).T @ self._right(columns).mul_(self._weights)

    def product(self, x: Tensor) -> Tensor:
        now, after = self.design.values(x)
        return self._left((now * self._own[..., None] - after * self._ahead[..., None]).sum(1) * self._weights)

    def _norms(self) -> Tensor:
        """The columns' norms. A feature's spread is over all transitions, since one action may seldom activate it."""
        shares = (self._weights * self._own).sum(0)
        return torch.outer(shares.sqrt(), self.design.spreads.maximum(self.design.floors)).flatten()

    def _ratios(self) -> Tensor:
        return self.backup.ratio

    def _left(self, errors: Tensor) -> Tensor:
        return self.design.correlate(errors)

    def _left_columns(self, index: Tensor) -> Tensor:
        return self._gather(self.design.chunk.phi, self._own, index)

    def _right(self, index: Tensor) -> Tensor:
        """The ``(n, m)`` columns of X."""
        chunk = self.design.chunk
        return self._gather(chunk.phi, self._own, index).sub_(self._gather(chunk.next_phi, self._ahead, index))

    def _gather(self, phi: Tensor, weights: Tensor, index: Tensor) -> Tensor:
        k = self.design.k
        return self.design.columns(phi, index % k).mul_(weights if weights.shape[1] == 1 else weights[:, index // k])


class ResidualSystem(TDSystem):
    """BRM's A = XᵀW·X and b = XᵀW·r. If samples are ``doubled``, each transition's X multiplies its partner's error."""

    def __init__(self, design: Design, backup: Backup, doubled: bool) -> None:
        self._partner, self.symmetric = partners(design.chunk.data, backup.action) if doubled else None, not doubled
        super().__init__(design, backup)

    def _add(self, moments: Moments, chunk: Chunk, backup: Backup) -> None:
        add_residuals(moments, chunk, backup, self._partner is not None)

    def _norms(self) -> Tensor:
        return self._column_norms(self._ahead)

    def _column_norms(self, aheads: Tensor) -> Tensor:
        """The norms of the columns of X, with ``(n, outputs)`` coefficients ``aheads`` on the successors' features."""
        design, weights, norms = self.design, self._weights[:, 0], []
        size = len(weights) if design.chunk.phi.is_sparse else _CACHED_ENTRIES // design.k + 1
        for own, ahead in zip(self._own.T, aheads.T, strict=True):
            level = own - ahead
            squares = design.mean.square() * (weights @ level.square())
            for rows in (weights * (own + ahead)).nonzero()[:, 0].split(size):
                raw, share = differences(design.chunk, own[rows], ahead[rows], rows), weights[rows]
                squares += (raw * raw).t() @ share - 2 * design.mean * (raw.t() @ (share * level[rows]))
            norms.append((squares.clamp_min(0).sqrt() * design.gain).maximum(design.floors))
        return torch.cat(norms)

    def _ratios(self) -> Tensor:
        return pair_weights(self.design.chunk.data, self.backup.ratio, self._partner)

    def _left(self, errors: Tensor) -> Tensor:
        errors = take(errors, self._partner)
        return self.design.correlate(errors) - self._left_ahead(errors)

    def _left_ahead(self, errors: Tensor) -> Tensor:
        return torch.cat([self.design.correlate_next(errors * weights[:, None]) for weights in self._ahead.T])

    def _left_columns(self, index: Tensor) -> Tensor:
        return take(self._right(index), self._partner)


class BorrowingSystem(ResidualSystem):
    """BRM's A = ZᵀW·X and b = ZᵀW·r, where Z is X with the successors that `SecondDraws` borrows."""

    def __init__(self, design: Design, backup: Backup, draws: SecondDraws) -> None:
        self._draws = draws
        super().__init__(design, backup, doubled=False)
        self.symmetric = False

    @cached_property
    def _standard(self) -> Chunk:
        return self.design.standard(torch.arange(len(self._own), device=self._own.device))

    def sums(self, rows: Tensor) -> Tensor:
        return super().sums(rows) - borrowed_terms(self._draws, self._standard, self.backup, self._ratios() * rows)[0]

    def _add(self, moments: Moments, chunk: Chunk, backup: Backup) -> None:
        moments.add(chunk, backup)

    def _norms(self) -> Tensor:
        return self._column_norms(self._draws.reliability * self._ahead)

    def _left_ahead(self, errors: Tensor) -> Tensor:
        return super()._left_ahead(self._draws.lend(errors))

    def _left_columns(self, index: Tensor) -> Tensor:
        chunk = self.design.chunk
        successors = self._draws.borrow(self._gather(chunk.next_phi, self._ahead, index))
        return self._gather(chunk.phi, self._own, index).sub_(successors)
