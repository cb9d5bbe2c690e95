"""Testing whether the projected Bellman backup is a contraction, and ridges that can make it one.

Off-policy it may not be. LSTD then still returns a fixed point, but repeated backups move away from that point, and its
greedy policy is usually poor.
"""

from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchvfa.linalg import Operator, ridge_inverse
from torchvfa.methods.core import FeatureTable, Moments
from torchvfa.methods.core.coverage import gap_ridge
from torchvfa.methods.core.moments import add_product, groups, take
from torchvfa.methods.linear.equations import Prior, refined, ridge_diagonal

# The stabilising ridges to try, each as the weight of so many transitions. More than one would outweigh the data in
# states that were visited once.
PRIOR_ROWS = (0.0, 1e-4, 1e-3, 1e-2, 0.1, 1.0)
TRIAL_STEPS = 4096  # backups after which a contraction is visible even at γ = 0.999
_FEWEST_ROWS = 500  # smaller data sets get the ridge of one this large, or it would dominate their answer
_FLAT_ROWS = 0.01  # a ridge, in transitions, that keeps the fit to a constant from oscillating between the data


class Projection:
    """The projection onto the features: a least-squares regression for each output.

    Args:
        grams: ``(outputs, k, k)``, the sums ΦᵀΦ over each output's transitions.
        moments: The moments of any policy on the same transitions.
        ridge: The method's ``ridge`` argument.
    """

    def __init__(self, grams: Tensor, moments: Moments, ridge: float | None) -> None:
        self.grams, self.ridge = grams, ridge
        self.scales, self.anchor, self.level = moments.scales, moments.anchor(), moments.level
        self._gap_ridge = gap_ridge(self.scales) if ridge is None else None

    @classmethod
    def of(cls, table: FeatureTable, moments: Moments, ridge: float | None) -> Self:
        """The projection for Q on a table, given that table's ``moments`` for any policy."""
        grams = moments.sums.new_zeros(len(moments.sums), table.k, table.k)
        for chunk in table:
            assert chunk.data.action is not None
            add_grams(grams, chunk.phi, chunk.data.action)
        table.communicator.add_up([grams])
        return cls(grams, moments, ridge)

    def regression(self, prior: Prior | None = None) -> Operator:
        """A function from the ``outputs·k`` sums Φᵀy/n to the ``(k, outputs)`` weights that best fit y."""
        grams, anchor = self._mean_grams(), self.anchor[:, None]
        pull = 0 if self._gap_ridge is None else self._gap_ridge[..., None] * anchor
        if prior:
            grams.diagonal(0, 1, 2).add_(prior.ridge)
            pull = pull + (prior.ridge * prior.weights)[:, None]
        inverse = ridge_inverse(grams, ridge_diagonal(self.ridge, self.scales))

        def regress(moments: Tensor) -> Tensor:
            return refined(inverse, grams, moments.view(len(grams), -1, 1) + pull, self.ridge, anchor)[..., 0].T

        return regress

    def prior(self, prior_rows: float) -> Prior | None:
        """A ridge towards `Moments.level`, with the weight of ``prior_rows`` transitions at each feature's peak."""
        return Prior(self._ridge_of(prior_rows), self._constant_fit, self.level) if prior_rows else None

    def lookahead(self, moments: Moments) -> Tensor:
        """γΦᵀΦ′/n, computed as ΦᵀΦ/n − A. It maps weights to their part of the sums Φᵀy/n of the TD targets y."""
        return torch.block_diag(*self.grams).div_(self.scales.count).sub_(moments.matrix)

    def contracts(self, moments: Moments, prior: Prior | None, steps: int) -> bool:
        """Whether the backup contracts, by power iteration: without rewards, random weights must shrink.

        They are compared after half of ``steps`` backups and after all. It is enough that they shrink in the maximum
        norm, as a table's always do, or in their values' mean square, as they always do on-policy.
        """
        grams, ridge = self.grams, ridge_diagonal(self.ridge, self.scales) + (prior.ridge if prior else 0)
        (outputs, k, _), unit = grams.shape, moments.scales.heights()[:, None].clamp_min(1e-150)
        inverse = ridge_inverse(self._mean_grams(), ridge)
        step = (
            (unit * inverse(self.lookahead(moments).view(outputs, k, -1))).flatten(0, 1).div_(unit.T.repeat(1, outputs))
        )
        steps //= 2
        squaring = max(len(step) // 6, 1)  # the measured cost of squaring the matrix, in products with a vector
        while steps > squaring:
            step, steps = torch.nn.functional.hardshrink(step @ step, 1e-100), steps // 2
        weights, sizes = torch.rand(len(step), generator=torch.Generator().manual_seed(0), device="cpu").to(step), []
        for _ in range(2):  # sizes outside [1e-30, 1e12] settle the question early
            for done in range(steps):
                weights = step @ weights
                if done % 16 == 0 and not 1e-30 < (largest := float(weights.abs().max())) < 1e12:
                    return largest <= 1e-30
            plain = weights.view(outputs, k, 1) / unit
            sizes.append(torch.stack([weights.abs().max(), (plain * (grams @ plain)).sum()]))
        # A direction that is merely neutral, as at γ = 1, must not pass by rounding.
        return bool((sizes[1] <= (1 - 1e-5) * sizes[0]).any() and sizes[1][0] < 1e12)

    def _mean_grams(self) -> Tensor:
        """ΦᵀΦ/n of each output, plus the ridge on the weights that its data missed."""
        grams = self.grams / self.scales.count
        if self._gap_ridge is not None:
            grams.diagonal(0, 1, 2).add_(self._gap_ridge)
        return grams

    def _ridge_of(self, prior_rows: float) -> Tensor:
        return prior_rows * self.scales.heights().square() / self.scales.count.clamp_min(_FEWEST_ROWS)

    @cached_property
    def _constant_fit(self) -> Tensor:
        """The ``(k,)`` weights whose values on the data are closest to `Moments.level`."""
        ridge = self._ridge_of(_FLAT_ROWS) + ridge_diagonal(None, self.scales)
        gram = self.grams.sum(0) / self.scales.count
        missing = self.level * self.scales.signed / self.scales.count - gram @ self.anchor
        return self.anchor + ridge_inverse(gram, ridge)(missing[:, None])[:, 0]


def add_grams(grams: Tensor, phi: Tensor, action: Tensor) -> None:
    """Add ΦᵀΦ of each output's transitions to ``(outputs, k, k)`` sums."""
    for output, rows in groups(action, len(grams)):
        part = take(phi, rows)
        add_product(grams[output], part, part)
