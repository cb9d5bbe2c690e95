"""A and b of a design, in blocks over the actions. Neither A nor zero-padded features are ever formed."""

import torch
from torch import Tensor

from torchvfa.methods.linear.brm import pair_weights
from torchvfa.methods.linear.moments import coefficients, differences, take
from torchvfa.methods.linear.table import entries
from torchvfa.methods.sparse.design import Design
from torchvfa.methods.targets import Backup
from torchvfa.solvers import System


class TDSystem(System):
    """A = ΦᵀW·X and b = ΦᵀW·r, where X = Φ − γΦ′ and W holds the row weights.

    Args:
        design, backup: The features, and how their rows bootstrap.
        rows: ``(n,)``, true where a row takes part.

    Attributes:
        intercepts: The weights of the constant feature, for the outputs that some row trains.
    """

    def __init__(self, design: Design, backup: Backup, rows: Tensor) -> None:
        self.design, (self._own, self._ahead) = design, coefficients(backup)
        self._weights = (self._ratios(backup) * rows / rows.sum(dtype=torch.float64))[:, None]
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

    def norms(self) -> Tensor:
        return self._sizes

    def _norms(self) -> Tensor:
        """A feature's spread is taken over all rows, since one action's rows may show little of it."""
        shares = (self._weights * self._own).sum(0)
        return torch.outer(shares.sqrt(), self.design.spreads.maximum(self.design.floors)).flatten()

    def _ratios(self, backup: Backup) -> Tensor:
        return backup.ratio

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
    """A = XᵀW·X and b = XᵀW·r. With a ``partner`` for each row, its X multiplies the partner's error."""

    def __init__(self, design: Design, backup: Backup, rows: Tensor, partner: Tensor | None) -> None:
        self._partner, self.symmetric = partner, partner is None
        super().__init__(design, backup, rows)

    def _norms(self) -> Tensor:
        design, weights, norms = self.design, self._weights[:, 0], []
        for own, ahead in zip(self._own.T, self._ahead.T, strict=True):
            raw, level = differences(design.chunk, own, ahead), own - ahead
            cross = 2 * raw.t() @ (weights * level) - design.mean * (weights @ level.square())
            norm = ((raw * raw).t() @ weights - design.mean * cross).clamp_min(0).sqrt() * design.gain
            norms.append(norm.maximum(design.floors))
        return torch.cat(norms)

    def _ratios(self, backup: Backup) -> Tensor:
        return pair_weights(self.design.chunk.data, backup.ratio, self._partner)

    def _left(self, errors: Tensor) -> Tensor:
        errors, design = take(errors, self._partner), self.design
        ahead = [design.correlate_next(errors * weights[:, None]) for weights in self._ahead.T]
        return design.correlate(errors) - torch.cat(ahead)

    def _left_columns(self, index: Tensor) -> Tensor:
        return take(self._right(index), self._partner)
