"""The general linear complementarity problem."""

import math
from typing import Any

import torch

from torchvfa.inputs import as_matrix, as_vector
from torchvfa.solvers.solution import Solution, SolverError, Status


@torch.no_grad()
def lcp(matrix: Any, vector: Any, *, start: Any = None, max_steps: int | None = None) -> Solution:
    """Find x ≥ 0 with Mx + q ≥ 0 and xᵀ(Mx + q) = 0, by Lemke's method.

    Args:
        matrix, vector: M, ``(k, k)``, and q, ``(k,)``.
        start: The ``x`` of an earlier solution.
        max_steps: Fail after this many pivots.
    """
    q = as_vector("vector", vector, dtype=torch.float64)
    k = len(q)
    m = as_matrix("matrix", matrix, rows=k, columns=k, dtype=torch.float64)
    table = torch.cat([q[:, None], torch.eye(k).to(q), -m, -torch.ones_like(q)[:, None]], 1)
    basis, entering, row = list(range(1, k + 1)), 2 * k + 1, k - 1 - int(q.flip(0).argmin())
    status, steps = Status.SOLVED if q.min() >= 0 else Status.MAX_STEPS, 0
    while status is Status.MAX_STEPS and steps < (max_steps or 100 * k + 100):
        pivot = table[row] / table[row, entering]
        table -= table[:, entering, None] * pivot
        table[row], leaving, basis[row], steps = pivot, basis[row], entering, steps + 1
        entering = leaving + k if leaving <= k else leaving - k
        if leaving == 2 * k + 1:
            status = Status.SOLVED
        elif not (tied := table[:, entering] > 1e-10).any():
            status = Status.RAY
        else:
            for column in range(k + 1):
                ratios = (table[:, column] / table[:, entering]).where(tied, math.inf)
                tied = ratios <= ratios.min() + 1e-13
            row = int(tied.nonzero()[0])
    x = q.new_zeros(2 * k + 2).index_put_((torch.tensor(basis),), table[:, 0])[k + 1 : -1].clamp_min(0)
    residual = float(x.minimum(m @ x + q).abs().max() / (q.abs().max() or 1))
    status = Status.INACCURATE if status is Status.SOLVED and residual > 1e-9 else status
    solution = Solution(x, steps, residual, status, 0.0)
    if status is not Status.SOLVED:
        raise SolverError(solution)
    return solution
