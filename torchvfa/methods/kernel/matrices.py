"""The dense linear algebra of kernel matrices."""

import torch
from torch import Tensor

from torchvfa.linalg import Operator, cholesky_solver

Noise = float | Tensor

_FIRST_CHECK = 32  # Arnoldi steps before the first eigendecomposition. Their number then doubles between checks
_MAX_KRYLOV = 256  # beyond this, the eigendecomposition would cost more than the solve that it guards


def regularized(gram: Tensor, noise: Noise) -> Tensor:
    """K + Σ in a new tensor, where Σ is a number times I, a diagonal or a matrix."""
    if isinstance(noise, Tensor) and noise.ndim == 2:
        return gram + noise
    matrix = gram.clone()
    matrix.diagonal().add_(noise)
    return matrix


def factorize(matrix: Tensor) -> bool:
    """Overwrite a matrix with the Cholesky factor of its lower triangle, and return whether there is one."""
    failed = matrix.new_empty((), dtype=torch.int32)
    torch.linalg.cholesky_ex(matrix.mT, upper=True, out=(matrix.mT, failed))  # in LAPACK's layout, it needs no copy
    return not failed


def cholesky(gram: Tensor, noise: float) -> Tensor:
    """The lower Cholesky factor of K + noise·I."""
    if not factorize(factor := regularized(gram, noise)):
        raise ValueError(
            f"The kernel matrix plus {noise:g}·I is not positive definite. Either the kernel is not positive "
            "semi-definite, or states repeat and the regulariser is too small for that."
        )
    return factor


def solver(gram: Tensor, noise: Noise) -> Operator:
    """The function that applies (K + Σ)⁻¹ to a vector or a matrix."""
    if not isinstance(noise, Tensor):
        return cholesky_solver(cholesky(gram, noise))
    factor, pivots, failed = torch.linalg.lu_factor_ex(regularized(gram, noise))  # Σ need not be symmetric
    pivot_sizes = factor.diagonal().abs()
    if failed or pivot_sizes.min() < 1e-14 * pivot_sizes.max():
        raise ValueError("The kernel matrix plus the regulariser is singular. Add a small number to its diagonal.")
    return lambda b: torch.linalg.lu_solve(factor, pivots, b.reshape(len(b), -1)).reshape(b.shape)


def spectral_radius(step: Operator, like: Tensor) -> float:
    """The largest modulus among the eigenvalues of a linear map of vectors shaped ``like``, by Arnoldi's method.

    It stops once the leading Ritz value is good to 1e-8, or to 2% of its distance from 1.
    """
    size = min(len(like), _MAX_KRYLOV)
    basis, projected = like.new_zeros(size + 1, len(like)), like.new_zeros(size + 1, size)
    vector = torch.rand(len(like), generator=torch.Generator().manual_seed(0), device="cpu").to(like)
    radius, look = 0.0, _FIRST_CHECK
    basis[0] = vector / vector.norm()
    for k in range(1, size + 1):
        vector = step(basis[k - 1])
        for _ in range(2):
            overlap = basis[:k] @ vector
            projected[:k, k - 1] += overlap
            vector = torch.addmv(vector, basis[:k].mT, overlap, alpha=-1)
        norm = float(vector.norm())
        if k in (look, size) or norm < 1e-12:
            values, vectors = torch.linalg.eig(projected[:k, :k])
            leader = int(values.abs().argmax())
            radius, look = float(values[leader].abs()), 2 * look
            if norm * float(vectors[-1, leader].abs()) < max(0.02 * abs(1 - radius), 1e-8):
                break
        projected[k, k - 1], basis[k] = norm, vector / norm
    return radius
