"""The linear system A·x = b that every solver works on."""

import copy
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, as_tensor, as_vector, check_entries, check_finite
from torchvfa.solvers.features import Features, as_features, features_of, inner_products

_SKETCH_STRIDE = 14
_GATHERED = 2**19  # the entries to gather at once, so that they are still in the cache when they are multiplied
_WHOLE_PASS = 4_000_000  # up to this many entries, reading all features is faster than gathering a few


class System:
    """A square matrix A and a vector b, in float64. The constructors from features never form A.

    A system does not copy the arrays that it is given, so they must not change while it is in use.

    To give A a structure of your own, subclass this, set ``vector`` instead of calling ``__init__``, and implement
    `columns`, `product` and `norms`. Overriding `block` makes the solvers faster when k is large.

    Args:
        matrix: A, ``(k, k)``. It need not be symmetric.
        vector: b, ``(k,)``. `omp` also takes ``(k, m)``, for ``m`` targets.

    Attributes:
        vector: b.
        column_cost: How many numbers are read to compute one column of A. Solvers fetch cheap columns one at a time,
            and expensive ones in blocks.
        requires_grad: Whether `equations` depends on a tensor that needs a gradient. A subclass may set it.
    """

    vector: Tensor
    column_cost: float = math.inf
    requires_grad = False
    _matrix: Tensor | None = None
    _tracked: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    def __init__(self, matrix: Any, vector: Any) -> None:
        matrix = as_matrix("matrix", matrix, dtype=torch.float64)
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"matrix must be square, got shape {tuple(matrix.shape)}.")
        matrix, vector = matrix.to_dense(), as_targets("vector", vector, len(matrix), matrix.device)
        self._matrix, self.vector, self.column_cost = matrix.detach(), vector.detach(), 0
        if matrix.requires_grad or vector.requires_grad:
            self.requires_grad, self._tracked = True, partial(_given_equations, matrix, vector)

    @staticmethod
    def factored(left: Any, right: Any, target: Any) -> "System":
        """A = LᵀR/n and b = Lᵀy/n, for dense or sparse ``(n, k)`` factors and an ``(n,)`` or ``(n, m)`` target."""
        first, norms = as_features("left", left)
        second = first if right is left else as_features("right", right, first)[0]
        return _Factored.of(first, second, as_targets("target", target, first.n, norms.device), norms)

    @staticmethod
    def regression(features: Any, target: Any) -> "System":
        """A = ΦᵀΦ/n and b = Φᵀy/n, so that a penalty is scikit-learn's ``alpha``."""
        phi, norms = as_features("features", features)
        return _Factored.of(phi, phi, as_targets("target", target, phi.n, norms.device), norms)

    @staticmethod
    def td(features: Any, next_features: Any, reward: Any, discount: Any) -> "System":
        """A = Φᵀ(Φ − γΦ′)/n and b = Φᵀr/n. ``discount`` is a float, or ``(n,)`` with zeros at terminations."""
        phi, norms = as_features("features", features)
        next_phi, _ = as_features("next_features", next_features, phi)
        gamma = as_tensor("discount", discount, dtype=torch.float64, device=norms.device)
        gamma = as_vector("discount", gamma.expand(phi.n) if gamma.ndim == 0 else gamma, length=phi.n)
        check_entries("discount", gamma, (gamma >= 0) & (gamma <= 1), "numbers in [0, 1]")
        reward = as_targets("reward", reward, phi.n, norms.device)
        return _Factored.of(phi, _Differences(phi, next_phi, gamma), reward, norms)

    def __len__(self) -> int:
        return self.vector.shape[0]

    @cached_property
    def symmetric(self) -> bool:
        """Whether A is known to be symmetric. A subclass may set it."""
        if self._matrix is None:
            return False
        norms = self.norms()
        return bool(((self._matrix - self._matrix.T).abs_() <= torch.outer(1e-11 * norms, norms)).all())

    def columns(self, index: Tensor) -> Tensor:
        """The dense ``(k, m)`` columns of A at an ``(m,)`` int64 ``index``."""
        return self._given.T.index_select(0, index).T

    def column(self, feature: int) -> Tensor:
        """One ``(k,)`` column of A. Callers do not write to it."""
        if self._matrix is None:
            return self.columns(torch.tensor([feature], device=self.vector.device))[:, 0]
        return self._matrix[:, feature]

    def write_column(self, feature: int, out: Tensor) -> None:
        """Put one column of A in a contiguous ``(k,)`` tensor."""
        out.copy_(self.column(feature))

    def expect(self, feature: int, ranks: Tensor) -> None:
        """A prefetching hint: this column is needed next, and those with the lowest ``ranks`` are likely to follow."""

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The dense part of A where int64 ``rows`` and ``columns`` meet."""
        return self.columns(columns).T.index_select(1, rows).T

    def blocks(self, rows: Tensor, columns: Tensor) -> Tensor:
        """``(B, r, c)``: `block` for each of ``(B, r)`` rows and ``(B, c)`` columns. Callers may write to it."""
        parts = rows.unbind()
        blocks = list(map(self.block, parts, parts if columns is rows else columns.unbind()))
        return torch.stack(blocks) if len(blocks) > 1 else blocks[0].unsqueeze(0)

    def equations(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """A and b on the features at ``index``, with their gradients. The other methods need not record any."""
        return self._tracked(index) if self._tracked else (self.block(index, index), self.vector[index])

    def restricted(self, index: Tensor) -> "System":
        """The system on the features at ``index`` alone."""
        return System(self.block(index, index), self.vector[index])

    def with_vector(self, vector: Tensor) -> Self:
        """The same A with another b."""
        system = copy.copy(self)
        system.vector, system.requires_grad, system._tracked = vector, False, None  # noqa: SLF001  (a copy of this)
        return system

    def product(self, x: Tensor) -> Tensor:
        """A·x, for x of shape ``(k, m)``."""
        return self._given @ x

    def products(self, support: Tensor, points: Tensor) -> Tensor:
        """``(p, k)``: (A·x)ᵀ for each of ``(p, m)`` points, given as weights on an ``(m,)`` support."""
        return self.product(points.new_zeros(len(self), len(points)).index_add_(0, support, points.T)).T

    def combinations(self, index: Tensor, weights: Tensor) -> Tensor:
        """``(B, k)``: (A·x)ᵀ for each of B points, given as ``(B, s)`` weights on its own list of features."""
        return self.product(weights.new_zeros(index.shape[0], len(self)).scatter_add_(1, index, weights).T).T

    def sketch(self, support: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """A low-rank approximation of `products` with an error bound, or None if that would be no cheaper.

        Returns:
            ``(p, r)`` weights and ``(r, k)`` vectors whose product is near the truth, and ``(p,)`` radii. Entry (i, j)
            is off by at most radius i times norm j.
        """
        return None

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
        self._features, self._next_features, self._discount = features, next_features, discount.detach()
        self._tracked_discount = discount
        self.requires_grad = features.requires_grad or next_features.requires_grad or discount.requires_grad

    def tracked(self, index: Tensor) -> Tensor:
        return self._features.tracked(index) - self._tracked_discount[:, None] * self._next_features.tracked(index)

    def take(self, index: Tensor) -> Tensor:
        now, later = self._features.take(index), self._next_features.take(index) * -self._discount
        return later + now if now.is_sparse else now + later  # torch adds sparse to dense, but not the reverse

    def combine(self, weights: Tensor) -> Tensor:
        return self._features.combine(weights).addcmul_(self._next_features.combine(weights), self._discount, value=-1)

    def one(self, feature: int) -> Tensor:
        return self._features.one(feature).addcmul(self._next_features.one(feature), self._discount, value=-1)


class _Factored(System):
    """A = LᵀR/n."""

    def __init__(self, left: Features, right: Features | _Differences, vector: Tensor, norms: Tensor) -> None:
        self._left, self._right, self.vector, self._norms = left, right, vector, norms
        self.symmetric, self.column_cost = left is right, left.entries

    @classmethod
    def of(cls, left: Features, right: Features | _Differences, targets: Tensor, norms: Tensor) -> Self:
        """With b = Lᵀy/n."""
        plain = targets.detach()
        system = cls(left, right, left.mean_products(plain) if plain.ndim == 1 else left.correlate(plain.T).T, norms)
        if left.requires_grad or right.requires_grad or targets.requires_grad:
            system.requires_grad, system._tracked = True, partial(_factored_equations, left, right, targets)
        return system

    def columns(self, index: Tensor) -> Tensor:
        return self._left.correlate(self._right.take(index).to_dense()).T

    def column(self, feature: int) -> Tensor:
        return self._left.mean_products(self._right.one(feature))

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        right = self._right.take(columns)
        if self.symmetric and rows is columns:
            block = inner_products(right, right)
        elif right.is_sparse or rows.shape[0] * self._left.n <= _GATHERED:
            block = inner_products(right, self._left.take(rows))
        else:
            parts = rows.split(max(_GATHERED // self._left.n, 256))
            block = torch.cat([inner_products(right, self._left.take(part)) for part in parts], 1)
        return block.div_(self._left.n).T

    def restricted(self, index: Tensor) -> System:
        left = features_of(self._left.take(index).t())
        right = left if self.symmetric else features_of(self._right.take(index).t())
        return _Factored(left, right, self.vector[index], self._norms[index])

    def product(self, x: Tensor) -> Tensor:
        if x.shape[1] == 1 and self.column_cost <= _WHOLE_PASS:
            return self._left.mean_products(self._right.combine(x.reshape(-1))).unsqueeze(1)
        support = x.any(1).nonzero()[:, 0]
        return self.products(support, x[support].T).T if len(support) else torch.zeros_like(x)

    def products(self, support: Tensor, points: Tensor) -> Tensor:
        return self._left.correlate(points @ self._right.take(support))

    def sketch(self, support: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        if len(points) * self._left.n > self.column_cost:
            return None
        # Every R·x is close to the span of a few of them, and Cauchy-Schwarz bounds the effect of what is left.
        signals = points @ self._right.take(support)
        span = torch.linalg.qr(signals[(len(signals) - 1) % _SKETCH_STRIDE :: _SKETCH_STRIDE].T).Q.T
        mix = signals @ span.T
        left_over = torch.linalg.vector_norm(signals.addmm_(mix, span, alpha=-1), dim=1)
        return mix, self._left.correlate(span), left_over / math.sqrt(self._left.n)

    def norms(self) -> Tensor:
        return self._norms


def _given_equations(matrix: Tensor, vector: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    return matrix[index[:, None], index], vector[index]


def _factored_equations(
    left: Features, right: Features | _Differences, targets: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    columns = left.tracked(index)
    means = columns.T / left.n
    return means @ (columns if right is left else right.tracked(index)), means @ targets


def as_targets(name: str, value: Any, length: int, device: torch.device) -> Tensor:
    """``(n,)``, or ``(n, m)`` for m above one."""
    targets = as_tensor(name, value, dtype=torch.float64, device=device).to_dense()
    if targets.ndim == 2 and len(targets) == length and targets.shape[1] > 1:
        return check_finite(name, targets)
    return as_vector(name, targets, length=length)
