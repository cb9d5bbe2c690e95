"""Sampled transitions as BEBF reads them: a bounded share to make features from, and all of them to solve on."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchvfa.data import Batches, Transitions
from torchvfa.methods.base import CHUNK_ROWS
from torchvfa.methods.generated.bases import Functions
from torchvfa.methods.generated.span import solve_td
from torchvfa.methods.targets import Backup


def sample_rows(batches: Batches, count: int, generator: torch.Generator) -> tuple[Transitions, bool]:
    """Up to ``count`` rows, drawn uniformly in one pass, and whether they are all there is."""
    parts: list[Transitions] = []
    keys: list[Tensor] = []
    seen = held = 0

    def thin() -> tuple[Transitions, Tensor]:
        rows, joined = parts[0] if len(parts) == 1 else Transitions.cat(parts), torch.cat(keys)
        if len(rows) <= count:
            return rows, joined
        kept = joined.topk(count).indices.sort().values
        return rows[kept.to(rows.reward.device)], joined[kept]

    for batch in batches:
        parts.append(batch)
        keys.append(torch.rand(len(batch), generator=generator, dtype=torch.float64, device=generator.device))
        seen, held = seen + len(batch), held + len(batch)
        if held > 2 * count:
            rows, their_keys = thin()
            parts, keys, held = [rows], [their_keys], count
    return thin()[0], seen <= count


@dataclass(frozen=True)
class Rows:
    """Transitions, and how they bootstrap."""

    data: Transitions
    backup: Backup

    def features(self, functions: Functions) -> tuple[Tensor, Tensor]:
        """φ at each row's state and action, and the γφ′ that it bootstraps from, both ``(m, n)``."""
        ahead = self.backup.discount[:, None] * self.backup.next_weights
        own = torch.zeros_like(ahead).scatter_(1, self.backup.action[:, None], 1.0)
        return _mixed(functions, self.data.state, own), _mixed(functions, self.data.next_state, ahead)

    def reward(self, bias: Tensor) -> Tensor:
        """The TD errors of the constant value ``bias``."""
        return self.data.reward - (1 - self.backup.discount) * bias


def streamed_lstd(functions: Functions, chunks: Iterable[Rows], bias: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The LSTD weights of ``functions`` and of a constant.

    The ridge is a share of each feature's mean square. It pulls the constant towards ``bias``, and the rest to zero.
    """
    sums: list[Tensor] = []
    for rows in chunks:
        (phi, next_phi), reward, ratio = rows.features(functions), rows.reward(bias), rows.backup.ratio
        phi = torch.cat([phi, torch.ones_like(ratio)[None]])
        next_phi = torch.cat([next_phi, rows.backup.discount[None]])
        left = phi * ratio
        terms = [left @ (phi - next_phi).T, left @ reward, (left * phi).sum(1), ratio @ reward.square()]
        sums = list(map(torch.add, sums, terms)) if sums else terms
    matrix, vector, squares, reward_squares = sums
    scales = squares.rsqrt().nan_to_num(posinf=0)
    matrix *= torch.outer(scales, scales)
    matrix.diagonal().add_(ridge)
    weights = scales * solve_td(matrix, scales * vector, reward_squares.sqrt())
    return weights[:-1], bias + weights[-1]


def _mixed(functions: Functions, state: Tensor, weights: Tensor) -> Tensor:
    """``(m, n)``: the functions at ``(n, d)`` states, with their outputs mixed by ``(n, outputs)`` weights."""
    chunks = zip(state.double().split(CHUNK_ROWS), weights.split(CHUNK_ROWS), strict=True)
    return torch.cat([(functions(chunk) * mix[..., None]).sum(1) for chunk, mix in chunks]).T
