"""The LASSO and sparse coding, for one target or for many, with the conventions of scikit-learn."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, as_tensor, as_vector, check_count, check_entries, check_finite, check_number
from torchvfa.solvers.batch import Batch
from torchvfa.solvers.complementarity import complementary
from torchvfa.solvers.gradients import batch_gradient, l1_gradient, needs_gradient
from torchvfa.solvers.system import System, as_targets


@overload
def lasso(X: Any, y: Any, alpha: Any, *, sample_weight: Any = ..., fit_intercept: Literal[False] = ...) -> Tensor: ...
@overload
def lasso(
    X: Any, y: Any, alpha: Any, *, sample_weight: Any = ..., fit_intercept: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def lasso(
    X: Any, y: Any, alpha: Any, *, sample_weight: Any = None, fit_intercept: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The w that minimises ‖y − Xw‖²/2n + alpha·‖w‖₁: the ``coef_`` of scikit-learn's ``Lasso``, in float64.

    It is differentiable in ``X``, ``y``, ``alpha`` and ``sample_weight``.

    Args:
        X: ``(n, k)``, dense or sparse.
        y: ``(n,)``, or ``(n, m)`` for m separate problems.
        alpha: The penalty.
        sample_weight: ``(n,)`` non-negative weights for the squared errors. Only their ratios matter.
        fit_intercept: Whether to fit an unpenalised intercept. Unlike in scikit-learn, the default is not to.

    Returns:
        w, ``(k,)`` or ``(m, k)``. With ``fit_intercept``, the pair of w and the intercept, ``()`` or ``(m,)``.
    """
    check_number("alpha", alpha, 0)
    X = as_tensor("X", X, dtype=torch.float64)
    if sample_weight is not None or fit_intercept or X.ndim != 2:  # otherwise the system's one pass checks it
        X = as_matrix("X", X)
    y = as_targets("y", y, len(X), X.device)
    shares = None if sample_weight is None else as_sample_weight(sample_weight, len(X), X.device)
    if not fit_intercept:
        return _solve(X, y, alpha, 1.0, shares)
    means = X.new_full((len(X),), 1 / len(X), layout=torch.strided) if shares is None else shares / len(X)
    level = means @ y
    if X.layout == torch.strided:
        center = means @ X
        w = _solve(X - center, y - level, alpha, 1.0, shares)
        return w, level - w @ center
    # Centring would make a sparse matrix dense, so add a constant feature of about the same size as the others.
    X = X.to_sparse_coo()
    height = float(X.detach().norm()) / X.numel() ** 0.5 or 1.0
    factors = means.new_ones(X.shape[1] + 1)
    factors[-1] = 0
    constant = means.new_full((len(X), 1), height).to_sparse()
    w = _solve(torch.cat([X, constant], 1), y - level, alpha, factors, shares)
    return w[..., :-1], level + height * w[..., -1]


def sparse_encode(signals: Any, dictionary: Any, *, alpha: Any = None, max_features: int | None = None) -> Tensor:
    """Approximate each signal by a weighted sum of a few atoms, as scikit-learn's ``sparse_encode`` does.

    Give either ``alpha`` or ``max_features``. The codes are differentiable in ``signals``, ``dictionary`` and
    ``alpha``.

    Args:
        signals: ``(B, n)``, or ``(..., n)``.
        dictionary: ``(k, n)``, an atom in each row. Both methods favour long atoms, so give them equal norms.
        alpha: Minimise ‖signal − code·dictionary‖²/2 + alpha·‖code‖₁. This alpha is n times that of `lasso`.
        max_features: Choose up to this many atoms by orthogonal matching pursuit.

    Returns:
        The ``(..., k)`` codes. They are found in float64, and rounded to float32 if both inputs are float32.
    """
    if (alpha is None) == (max_features is None):
        raise ValueError("Give either alpha, for the LASSO, or max_features, for orthogonal matching pursuit.")
    atoms = as_tensor("dictionary", dictionary)
    if atoms.ndim != 2:
        raise ValueError(f"dictionary must have shape (atoms, n), got {tuple(atoms.shape)}.")
    atoms, (k, n) = as_matrix("dictionary", atoms), atoms.shape
    signals = as_tensor("signals", signals, device=atoms.device).to_dense()
    if signals.shape[-1:] != (n,):
        raise ValueError(
            f"signals must have shape (..., {n}), as each atom has {n} entries, got {tuple(signals.shape)}."
        )
    size = 0 if max_features is None else check_count("max_features", max_features, 0)
    penalty = 0.0 if alpha is None else check_number("alpha", alpha, 0) / n
    dtype, shape = torch.promote_types(signals.dtype, atoms.dtype), (*signals.shape[:-1], k)
    if not check_finite("signals", signals).numel():
        return signals.new_zeros(shape, dtype=dtype)
    features = atoms.double().t()
    system = System.regression(features, signals.reshape(-1, n).T)
    with torch.no_grad():
        batch = Batch(system, features)
        codes = batch.omp(size) if alpha is None else batch.lasso(penalty, 1.0)
    if needs_gradient(system, alpha):
        codes = batch_gradient(system, codes, alpha.double() / n if needs_gradient(alpha) else penalty, 1.0)
    return codes.view(shape).to(dtype)


def as_sample_weight(sample_weight: Any, length: int, device: torch.device) -> Tensor:
    """Convert to ``(length,)`` non-negative weights with a mean of one."""
    weights = as_vector("sample_weight", sample_weight, length=length, dtype=torch.float64, device=device)
    check_entries("sample_weight", weights, weights >= 0, "non-negative numbers")
    if not weights.any():
        raise ValueError("sample_weight must hold at least one positive number, got only zeros.")
    return weights / weights.mean()


def _solve(X: Tensor, y: Tensor, alpha: Any, factors: Any, shares: Tensor | None) -> Tensor:
    """The weights for one target or several, with no intercept."""
    features, targets = X, y
    if shares is not None:
        roots = shares.detach().sqrt()[:, None]
        features, targets = X * roots, y * (roots if y.ndim == 2 else roots[:, 0])
    system = System.regression(features, targets)
    with torch.no_grad():
        if y.ndim == 1:
            w = complementary(system, alpha, factors=factors).x
        else:
            w = Batch(system, features).lasso(check_number("alpha", alpha), factors)
    if shares is not None and needs_gradient(shares):  # a square root has no derivative at a weight of zero
        system = System.factored(X.to_dense() * shares[:, None], X, y)
    if not needs_gradient(system, alpha):
        return w
    return l1_gradient(system, w, alpha, factors, 0.0) if y.ndim == 1 else batch_gradient(system, w, alpha, factors)
