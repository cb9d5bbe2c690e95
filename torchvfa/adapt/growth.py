"""Growing a network: draw candidate units where the errors are, then keep those that explain the most of them."""

import torch
from torch import Tensor

from torchvfa.adapt.units import Units
from torchvfa.linalg import add_gram, jitter
from torchvfa.solvers import System, omp

NARROWEST, WIDEST = 0.25, 3.0  # a candidate's width for two coordinates, in standard deviations


def draw_by_error(sizes: Tensor, count: int, generator: torch.Generator, *, replacement: bool = True) -> Tensor:
    """The indices of ``count`` points at which to centre candidates, drawn in proportion to ``(n,)`` error sizes."""
    sizes = sizes.to(generator.device, torch.float64).clamp_min(torch.finfo(torch.float64).tiny)
    return torch.multinomial(sizes / sizes.max() + 1e-30, count, replacement=replacement, generator=generator)


def propose_units(points: Tensor, errors: Tensor, present: Units, count: int, generator: torch.Generator) -> Units:
    """Candidates centred where the error is, each with its own widths and its own subset of the state variables.

    State variables that the present units depend on are drawn more often, so irrelevant ones are drawn less and less.
    The points must be standardised.
    """
    d, varying = points.shape[1], (points != 0).any(0)
    centers = points[draw_by_error(errors.abs(), count, generator)]
    breadth, size, noise = torch.rand(count, d + 2, generator=generator).to(points).split([1, 1, d], 1)
    use = present.inverse_widths.clamp_max(1).square().sum(0) + 1
    # Always include a variable in which the centre is an outlier, such as the active entry of a one-hot code.
    chosen = (noise < (0.1 + 0.9 * use / use.max()) * (0.5 + breadth)) | (centers.abs() > 3)
    chosen &= varying
    widths = NARROWEST * (WIDEST / NARROWEST) ** size * (chosen.sum(1, keepdim=True).clamp_min(1) / 2).sqrt()
    return Units(centers, chosen / (widths * (0.3 * torch.randn(count, d, generator=generator).to(points)).exp()))


def select_units(
    candidates: Tensor,
    present: Tensor,
    errors: Tensor,
    count: int,
    *,
    ridge: Tensor | float,
    present_ridge: float | None = None,
    min_gain: float | None = None,
) -> Tensor:
    """The indices of up to ``count`` candidates, chosen by OMP once the present units are projected out.

    Args:
        candidates, present: The activations of each, a row for each sample.
        errors: ``(n, m)``, for the network's m outputs.
        ridge: Added to the candidates' sums of squares, which penalises those that other units nearly span.
        present_ridge: The same for the present units. By default, just enough to factor their Gram matrix.
        min_gain: The least sum of squared errors that a candidate must remove.
    """
    columns, k, m = torch.cat([present, candidates, errors], 1).double(), present.shape[1], candidates.shape[1]
    gram = add_gram(columns.new_zeros(columns.shape[1], columns.shape[1]), columns)
    gram.diagonal()[:k] += jitter(gram[:k, :k]) if present_ridge is None else present_ridge
    overlap = torch.linalg.solve_triangular(torch.linalg.cholesky(gram[:k, :k]), gram[:k, k:], upper=False)
    rest = gram[k:, k:] - overlap.T @ overlap
    system = System((rest[:m, :m] + rest[:m, :m].T) / 2, rest[:m, m:])
    return omp(system, max_features=count, score="projected", ridge=ridge, min_gain=min_gain or 0.0).order
