"""Compressed Bellman error basis functions (Fard, Grinberg, Farahmand, Pineau & Precup, 2013)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy
from torchvfa.data.splits import hold_out
from torchvfa.inputs import check_count
from torchvfa.linalg import ridge_inverse, root_mean_square
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.support import Support
from torchvfa.methods.generated.incremental_lstd import (
    HELD_OUT,
    IncrementalLSTD,
    Proposal,
    check_coverage,
    constant_value,
    never_ends,
)
from torchvfa.methods.generated.sparse_rows import CHUNK_ROWS, SparseRows
from torchvfa.methods.linear.base import LinearMethod
from torchvfa.nn.features import Features
from torchvfa.nn.projection import Sketch

_RIDGE = 1e-8  # of each column's square: random projections of few features are dependent


class CBEBF(LinearMethod):
    """Policy evaluation on a very large set of sparse features, through a new random projection in each iteration.

    An iteration regresses the TD errors on the projected features. That fit is one more basis function, and LSTD is
    solved on all of those so far. The result is an ordinary weight for each of the given features.

    Args:
        features: φ, a module or function from ``(n, d)`` states to a torch or SciPy sparse ``(n, D)`` matrix.
        gamma: The discount, in [0, 1].
        projection_size: The number of random directions in an iteration. By default it grows as log D.
        max_rounds: The most iterations. The fit ends sooner once they stop helping on held-out data.
        guided: Whether to add the direction Φᵀδ of the TD errors to the random ones. The paper does not.
        n_actions, model, seed: As for `Method`.

    Attributes:
        weights, bias: The value is φ(s)·weights + bias. The bias is the mean value, and so the prediction
            for features that the data never activate. It is zero on a finite task.
    """

    bias: Tensor

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        projection_size: int | None = None,
        max_rounds: int = 100,
        guided: bool = True,
        n_actions: int | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        self.projection_size = None if projection_size is None else check_count("projection_size", projection_size)
        self.max_rounds = check_count("max_rounds", max_rounds)
        self.guided = guided
        self.support = Support()
        self.register_fitted("bias")

    def _values(self, state: Tensor) -> Tensor:
        return self.support.lower(super()._values(state) + self.bias.sum(), state)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        data, outputs = batches.whole(), self.n_actions or 1
        backup = Backup.of(data, self.target_policy(policy), gamma=self.gamma, n_actions=self.n_actions)
        check_coverage(backup.ratio)
        self.support = Support.of(data.state, data.action, self.n_actions)
        held, self.bias = torch.zeros_like(data.terminated), data.reward.new_zeros(1)
        if not data.is_tabular():
            held = hold_out(data, HELD_OUT, self._generator())
            self.bias = constant_value(data.reward, backup.discount, backup.ratio)
        reward, centered = (
            data.reward - (1 - backup.discount) * self.bias,
            bool(held.any()) and never_ends(backup.discount),
        )
        lstd = IncrementalLSTD(reward, backup.ratio, held, self.max_rounds, centered=centered)
        rows = SparseRows(self._phi, data.state, backup.action, outputs)
        next_rows, next_probs = SparseRows(self._phi, data.next_state), backup.discount[:, None] * backup.next_probs
        training = backup.ratio * ~held
        masses = rows.transposed_times(training, squared=True)
        seen = masses > 0  # the other columns keep a weight of zero
        steps = masses.reciprocal().where(seen, 0) * self.guided
        size = self.projection_size or max(min(round(2 * math.log2(int(seen.sum()) + 1)), len(data) // 50), 1)
        rounds: list[tuple[int, Tensor, Tensor]] = []

        def propose(errors: Tensor) -> Proposal:
            seed, weighted = self._generator().initial_seed(), training * errors
            sketch, guide = Sketch(len(seen), size, seed, self.device), rows.transposed_times(weighted).mul_(steps)
            fit = _least_squares(rows.projected(sketch, guide), errors, training)
            rounds.append((seed, fit, weighted))
            direction = sketch.lift(fit[:-1]).mul_(seen).add_(guide, alpha=float(fit[-1]))
            next_values = next_rows.times(direction.view(-1, outputs).squeeze(1)).view(-1, outputs)
            return Proposal.single(rows.times(direction), (next_values * next_probs).sum(1))

        lstd.grow(propose)
        # Keeping every iteration's direction would take D numbers each, so they are made again from their seeds.
        weights, mixed = torch.zeros_like(masses), torch.zeros_like(training)
        for coefficient, (seed, fit, weighted) in zip(lstd.coefficients, rounds, strict=False):
            weights += Sketch(len(seen), size, seed, self.device).lift(coefficient * fit[:-1])
            mixed += coefficient * fit[-1] * weighted
        self._set_weights((weights * seen + rows.transposed_times(mixed) * steps).view(-1, outputs))
        if centered:
            self.bias = self.bias - lstd.mean_difference / (1 - self.gamma)
        return {
            "value/bellman_error": root_mean_square(lstd.errors),
            "basis/n_active": lstd.size,
            "basis/projection_size": size,
            "solver/steps": len(rounds),
        }


def _least_squares(chunks: Iterable[Tensor], target: Tensor, weights: Tensor) -> Tensor:
    """The weighted regression of ``(n,)`` targets on a matrix that comes in chunks, and may have dependent columns."""
    grams, vectors = [], []
    for chunk, part, root in zip(chunks, target.split(CHUNK_ROWS), weights.sqrt().split(CHUNK_ROWS), strict=True):
        chunk *= root[:, None]
        grams.append(chunk.T @ chunk)
        vectors.append((root * part) @ chunk)
    gram, vector = torch.stack(grams).sum(0), torch.stack(vectors).sum(0)
    return ridge_inverse(gram, _RIDGE * gram.diagonal())(vector[:, None])[:, 0]
