"""BEBF's features at sampled transitions, and LSTD on them in one pass over the data."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.linalg import ridge_inverse
from torchvfa.methods.base import CHUNK_ROWS
from torchvfa.methods.core import Backup, Chunk, Moments
from torchvfa.methods.generated.bases import Functions
from torchvfa.methods.generated.incremental_lstd import check_solution


@dataclass(frozen=True)
class Rows:
    """Transitions with their backup."""

    data: Transitions
    backup: Backup

    def features(self, functions: Functions) -> tuple[Tensor, Tensor]:
        """φ at each transition's state and action, and the γφ′ that it bootstraps from, both ``(m, n)``."""
        own, ahead = self.backup.coefficients()
        return _mixed(functions, self.data.state, own), _mixed(functions, self.data.next_state, ahead)

    def reward(self, bias: Tensor) -> Tensor:
        """The TD errors of the constant value ``bias``."""
        return self.data.reward - (1 - self.backup.discount) * bias


def streamed_lstd(functions: Functions, chunks: Iterable[Rows], bias: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The LSTD weights of ``functions`` and of a constant.

    The ridge is a share of each function's mean square, and of the constant's own term in A, which can be as small as
    1 − γ. It pulls the constant towards ``bias``, and the rest to zero.
    """
    moments, reward_squares = Moments().to(bias.device), bias.new_zeros(())
    for rows in chunks:
        (phi, next_phi), reward, backup = rows.features(functions), rows.reward(bias), rows.backup
        ones = torch.ones_like(reward)
        chunk = Chunk(
            rows.data.with_reward(reward),
            torch.column_stack([phi.T, ones]),
            torch.column_stack([next_phi.T, backup.discount]),
        )
        if not len(moments.sums):
            moments.reset(len(phi) + 1)
        # The features already include the action, the policy and the discount.
        moments.add(chunk, Backup(0 * backup.action, ones[:, None], ones, backup.ratio, 0 * ones))
        reward_squares += reward @ reward
    squares = moments.scales.mean_squares
    ridges = ridge * torch.cat([squares[:-1], moments.matrix[-1, -1:]])
    weights = ridge_inverse(moments.matrix, ridges)(moments.vector[:, None])[:, 0]
    check_solution(weights * squares.sqrt(), (reward_squares / moments.scales.count).sqrt())
    return weights[:-1], bias + weights[-1]


def _mixed(functions: Functions, state: Tensor, weights: Tensor) -> Tensor:
    """``(m, n)``: the functions at ``(n, d)`` states, with their outputs mixed by ``(n, outputs)`` weights."""
    chunks = zip(state.double().split(CHUNK_ROWS), weights.split(CHUNK_ROWS), strict=True)
    return torch.cat([(functions(chunk) * mix[..., None]).sum(1) for chunk, mix in chunks]).T
