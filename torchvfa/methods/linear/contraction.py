"""Whether regressing on bootstrapped targets converges, and the ridges that can make it.

Off-policy it may not. LSTD then still returns a fixed point, but one that no sequence of backups leads to, and its
greedy policy is poor.
"""

import torch
from torch import Tensor

from torchvfa.methods.linear.least_squares import ridge_diagonal, ridge_inverse
from torchvfa.methods.linear.moments import Moments, add_product, groups, scale_rows, take
from torchvfa.methods.linear.scales import FeatureScales
from torchvfa.methods.linear.table import Chunk, FeatureTable
from torchvfa.methods.targets import Backup

PRIOR_ROWS = (0.0, 1e-4, 1e-3, 1e-2, 0.1, 1.0)
_FEWEST_ROWS = 500
_FLAT_ROWS = 0.01


def steadying_ridge(prior_rows: float, scales: FeatureScales) -> Tensor:
    """The ``(k,)`` ridge that weighs as much as ``prior_rows`` rows in which a feature is at its full height."""
    return prior_rows * scales.heights().square() / scales.count.clamp_min(_FEWEST_ROWS)


def flat_fit(table: FeatureTable, gamma: float, grams: Tensor, scales: FeatureScales) -> tuple[Tensor, float]:
    """The constant value with a mean TD error of zero, after the ``(k,)`` weights that come closest to it.

    A ridge that pulled towards zero instead would make unvisited states look best wherever rewards are negative.
    """
    sums = grams.new_zeros(table.k + 2)
    for chunk in table:
        sums[:-2] += chunk.phi.t() @ torch.ones_like(chunk.data.reward)
        sums[-2:] += torch.stack([chunk.data.reward, 1 - chunk.data.discount(gamma)]).sum(1)
    table.add_up([sums])
    level = float(sums[-2] / sums[-1]) if sums[-1] else 0.0
    ridge = steadying_ridge(_FLAT_ROWS, scales) + ridge_diagonal(None, scales)
    return level * ridge_inverse(grams.sum(0) / scales.count, ridge)(sums[:-2, None] / scales.count)[:, 0], level


def add_grams(grams: Tensor, chunk: Chunk, backup: Backup) -> None:
    """Add ΦᵀΦ of each output's rows to ``(outputs, k, k)`` sums."""
    weighted = scale_rows(chunk.phi, backup.ratio.sqrt())
    for output, rows in groups(backup.action, len(grams)):
        phi = take(weighted, rows)
        add_product(grams[output], phi, phi)


def lookahead(grams: Tensor, moments: Moments) -> Tensor:
    """ΦᵀΦ/n − A, which maps weights to the moments of the values that they bootstrap from."""
    return torch.block_diag(*grams).div_(moments.scales.count).sub_(moments.matrix)


def contracts(grams: Tensor, moments: Moments, ridge: Tensor, steps: int) -> bool:
    """Whether, with no reward, arbitrary weights shrink during the later half of so many ridge regressions.

    It is enough that they shrink in their largest entry, as a table's do, or in their values' mean square, as all do
    on-policy.
    """
    (outputs, k, _), unit = grams.shape, moments.scales.heights()[:, None].clamp_min(1e-150)
    inverse = ridge_inverse(grams / moments.scales.count, ridge)
    step = (
        (unit * inverse(lookahead(grams, moments).view(outputs, k, -1))).flatten(0, 1).div_(unit.T.repeat(1, outputs))
    )
    steps //= 2
    squaring = max(len(step) // 6, 1)  # what one costs, in products with a vector
    while steps > squaring:
        step, steps = torch.nn.functional.hardshrink(step @ step, 1e-100), steps // 2
    weights, sizes = torch.rand(len(step), generator=torch.Generator().manual_seed(0), device="cpu").to(step), []
    for _ in range(2):
        for done in range(steps):
            weights = step @ weights
            if done % 16 == 0 and not 1e-30 < (largest := float(weights.abs().max())) < 1e12:
                return largest <= 1e-30
        plain = weights.view(outputs, k, 1) / unit
        sizes.append(torch.stack([weights.abs().max(), (plain * (grams @ plain)).sum()]))
    return bool((sizes[1] <= (1 - 1e-5) * sizes[0]).any() and sizes[1][0] < 1e12)
