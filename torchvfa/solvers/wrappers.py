"""Systems that wrap another: with a ridge term, with cached columns, or in non-negative variables."""

from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_tensor, as_vector, check_entries, check_number
from torchvfa.solvers.system import System

_FETCH_AHEAD = 500_000  # the cost of a column above which it pays to guess the next ones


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


class Cached(System):
    """Another system whose columns are cached, and fetched in growing blocks where one at a time would be slow."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._columns: dict[int, Tensor] = {}
        self.vector, self.symmetric, self.column_cost = system.vector, system.symmetric, system.column_cost

    def expect(self, feature: int, ranks: Tensor) -> None:
        if feature not in self._columns and self.column_cost > _FETCH_AHEAD:
            queue = (
                other for other in ranks.view(-1, len(self)).amin(0).argsort().tolist() if other not in self._columns
            )
            self._fetch([feature, *islice(queue, 12 + len(self._columns) // 8)])

    def columns(self, index: Tensor) -> Tensor:
        self._fetch(features := index.tolist())
        return torch.stack([self._columns[feature] for feature in features]).T

    def column(self, feature: int) -> Tensor:
        if feature not in self._columns:
            self._columns[feature] = self._system.column(feature)
        return self._columns[feature]

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        return super().block(rows, columns) if self.column_cost > _FETCH_AHEAD else self._system.block(rows, columns)

    def product(self, x: Tensor) -> Tensor:
        return self._system.product(x)

    def norms(self) -> Tensor:
        return self._system.norms()

    def _fetch(self, features: list[int]) -> None:
        if missing := sorted(set(features) - self._columns.keys()):
            columns = self._system.columns(torch.tensor(missing, device=self.vector.device))
            self._columns.update(zip(missing, columns.T.contiguous().unbind(), strict=True))


class Signed(System):
    """Another system in the 2k variables z = [x⁺; x⁻], where x = x⁺ − x⁻: [[A, −A], [−A, A]] and [b; −b]."""

    def __init__(self, system: System) -> None:
        self.unsigned, self._k = system, len(system)
        self.vector, self.column_cost = _mirror(system.vector), system.column_cost
        self._signs, *self._mirrors = _signs(self._k, self.vector.device)

    @property
    def symmetric(self) -> bool:
        return self.unsigned.symmetric

    def expect(self, feature: int, ranks: Tensor) -> None:
        self.unsigned.expect(feature % self._k, ranks)

    def columns(self, index: Tensor) -> Tensor:
        return _mirror(self.unsigned.columns(index % self._k).T * self._signs[index, None], dim=1).T

    def write_column(self, feature: int, out: Tensor) -> None:
        negative, feature = divmod(feature, self._k)
        torch.mul(self._mirrors[negative], self.unsigned.column(feature), out=out.view(2, -1))

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        if rows.shape[0] > self._k:  # most features are there with both signs
            return super().block(rows, columns)
        features = rows % self._k
        block = self.unsigned.block(features, features if columns is rows else columns % self._k)
        return (block * self._signs.take(columns)).mul_(self._signs.take(rows).unsqueeze(1))

    def product(self, x: Tensor) -> Tensor:
        return _mirror(self.unsigned.product(join_signs(x)))

    def products(self, support: Tensor, points: Tensor) -> Tensor:
        return _mirror(self.unsigned.products(support % self._k, points * self._signs[support]), dim=1)

    def sketch(self, support: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        sketch = self.unsigned.sketch(support % self._k, points * self._signs[support])
        return sketch and (sketch[0], _mirror(sketch[1], dim=1), sketch[2])

    def norms(self) -> Tensor:
        return torch.cat([self.unsigned.norms()] * 2)


@lru_cache(maxsize=16)
def _signs(k: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The sign of each of 2k variables, then ``(2, 1)`` signs of the halves of a positive column and a negative one."""
    halves = torch.tensor([[1], [-1]], dtype=torch.float64, device=device)
    return halves.expand(2, k).flatten(), halves, -halves


def split_signs(x: Tensor) -> Tensor:
    """z = [x⁺; x⁻]."""
    return _mirror(x).clamp_min_(0)


def join_signs(z: Tensor) -> Tensor:
    """x = x⁺ − x⁻."""
    k = z.shape[0] // 2
    return z[:k] - z[k:]


def _mirror(tensor: Tensor, dim: int = 0) -> Tensor:
    return torch.cat([tensor, -tensor], dim)


def with_ridge(system: System, ridge: Any) -> System:
    """Check a solver's ``system`` and ``ridge`` arguments, and return the system with the ridge added."""
    if not isinstance(system, System):
        raise TypeError(f"system must be a System, such as System.regression(X, y), got {type(system).__name__}.")
    if isinstance(ridge, int | float) and ridge == 0:
        return system
    diagonal = per_feature("ridge", ridge, system)
    return Ridged(system, diagonal) if diagonal.any() else system


def per_feature(name: str, value: Any, system: System) -> Tensor:
    """Convert one non-negative number, or one for each feature, to ``(k,)``."""
    if isinstance(value, int | float):
        return system.vector.new_full((len(system),), check_number(name, value, 0))
    values = as_tensor(name, value, dtype=torch.float64, device=system.vector.device).detach()
    values = as_vector(name, values.expand(len(system)) if values.ndim == 0 else values, length=len(system))
    check_entries(name, values, values >= 0, "non-negative numbers")
    return values
