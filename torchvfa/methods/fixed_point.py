"""Speeding up value iteration."""

from collections.abc import Callable

import torch
from torch import Tensor


def iterate(backup: Callable[[Tensor], Tensor], values: Tensor, count: int, *, leap: bool) -> tuple[Tensor, float]:
    """Apply ``backup`` ``count`` times. Returns the result, and the largest change in the last step.

    With ``leap`` it then tries the affine mix of the iterates whose steps cancel best (reduced-rank extrapolation),
    and takes that if its own step is shorter. So a contraction still converges, and often many times faster.
    """
    history = torch.stack([values] + [values := backup(values) for _ in range(count)])
    steps = history.flatten(1).diff(dim=0)
    change = float(steps[-1].abs().max())
    if not (leap and change):
        return values, change
    steps /= change
    gram = steps @ steps.T
    gram.diagonal().mul_(1 + 1e-12)
    mix = torch.linalg.solve_ex(gram, torch.ones_like(gram[0])).result
    improved = backup(guess := torch.tensordot(mix / mix.sum(), history[1:], 1))
    shorter = float((improved - guess).abs().max())
    return (improved, shorter) if shorter < 0.9 * change else (values, change)
