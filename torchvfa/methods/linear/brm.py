"""Bellman residual minimisation."""

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.methods.core import Backup
from torchvfa.methods.core.feature_table import Chunk, Target
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.moments import Moments, differences, scale_rows, take, where
from torchvfa.methods.linear.least_squares import LeastSquaresMethod
from torchvfa.methods.linear.second_draws import SecondDraws
from torchvfa.nn.features import Features


class BRM(LeastSquaresMethod):
    """Minimises the mean squared Bellman residual (Baird, 1995): A = ZᵀX/n and b = Zᵀr/n, with X = Φ − γΦ′.

    Z is X with a second, independent draw of each successor (double sampling).

    Args:
        features, gamma, ridge, n_actions, model: As for `LeastSquaresMethod`.
        doubled: Where the second draw comes from. By default it is borrowed from the nearest transitions of the same
            batch, and weighted by how well it predicts the first: the less it does, the closer the answer is to LSTD's.
            Deterministic data need none. True says that transitions 2i and 2i + 1 are two draws from one state, and for
            Q from one action, as `pair_up` arranges them. False takes Z = X, which is biased towards flat values if
            transitions are stochastic.
    """

    td_moments = False

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        doubled: bool | None = None,
        ridge: float | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, ridge=ridge, n_actions=n_actions, model=model)
        self.doubled = None if doubled is None else bool(doubled)

    def _add(self, chunk: Chunk, target: Target) -> None:
        backup = self._backup(chunk, target)
        if self.doubled is None and (draws := SecondDraws.of(chunk.data, backup)):
            self.moments.add(chunk, backup)
            sums, targets = borrowed_terms(draws, chunk, backup, backup.ratio)
            self.moments.sums -= sums.view_as(self.moments.sums)
            self.moments.targets -= targets.view_as(self.moments.targets)
        else:
            add_residuals(self.moments, chunk, backup, bool(self.doubled))


def borrowed_terms(draws: SecondDraws, chunk: Chunk, backup: Backup, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The terms to subtract from TD's sums ΦᵀWX and ΦᵀWr to get BRM's ZᵀWX and ZᵀWr, for ``(n,)`` weights W."""
    own, ahead = backup.coefficients()

    def sums(phi: Tensor, coefficients: Tensor, scale: Tensor) -> Tensor:
        return torch.cat([draws.sums(phi, scale * column).to_dense() for column in coefficients.T], 1)

    successors = sums(chunk.next_phi, ahead, draws.reliability * draws.share)[draws.donor]
    steps = sums(chunk.phi, own, weights) - sums(chunk.next_phi, ahead, weights)
    return successors.T @ steps, successors.T @ draws.sums(chunk.data.reward[:, None], weights)


def add_residuals(moments: Moments, chunk: Chunk, backup: Backup, doubled: bool) -> None:
    """Add a chunk to BRM's sums ZᵀX and Zᵀr, where Z is X itself, or each partner's X if samples are ``doubled``."""
    own, ahead = backup.coefficients()
    partner = partners(chunk.data, backup.action) if doubled else None
    weight = pair_weights(chunk.data, backup.ratio, partner)
    moments.count(chunk, backup)
    for output in range(own.shape[1]):
        rows = where(own[:, output] + ahead[:, output])
        left = differences(chunk, take(own[:, output], rows), take(ahead[:, output], rows), rows)
        paired = rows if partner is None else take(partner, rows)
        moments.add_block(output, scale_rows(left, take(weight, rows)), chunk, backup, paired)


def pair_up(first: Transitions, second: Transitions) -> Transitions:
    """Double samples for `BRM`, by interleaving two data sets whose i-th transitions start from the same state."""
    if len(first) != len(second):
        raise ValueError(f"first and second must have as many transitions, got {len(first)} and {len(second)}.")
    order = torch.arange(2 * len(first), device=first.state.device).view(2, -1).T.flatten()
    return Transitions.cat([first, second], renumber=False)[order]


def partners(data: Transitions, action: Tensor) -> Tensor:
    """For each transition, the index of the other one in its double sample."""
    partner = torch.arange(len(data), device=action.device) ^ 1
    if len(data) % 2 or not (torch.equal(data.state, data.state[partner]) and torch.equal(action, action[partner])):
        raise ValueError(
            "With doubled=True, transitions 2i and 2i + 1 of each batch must share a state, and for Q an action. "
            "pair_up(first, second) makes such data."
        )
    return partner


def pair_weights(data: Transitions, ratio: Tensor, partner: Tensor | None) -> Tensor:
    """The importance weight of each transition's product with its partner, with one ratio for each action drawn."""
    if partner is None or data.action is None or (ratio == 1).all():
        return ratio
    if torch.equal(data.action, data.action[partner]):
        raise ValueError(
            "Another policy's state values need doubled samples whose two actions are drawn independently. "
            "For pairs that share their action, pass n_actions= and learn action values."
        )
    return ratio * ratio[partner]
