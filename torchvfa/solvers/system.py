"""The linear system A·x = b that every solver works on."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, as_tensor, as_vector, check_entries, check_finite
from torchvfa.solvers.features import Features, as_features, features_of, inner_products

_SKETCH_STRIDE = 14


class System:
    """A square matrix A and a vector b, in float64. The constructors from features never form A.

    A system refers to the arrays that it was given, so they must not change while it is in use.

    To give A a structure of your own, subclass this, set ``vector`` in place of calling ``__init__``, and write
    `columns`, `product` and `norms`. Overriding `block` makes the solvers faster when k is large.

    Args:
        matrix: A, ``(k, k)``. It need not be symmetric.
        vector: b, ``(k,)``. `omp` also takes ``(k, m)``, for ``m`` targets.

    Attributes:
        vector: b.
        column_cost: How many numbers are read to compute one column of A. Solvers fetch cheap columns one at a time,
            and dear ones in blocks.
    """

    vector: Tensor
    column_cost: float = math.inf
    _matrix: Tensor | None = None

    def __init__(self, matrix: Any, vector: Any) -> None:
        matrix = as_matrix("matrix", matrix, dtype=torch.float64).detach()
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"matrix must be square, got shape {tuple(matrix.shape)}.")
        self.vector = _as_targets("vector", vector, len(matrix), matrix.device)
        self._matrix, self.column_cost = matrix.to_dense(), 0

    @staticmethod
    def factored(left: Any, right: Any, target: Any) -> "System":
        """A = LᵀR/n and b = Lᵀy/n, for dense or sparse ``(n, k)`` factors and an ``(n,)`` or ``(n, m)`` target."""
        first, norms = as_features("left", left)
        second = first if right is left else as_features("right", right, first)[0]
        return _Factored(first, second, _project("target", target, first), norms)

    @staticmethod
    def regression(features: Any, target: Any) -> "System":
        """A = ΦᵀΦ/n and b = Φᵀy/n, so that a penalty is scikit-learn's ``alpha``."""
        phi, norms = as_features("features", features)
        return _Factored(phi, phi, _project("target", target, phi), norms)

    @staticmethod
    def td(features: Any, next_features: Any, reward: Any, discount: Any) -> "System":
        """A = Φᵀ(Φ − γΦ′)/n and b = Φᵀr/n. ``discount`` is a float, or ``(n,)`` with zeros at terminations."""
        phi, norms = as_features("features", features)
        next_phi, _ = as_features("next_features", next_features, phi)
        gamma = as_tensor("discount", discount, dtype=torch.float64, device=norms.device).detach()
        gamma = as_vector("discount", gamma.expand(phi.n) if gamma.ndim == 0 else gamma, length=phi.n)
        check_entries("discount", gamma, (gamma >= 0) & (gamma <= 1), "numbers in [0, 1]")
        return _Factored(phi, _Differences(phi, next_phi, gamma), _project("reward", reward, phi), norms)

    def __len__(self) -> int:
        return self.vector.shape[0]

    @cached_property
    def symmetric(self) -> bool:
        """Whether A is known to be symmetric. A subclass may set it."""
        if self._matrix is None:
            return False
        norms = self.norms()
        return bool(((self._matrix - self._matrix.T).abs_() <= torch.outer(1e-13 * norms, norms)).all())

    def columns(self, index: Tensor) -> Tensor:
        """The dense ``(k, m)`` columns of A at an ``(m,)`` int64 ``index``."""
        return self._given[:, index]

    def column(self, feature: int) -> Tensor:
        """One ``(k,)`` column of A. Callers do not write to it."""
        if self._matrix is None:
            return self.columns(torch.tensor([feature], device=self.vector.device))[:, 0]
        return self._matrix[:, feature]

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The dense part of A where int64 ``rows`` and ``columns`` meet."""
        return self.columns(columns)[rows] if self._matrix is None else self._matrix[rows[:, None], columns]

    def restricted(self, index: Tensor) -> "System":
        """The system on the features at ``index`` alone."""
        return System(self.block(index, index), self.vector[index])

    def product(self, x: Tensor) -> Tensor:
        """A·x, for x of shape ``(k, m)``."""
        return self._given @ x

    def sketch(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A·x to within a bound, for many ``(k, m)`` points along a path.

        Returns:
            ``(m, r)`` weights and ``(r, k)`` vectors whose product is near (A·x)ᵀ, and ``(m,)`` radii. Entry (i, j) is
            off by at most radius i times norm j.
        """
        return x.new_ones(x.shape[1]).diag(), self.product(x).T, x.new_zeros(x.shape[1])

    def norms(self) -> Tensor:
        """``(k,)``: each feature's root mean square, or √|Aⱼⱼ| given only A."""
        return self._given.diagonal().abs().sqrt()

    def correlation(self, x: Tensor) -> Tensor:
        """b − A·x, for x shaped like b."""
        return self.vector - self.product(x.reshape(len(self), -1)).reshape(x.shape)

    @property
    def _given(self) -> Tensor:
        if self._matrix is None:
            raise NotImplementedError(f"{type(self).__name__} must define columns, product and norms.")
        return self._matrix


class _Differences:
    """Φ − γΦ′, computed only for the features that are asked for."""

    def __init__(self, features: Features, next_features: Features, discount: Tensor) -> None:
        self._features, self._next_features, self._discount = features, next_features, discount

    def take(self, index: Tensor) -> Tensor:
        now, later = self._features.take(index), self._next_features.take(index) * -self._discount
        return later + now if now.is_sparse else now + later  # torch adds sparse to dense, but not the reverse

    def one(self, feature: int) -> Tensor:
        return self._features.one(feature).addcmul(self._next_features.one(feature), self._discount, value=-1)


class _Factored(System):
    """A = LᵀR/n."""

    def __init__(self, left: Features, right: Features | _Differences, vector: Tensor, norms: Tensor) -> None:
        self._left, self._right, self.vector, self._norms = left, right, vector, norms
        self.symmetric, self.column_cost = left is right, left.entries

    def columns(self, index: Tensor) -> Tensor:
        return self._correlate(self._right.take(index).to_dense())

    def column(self, feature: int) -> Tensor:
        return self._left.mean_products(self._right.one(feature))

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        left = self._left.take(rows)
        right = left if self.symmetric and rows is columns else self._right.take(columns)
        return inner_products(right, left).div_(self._left.n).T

    def restricted(self, index: Tensor) -> System:
        left = features_of(self._left.take(index).t())
        right = left if self.symmetric else features_of(self._right.take(index).t())
        return _Factored(left, right, self.vector[index], self._norms[index])

    def product(self, x: Tensor) -> Tensor:
        signals = self._signals(x)
        return torch.zeros_like(x) if signals is None else self._correlate(signals)

    def sketch(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        signals = self._signals(x) if x.shape[1] * self._left.n <= self.column_cost else None
        if signals is None:
            return super().sketch(x)
        # Every R·x is close to the span of a few of them, and Cauchy-Schwarz bounds the effect of what is left.
        span = torch.linalg.qr(signals.flip(0)[::_SKETCH_STRIDE].T).Q.T
        mix = signals @ span.T
        left_over = torch.linalg.vector_norm(signals.addmm_(mix, span, alpha=-1), dim=1)
        return mix, self._correlate(span).T, left_over / math.sqrt(self._left.n)

    def norms(self) -> Tensor:
        return self._norms

    def _signals(self, x: Tensor) -> Tensor | None:
        """(R·x)ᵀ, or None if x is zero."""
        support = x.any(1).nonzero()[:, 0]
        return x[support].T @ self._right.take(support) if len(support) else None

    def _correlate(self, signals: Tensor) -> Tensor:
        return self._left.correlate(signals / self._left.n).T


def _project(name: str, value: Any, features: Features) -> Tensor:
    """Φᵀy/n."""
    targets = _as_targets(name, value, features.n, features.rows.device)
    return features.mean_products(targets) if targets.ndim == 1 else features.correlate(targets.T / features.n).T


def _as_targets(name: str, value: Any, length: int, device: torch.device) -> Tensor:
    """``(n,)``, or ``(n, m)`` for m above one."""
    targets = as_tensor(name, value, dtype=torch.float64, device=device).detach().to_dense()
    if targets.ndim == 2 and len(targets) == length and targets.shape[1] > 1:
        return check_finite(name, targets)
    return as_vector(name, targets, length=length)
