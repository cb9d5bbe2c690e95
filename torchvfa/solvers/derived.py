"""Systems that are made from another, and the checks of the arguments that make them."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_tensor, as_vector, check_entries, check_number
from torchvfa.solvers.system import System


class Ridged(System):
    """Another system, with ``(k,)`` numbers added to the diagonal of A."""

    def __init__(self, system: System, ridge: Tensor) -> None:
        self._system, self._ridge = system, ridge
        self.vector, self.symmetric, self.column_cost = system.vector, system.symmetric, system.column_cost

    def columns(self, index: Tensor) -> Tensor:
        diagonal = index, torch.arange(len(index), device=index.device)
        return self._system.columns(index).index_put(diagonal, self._ridge[index], accumulate=True)

    def column(self, feature: int) -> Tensor:
        column = self._system.column(feature).clone()
        column[feature].add_(self._ridge[feature])
        return column

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._system.block(rows, columns) + (rows[:, None] == columns) * self._ridge[columns]

    def restricted(self, index: Tensor) -> System:
        return Ridged(self._system.restricted(index), self._ridge[index])

    def product(self, x: Tensor) -> Tensor:
        return self._system.product(x) + self._ridge[:, None] * x

    def norms(self) -> Tensor:
        return self._system.norms().hypot(self._ridge.sqrt())


class Signed(System):
    """Another system in the 2k variables z = [x⁺; x⁻], where x = x⁺ − x⁻: [[A, −A], [−A, A]] and [b; −b]."""

    def __init__(self, system: System) -> None:
        self._system, self._k = system, len(system)
        self._columns: dict[int, Tensor] = {}  # features often leave and come back
        self.vector, self.column_cost = _mirror(system.vector), system.column_cost

    @property
    def symmetric(self) -> bool:
        return self._system.symmetric

    def columns(self, index: Tensor) -> Tensor:
        return _mirror(self._system.columns(index % self._k) * self._signs(index))

    def column(self, feature: int) -> Tensor:
        column = self._columns.get(feature % self._k)
        if column is None:
            column = self._columns[feature % self._k] = self._system.column(feature % self._k)
        return torch.cat([column, -column] if feature < self._k else [-column, column])

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        if len(rows) > self._k:  # most features are there with both signs
            features, places = (columns % self._k).unique(return_inverse=True)
            return _mirror(self._system.columns(features)[:, places] * self._signs(columns))[rows]
        features = rows % self._k
        block = self._system.block(features, features if columns is rows else columns % self._k)
        return (block * self._signs(columns)).mul_(self._signs(rows)[:, None])

    def product(self, x: Tensor) -> Tensor:
        return _mirror(self._system.product(join_signs(x)).T, dim=1).T

    def sketch(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mix, products, radius = self._system.sketch(join_signs(x))
        return mix, _mirror(products, dim=1), radius

    def norms(self) -> Tensor:
        return torch.cat([self._system.norms()] * 2)

    def _signs(self, index: Tensor) -> Tensor:
        return torch.where(index < self._k, 1.0, -1.0)


def split_signs(x: Tensor) -> Tensor:
    """z = [x⁺; x⁻]."""
    return _mirror(x).clamp_min_(0)


def join_signs(z: Tensor) -> Tensor:
    """x = x⁺ − x⁻."""
    return torch.sub(*z.chunk(2))


def _mirror(tensor: Tensor, dim: int = 0) -> Tensor:
    return torch.cat([tensor, -tensor], dim)


def with_ridge(system: System, ridge: Any) -> System:
    """Check a solver's ``system`` and ``ridge`` arguments, and join them."""
    if not isinstance(system, System):
        raise TypeError(f"system must be a System, such as System.regression(X, y), got {type(system).__name__}.")
    if isinstance(ridge, int | float) and ridge == 0:
        return system
    return Ridged(system, per_feature("ridge", ridge, system))


def per_feature(name: str, value: Any, system: System) -> Tensor:
    """Convert one non-negative number, or one for each feature, to ``(k,)``."""
    if isinstance(value, int | float):
        return system.vector.new_full((len(system),), check_number(name, value, 0))
    values = as_tensor(name, value, dtype=torch.float64, device=system.vector.device).detach()
    values = as_vector(name, values.expand(len(system)) if values.ndim == 0 else values, length=len(system))
    check_entries(name, values, values >= 0, "non-negative numbers")
    return values
