"""Least-squares temporal differences."""

import itertools

import torch
from torch import Tensor

from torchvfa.inputs import check_number
from torchvfa.methods.base import Diagnostics, Model
from torchvfa.methods.linear.batch import Target
from torchvfa.methods.linear.contraction import PRIOR_ROWS, add_grams, contracts, flat_fit, steadying_ridge
from torchvfa.methods.linear.least_squares import LeastSquaresMethod, Prior, ridge_diagonal
from torchvfa.methods.linear.moments import add_switches
from torchvfa.methods.linear.table import FeatureTable
from torchvfa.nn.features import Features

_HORIZONS = 5


class LSTD(LeastSquaresMethod):
    """LSTD(λ) (Bradtke & Barto, 1996; Boyan, 2002): (A + ridge·I)·w = b, with A = Zᵀ(Φ − γΦ′)/n and b = Zᵀr/n.

    Z holds the eligibility traces. ``fit`` makes one pass in memory that does not grow with n, and ``update`` adds rows
    to the same sums. Given a policy, V is weighted by importance ratios, and Q's traces follow tree backup.

    Within policy iteration, where a policy's backup does not contract, the default ridge is raised. That extra part
    pulls the values towards the best constant.

    Args:
        features, gamma, ridge, n_actions, model: As for `LeastSquaresMethod`.
        lam: The trace parameter λ, in [0, 1].
    """

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.0,
        ridge: float | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, ridge=ridge, n_actions=n_actions, model=model)
        self.lam = check_number("lam", lam, 0, 1)

    def _learn(self, table: FeatureTable, target: Target, *, iterating: bool = False) -> Diagnostics:
        if not (iterating and isinstance(target, Tensor)):
            return super()._learn(table, target)
        self._switch_policy(table, target)
        prior_rows = self._prior_rows(table, target) if self.ridge is None else 0.0
        self._set_weights(self._solve(self._prior(table, target, prior_rows)).view(-1, table.k).T)
        table.derived["evaluated"] = torch.stack([target, self.weights])
        return self._report(table, target) | {"solver/prior_rows": prior_rows}

    def _switch_policy(self, table: FeatureTable, target: Tensor) -> None:
        """Get the moments of a greedy policy, if possible from the last one's by visiting the rows that differ."""
        last = table.derived.get("evaluated")  # the weights that the last policy was greedy in, and its own
        if self.lam or last is None or not torch.equal(last[1], target):
            self._accumulate(table, target)
            return
        change = torch.zeros_like(self.moments.sums)
        for chunk in table:
            add_switches(change, chunk, chunk.predict(last[0]).greedy, chunk.predict(target).greedy, self.gamma)
        table.add_up([change])
        self.moments.sums += change

    def _prior_rows(self, table: FeatureTable, target: Tensor) -> float:
        """Zero if the backup contracts, and else the last of `PRIOR_ROWS`, lowered for as long as it still does."""
        steps = max(round(_HORIZONS / max(1 - self.gamma, 0.005)), 64)

        def enough(prior_rows: float) -> bool:
            return self._contracts(self._grams(table, target), self._prior(table, target, prior_rows), steps)

        return 0.0 if enough(0) else min(itertools.takewhile(enough, PRIOR_ROWS[-2:0:-1]), default=PRIOR_ROWS[-1])

    def _grams(self, table: FeatureTable, target: Target) -> Tensor:
        """The ``(n_actions, k, k)`` sums ΦᵀΦ, which are the same for every policy."""
        if "grams" not in table.derived:
            grams = self.weights.new_zeros(self.n_actions or 1, table.k, table.k)
            for chunk in table:
                add_grams(grams, chunk, self._backup(chunk, target))
            table.add_up([grams])
            table.derived["grams"] = grams
        return table.derived["grams"]

    def _prior(self, table: FeatureTable, target: Target, prior_rows: float) -> Prior | None:
        if not prior_rows:
            return None
        if "flat" not in table.derived:
            table.derived["flat"] = flat_fit(table, self.gamma, self._grams(table, target), self.moments.scales)
        return Prior(steadying_ridge(prior_rows, self.moments.scales), *table.derived["flat"])

    def _contracts(self, grams: Tensor, prior: Prior | None, steps: int) -> bool:
        ridge = ridge_diagonal(self.ridge, self.moments.scales)
        return contracts(grams, self.moments, ridge + prior.ridge if prior else ridge, steps)
