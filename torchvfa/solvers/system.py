"""The linear system A·x = b that every solver works on."""

from typing import Any, Self

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, as_tensor, as_vector, check_entries


class System:
    """A square matrix A and a vector b, in float64. A may be held as two factors, A = LᵀR/n, and is then never formed.

    Args:
        matrix: A, ``(k, k)``. It need not be symmetric.
        vector: b, ``(k,)``.
    """

    def __init__(self, matrix: Any, vector: Any) -> None:
        self.vector = as_vector("vector", vector, dtype=torch.float64).detach()
        k = len(self.vector)
        self._right = as_matrix("matrix", matrix, rows=k, columns=k, dtype=torch.float64).detach()
        self._left: Tensor | None = None

    @classmethod
    def factored(cls, left: Any, right: Any, target: Any) -> Self:
        """A = LᵀR/n and b = Lᵀy/n, for ``(n, k)`` factors and an ``(n,)`` target."""
        system = object.__new__(cls)
        system._left = as_matrix("features", left, dtype=torch.float64).detach()
        n, k = system._left.shape
        same = right is left
        system._right = system._left if same else as_matrix("right", right, rows=n, columns=k, dtype=torch.float64)
        system.vector = as_vector("target", target, length=n, dtype=torch.float64).detach() @ system._left / n
        return system

    @classmethod
    def regression(cls, features: Any, target: Any) -> Self:
        """A = ΦᵀΦ/n and b = Φᵀy/n, so that a penalty is scikit-learn's ``alpha``."""
        return cls.factored(features, features, target)

    @classmethod
    def td(cls, features: Any, next_features: Any, reward: Any, discount: Any) -> Self:
        """A = Φᵀ(Φ − γΦ′)/n and b = Φᵀr/n. ``discount`` is a float, or ``(n,)`` with zeros at terminations."""
        phi = as_matrix("features", features, dtype=torch.float64).detach()
        n, k = phi.shape
        next_phi = as_matrix("next_features", next_features, rows=n, columns=k, dtype=torch.float64).detach()
        gamma = as_tensor("discount", discount, dtype=torch.float64, device=phi.device)
        gamma = as_vector("discount", gamma.expand(n) if gamma.ndim == 0 else gamma, length=n)
        check_entries("discount", gamma, (gamma >= 0) & (gamma <= 1), "numbers in [0, 1]")
        return cls.factored(phi, phi - gamma[:, None] * next_phi, as_vector("reward", reward, length=n))

    def __len__(self) -> int:
        return len(self.vector)

    def columns(self, index: Any) -> Tensor:
        """The ``(k, m)`` columns of A at ``index``."""
        columns = self._right[:, index]
        return columns if self._left is None else self._left.mT @ columns / len(columns)

    def correlation(self, x: Tensor) -> Tensor:
        """b − A·x."""
        product = self._right @ x
        return self.vector - (product if self._left is None else product @ self._left / len(product))
