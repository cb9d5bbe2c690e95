"""The linear system A·x = b that every solver works on."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, as_tensor, as_vector, check_entries, check_finite


class System:
    """A square matrix A and a vector b, in float64. The constructors from features never form A.

    To give A a structure of your own, subclass this, set ``vector`` in place of calling ``__init__``, and write
    `columns`, `product` and `norms`. Overriding `block` makes the solvers faster when k is large.

    Args:
        matrix: A, ``(k, k)``. It need not be symmetric.
        vector: b, ``(k,)``. `omp` also takes ``(k, m)``, for ``m`` targets.

    Attributes:
        vector: b.
        symmetric: Whether A is known to be symmetric.
    """

    vector: Tensor
    symmetric: bool = False

    def __init__(self, matrix: Any, vector: Any) -> None:
        matrix = _as_factor("matrix", matrix)
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"matrix must be square, got shape {tuple(matrix.shape)}.")
        self._matrix = matrix.to_dense()
        self.vector = _as_targets("vector", vector, matrix)
        norms = self.norms()
        self.symmetric = bool(((self._matrix - self._matrix.T).abs_() <= 1e-13 * norms[:, None] * norms).all())

    @staticmethod
    def factored(left: Any, right: Any, target: Any) -> "System":
        """A = LᵀR/n and b = Lᵀy/n, for dense or sparse ``(n, k)`` factors and an ``(n,)`` or ``(n, m)`` target."""
        first = _as_factor("left", left)
        second = first if right is left else _as_factor("right", right, like=first)
        return _Factored(first, second, _as_targets("target", target, first))

    @staticmethod
    def regression(features: Any, target: Any) -> "System":
        """A = ΦᵀΦ/n and b = Φᵀy/n, so that a penalty is scikit-learn's ``alpha``."""
        phi = _as_factor("features", features)
        return _Factored(phi, phi, _as_targets("target", target, phi))

    @staticmethod
    def td(features: Any, next_features: Any, reward: Any, discount: Any) -> "System":
        """A = Φᵀ(Φ − γΦ′)/n and b = Φᵀr/n. ``discount`` is a float, or ``(n,)`` with zeros at terminations."""
        phi = _as_factor("features", features)
        next_phi = _as_factor("next_features", next_features, like=phi)
        gamma = as_tensor("discount", discount, dtype=torch.float64, device=phi.device).detach()
        gamma = as_vector("discount", gamma.expand(len(phi)) if gamma.ndim == 0 else gamma, length=len(phi))
        check_entries("discount", gamma, (gamma >= 0) & (gamma <= 1), "numbers in [0, 1]")
        difference = next_phi * -gamma[:, None] + phi if phi.is_sparse else phi + next_phi * -gamma[:, None]
        return _Factored(phi, difference, _as_targets("reward", reward, phi))

    def __len__(self) -> int:
        return len(self.vector)

    def columns(self, index: Tensor) -> Tensor:
        """The dense ``(k, m)`` columns of A at an ``(m,)`` int64 ``index``."""
        return self._matrix[:, index]

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The dense part of A where int64 ``rows`` and ``columns`` meet."""
        return self.columns(columns)[rows]

    def product(self, x: Tensor) -> Tensor:
        """A·x, for x of shape ``(k, m)``."""
        return self._matrix @ x

    def norms(self) -> Tensor:
        """``(k,)``: each feature's root mean square, or √|Aⱼⱼ| given only A."""
        return self._matrix.diagonal().abs().sqrt()

    def correlation(self, x: Tensor) -> Tensor:
        """b − A·x, for x shaped like b."""
        return self.vector - self.product(x.reshape(len(self), -1)).reshape(x.shape)


class _Factored(System):
    """A = LᵀR/n."""

    def __init__(self, left: Tensor, right: Tensor, target: Tensor) -> None:
        self._left, self._right, self.symmetric = left, right, left is right
        self.vector = left.t() @ target / len(left)

    def columns(self, index: Tensor) -> Tensor:
        return self._left.t() @ self._right.index_select(1, index).to_dense() / len(self._left)

    def product(self, x: Tensor) -> Tensor:
        return self._left.t() @ (self._right @ x) / len(self._left)

    def norms(self) -> Tensor:
        return (self._left.square().sum(0).to_dense() / len(self._left)).sqrt()


class Ridged(System):
    """Another system, with ``(k,)`` numbers added to the diagonal of A."""

    def __init__(self, system: System, ridge: Tensor) -> None:
        self._system, self._ridge, self.vector, self.symmetric = system, ridge, system.vector, system.symmetric

    def columns(self, index: Tensor) -> Tensor:
        places = index, torch.arange(len(index), device=index.device)
        return self._system.columns(index).index_put(places, self._ridge[index], accumulate=True)

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._system.block(rows, columns) + (rows[:, None] == columns) * self._ridge[columns]

    def product(self, x: Tensor) -> Tensor:
        return self._system.product(x) + self._ridge[:, None] * x

    def norms(self) -> Tensor:
        return self._system.norms().hypot(self._ridge.sqrt())


def with_ridge(system: System, ridge: Any) -> System:
    """Check a solver's ``system`` and ``ridge`` arguments, and join them."""
    if not isinstance(system, System):
        raise TypeError(f"system must be a System, such as System.regression(X, y), got {type(system).__name__}.")
    if isinstance(ridge, int | float) and ridge == 0:
        return system
    return Ridged(system, per_feature("ridge", ridge, system))


def per_feature(name: str, value: Any, system: System) -> Tensor:
    """Convert one non-negative number, or one for each feature, to ``(k,)``."""
    values = as_tensor(name, value, dtype=torch.float64, device=system.vector.device).detach()
    values = as_vector(name, values.expand(len(system)) if values.ndim == 0 else values, length=len(system))
    check_entries(name, values, values >= 0, "non-negative numbers")
    return values


def _as_factor(name: str, value: Any, like: Tensor | None = None) -> Tensor:
    (rows, columns), device = ((None, None), None) if like is None else (like.shape, like.device)
    matrix = as_matrix(name, value, rows=rows, columns=columns, dtype=torch.float64, device=device).detach()
    if matrix.layout == torch.strided and (like is None or not like.is_sparse):
        return matrix
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return matrix.to_sparse_coo().coalesce()


def _as_targets(name: str, value: Any, like: Tensor) -> Tensor:
    """``(n,)``, or ``(n, m)`` for m above one."""
    targets = as_tensor(name, value, dtype=torch.float64, device=like.device).detach().to_dense()
    if targets.ndim == 2 and len(targets) == len(like) and targets.shape[1] > 1:
        return check_finite(name, targets)
    return as_vector(name, targets, length=len(like))
