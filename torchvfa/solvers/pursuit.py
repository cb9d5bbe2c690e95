"""Orthogonal matching pursuit: greedy selection of features, with a refit after each."""

from typing import Any

import torch

from torchvfa.inputs import as_indices, check_choice, check_count, check_number
from torchvfa.solvers.solution import Pursuit, SolverError, Status
from torchvfa.solvers.system import System, with_ridge


@torch.no_grad()
def omp(
    system: System,
    *,
    max_features: int | None = None,
    score: str = "own",
    forced: Any = (),
    min_gain: float = 0.0,
    ridge: Any = 0.0,
) -> Pursuit:
    """Add the feature with the best score and solve A·x = b on those chosen, until none has anything to add.

    Args:
        system: A and b. With ``(k, m)`` targets, all share one support and their squared scores add.
        max_features: The most features, forced ones included.
        score: |b − Ax|ⱼ is divided by the feature's ``"own"`` norm, or by its norm once ``"projected"`` off the
            chosen features. The second picks the largest gain, and needs a symmetric A.
        forced: Features to take first, in this order. One that depends on those before it is left out.
        min_gain: Stop before a feature that gains no more than this.
        ridge: A number, or ``(k,)``, added to the diagonal of A.
    """
    system = with_ridge(system, ridge)
    k, b = len(system), system.vector.reshape(len(system), -1)
    limit = k if max_features is None else check_count("max_features", max_features, 0)
    min_gain = check_number("min_gain", min_gain, 0)
    if check_choice("score", score, ("own", "projected")) == "projected" and not system.symmetric:
        raise ValueError('score="projected" needs a symmetric system.')
    queue = as_indices("forced", forced, below=k).tolist()
    own = system.norms().square()
    left, correlation, free = own.clone(), b.clone(), own > 0
    floor = 1e-24 * float((b.square().sum(1) / own).where(free, 0).max())
    order: list[int] = []
    gains: list[float] = []
    fits, columns = [b[:0]], b.new_zeros(k, 0)
    while len(order) < limit:
        scores = (correlation.square().sum(1) / (own if score == "own" else left)).where(free, 0)
        is_forced = bool(queue)
        j = queue.pop(0) if queue else int(scores.argmax())
        if not is_forced and scores[j] <= floor:
            break
        column = system.columns(torch.tensor([j], device=b.device))
        rest = (column - columns @ torch.linalg.solve(columns[order], column[order]))[:, 0]
        free[j] = False
        if rest[j].abs() <= 1e-11 * own[j]:
            continue
        gain = float(correlation[j].square().sum() / (rest[j].abs() if system.symmetric else own[j]))
        if not is_forced and gain <= min_gain:
            break
        order, gains, columns = [*order, j], [*gains, gain], torch.cat([columns, column], 1)
        fits.append(torch.linalg.solve(columns[order], b[order]))
        correlation, left = b - columns @ fits[-1], left - rest.square() / rest[j]
        free &= left > 1e-11 * own if system.symmetric else True
    weights = b.new_zeros(len(fits), len(order), b.shape[1])
    for size, fit in enumerate(fits):
        weights[size, :size] = fit
    index, weights = torch.tensor(order, dtype=torch.long, device=b.device), weights.squeeze(2)
    x = torch.zeros_like(system.vector).index_copy_(0, index, weights[-1])
    residual = float(system.correlation(x)[index].abs().max() / (b.abs().max() or 1)) if order else 0.0
    status = Status.INACCURATE if residual > 1e-6 else Status.STOPPED if len(order) == limit < k else Status.SOLVED
    solution = Pursuit(x, len(order), residual, status, 0.0, index, b.new_tensor(gains), weights)
    if status is Status.INACCURATE:
        raise SolverError(solution)
    return solution
