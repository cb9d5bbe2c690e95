"""Trajectories as linear observations of V with independent noise, which is the form that GPTD solves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchvfa.data.states import stack_states
from torchvfa.methods.kernel.steps import Steps


@dataclass(frozen=True)
class Prefix:
    """The earlier part of an unfinished trajectory, as one observation: features·w = weight·G + offset + noise.

    G is the return from the point where that part ended. This observation replaces the one that the point gives.
    """

    features: Tensor
    weight: Tensor
    offset: Tensor


class Observations:
    """target = A·V(points) + white noise, equivalent to r = H·V + noise.

    The points are those at which the transitions start, followed by the end of each truncated trajectory. With white
    noise, A is H. With noise σ²HHᵀ, each transition instead observes its return, G = V(s) − γᵗV(end), with noise in
    both V(s) and V(end). A must then also whiten the noise that the transitions of a trajectory share. Either way,
    A = [I 0] − spread·pool for two sparse matrices.

    Args:
        steps, gamma: The transitions and the discount.
        white: Whether the noise in r is σ²I, rather than σ²HHᵀ.
        prefix: The part of the first trajectory that came before these transitions. White noise needs none.

    Attributes:
        direct: Whether A is the identity.
    """

    def __init__(self, steps: Steps, gamma: float, *, white: bool, prefix: Prefix | None = None) -> None:
        n, rows, continues = len(steps), torch.arange(len(steps), device=steps.table.device), steps.continues
        cut = steps.alive & ~continues
        self.points, successor = stack_states(steps.point, steps.next_point, continues, steps.alive)
        tails, end = len(self.points) - n, (cut.cumsum(0) - 1).clamp_min(0)  # `end` is valid where a trajectory ends
        self._n, self.direct = n, not (tails or white)
        if white:
            self._spread = sparse_matrix(rows, rows, gamma * steps.alive.double(), (n, n))
            self._pool = sparse_matrix(rows, successor, torch.ones_like(steps.reward), (n, n + tails))
            self.target = steps.reward
            return
        self.target, last, reach = steps.returns(gamma)
        if prefix is not None:
            self.target[0], reach[0] = prefix.weight * self.target[0] + prefix.offset, prefix.weight * reach[0]
        self._returns, self._reach = self.target, reach * (last == n - 1)
        if self.direct:
            return
        # (I + ggᵀ)^(−½) = I − c·ggᵀ for a trajectory's discounts g, with c = 1/(ω² + ω) and ω² = 1 + gᵀg.
        group, ends = end[last], torch.arange(tails, device=rows.device)
        weight = reach.new_ones(tails).index_add_(0, group, reach**2).sqrt()
        self._spread = sparse_matrix(rows, group, reach, (n, tails))
        entries = torch.cat([reach / (weight**2 + weight)[group], 1 / weight])
        self._pool = sparse_matrix(torch.cat([group, ends]), torch.cat([rows, n + ends]), entries, (tails, n + tails))
        self.target = self(torch.cat([self.target, reach.new_zeros(tails)])[:, None])[:, 0]

    def __call__(self, values: Tensor) -> Tensor:
        """A·values, for a matrix with a row for each point."""
        if self.direct:
            return values
        return torch.addmm(values[: self._n], self._spread.to(values), self._pool.to(values) @ values, alpha=-1)

    def transposed(self, values: Tensor) -> Tensor:
        """Aᵀ·values, for a matrix with a row for each observation."""
        if self.direct:
            return values
        padded = torch.nn.functional.pad(values, (0, 0, 0, len(self.points) - self._n))
        return padded - self._pool.t() @ (self._spread.t() @ values)

    def summary(self, features: Tensor) -> Prefix:
        """The last trajectory, which must be unfinished, as a `Prefix`. ``features`` are those of all points."""
        weight = (1 + self._reach @ self._reach).sqrt()
        pooled = self._reach @ features[: self._n] + features[-1]
        return Prefix(pooled / weight, weight, self._reach @ self._returns / weight)


def sparse_matrix(rows: Tensor, columns: Tensor, entries: Tensor, shape: tuple[int, int]) -> Tensor:
    """The matrix with these entries, and zeros elsewhere."""
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), entries, shape, check_invariants=False).coalesce()
