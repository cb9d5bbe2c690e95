"""A dictionary of centres, and the orthonormal features that a kernel has on them."""

import math

import torch
from torch import Tensor

from torchvfa.nn.gaussians import is_batched
from torchvfa.nn.kernels import Kernel
from torchvfa.serialization import FittedModule

FINEST = 1e-10  # below this share of k(x, x), a residual is rounding error
_CANDIDATES = 96  # pivots tried at once: enough for a fast matrix product, and few enough to be mostly independent


class Dictionary(FittedModule):
    """A kernel on points, which are states with weights on the actions (see `steps`), and a set of centres.

    Args:
        kernel: The kernel on states.
        action_gram: The kernel between actions, ``(outputs, outputs)``.

    Attributes:
        centers: ``(m, d + outputs)`` points.
        factor: L, the Cholesky factor of the centres' Gram matrix. It is empty in an exact method, where every
            transition is a centre and nothing is projected.
    """

    action_gram: Tensor
    centers: Tensor
    factor: Tensor

    def __init__(self, kernel: Kernel, action_gram: Tensor) -> None:
        super().__init__()
        self.kernel = kernel
        self.register_buffer("action_gram", action_gram)
        self.register_buffer("centers", action_gram.new_empty(0))
        self.register_buffer("factor", action_gram.new_empty(0, 0))

    def __len__(self) -> int:
        return len(self.centers)

    def blank(self) -> "Dictionary":
        """The same kernel with no centres."""
        return Dictionary(self.kernel, self.action_gram)

    def on_states(self) -> "Dictionary":
        """The same kernel with no centres, and one action."""
        return Dictionary(self.kernel, self.action_gram.new_ones(1, 1))

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        """The kernel between two sets of points."""
        outputs = len(self.action_gram)
        gram = self.kernel.gram(x[:, :-outputs], y[:, :-outputs])
        left, right = x[:, -outputs:], self.action_gram @ y[:, -outputs:].mT
        if outputs > 1 or is_batched(x.new_zeros(1)):  # under vmap, nothing may depend on the weights
            return gram * (left @ right)
        return gram if (left == 1).all() & (right == 1).all() else (gram * left).mul_(right)

    def diagonal(self, x: Tensor) -> Tensor:
        """The kernel between each point and itself."""
        state, weights = x[:, : -len(self.action_gram)], x[:, -len(self.action_gram) :]
        return self.kernel.diagonal(state) * (weights @ self.action_gram * weights).sum(1)

    def values(self, state: Tensor, weights: Tensor) -> Tensor:
        """Σⱼ weightsⱼ·k((s, a), centreⱼ) at ``(n, d)`` states, for each action: ``(n, outputs)``."""
        centers, actions = self.centers.tensor_split([state.shape[1]], 1)
        coefficients = weights[:, None] * actions @ self.action_gram
        return torch.cat([self.kernel.gram(part, centers) @ coefficients for part in state.split(_rows(len(self)))])

    def apply_to(self, points: Tensor, weights: Tensor) -> Tensor:
        """Σⱼ weightsⱼ·k(point, centreⱼ), ``(n,)``."""
        outputs = len(self.action_gram)
        return (self.values(points[:, :-outputs], weights) * points[:, -outputs:]).sum(1)

    def features(self, points: Tensor) -> Tensor:
        """z = L⁻¹k(point), ``(n, m)``. Their dot products are the kernel, projected on the centres."""
        if not len(self):
            return points.new_empty(len(points), 0)
        return self.whiten(self.gram(points, self.centers))

    def whiten(self, rows: Tensor) -> Tensor:
        """Turn rows of kernel values into rows of features."""
        return torch.linalg.solve_triangular(self.factor, rows.mT, upper=False).mT

    def unwhiten(self, weights: Tensor) -> Tensor:
        """Turn ``(m, ...)`` weights on the features into weights on the centres."""
        columns = weights if weights.ndim == 2 else weights[:, None]
        return torch.linalg.solve_triangular(self.factor.mT, columns, upper=True).reshape(weights.shape).contiguous()

    def cover(self, points: Tensor, tolerance: float, limit: int) -> Tensor:
        """Add points as centres until all are covered or there are ``limit`` centres. Return the points' features.

        A point is covered when it is approximately linearly dependent on the centres: its squared distance from
        their span, k(x, x) − ‖z‖², is at most ``tolerance``·k(x, x). This is a randomly pivoted Cholesky
        factorisation that takes a block of pivots at a time. Features that were computed before stay valid once
        they are padded with zeros, as projections on the centres of that time.
        """
        features = self.features(points)
        if len(self) >= limit:
            return features
        diagonal = self.diagonal(points)
        residual, floor = diagonal - torch.linalg.vector_norm(features, dim=1) ** 2, tolerance * diagonal
        if (residual > floor).any():
            features = self._admit(points, features, residual, floor, limit)
        if not len(self):
            raise ValueError("kernel must give k(s, s) > 0 at some state of the data, and it does at none.")
        if (residual < -1e-2 * diagonal.abs()).any():
            raise ValueError("kernel must be positive semi-definite, but its Gram matrix on the data is not.")
        return features

    def _admit(self, points: Tensor, features: Tensor, residual: Tensor, floor: Tensor, limit: int) -> Tensor:
        """Add centres until ``residual``, which is updated in place, is down to ``floor``. Return the features."""
        noise = torch.empty(len(points), device="cpu").exponential_(generator=torch.Generator().manual_seed(0))
        noise, columns = noise.to(points), points.new_empty(min(limit, len(self) + len(points)), len(points))
        columns[: len(self)] = features.mT
        while (size := len(self)) < limit and (uncovered := (residual > floor).nonzero()[:, 0]).numel():
            rows = uncovered[(residual / noise)[uncovered].topk(min(_CANDIDATES, len(uncovered))).indices]
            rows = rows[residual[rows].log2().round().argsort(descending=True, stable=True)]
            known = columns[:size, rows].mT
            block = torch.addmm(self.gram(points[rows], points[rows]), known, known.mT, alpha=-1)
            residual[rows] = block.diagonal()
            chosen = _independent(block, floor[rows])[: limit - size]
            if len(chosen):
                corner = _leading_cholesky(block[chosen][:, chosen])
                rows, known = rows[chosen[: len(corner)]], known[chosen[: len(corner)]]
                rest = torch.addmm(self.gram(points, points[rows]).mT, known, columns[:size], alpha=-1)
                columns[size : size + len(rows)] = fresh = torch.linalg.solve_triangular(corner, rest, upper=False)
                residual.sub_(fresh.square().sum(0)).index_fill_(0, rows, 0)
                self.centers = torch.cat([self.centers, points[rows]])
                above = torch.nn.functional.pad(self.factor, (0, len(rows)))
                self.factor = torch.cat([above, torch.cat([known, corner], 1)])
        return columns[: len(self)].mT

    def resolves(self, noise: float, points: Tensor) -> bool:
        """Whether a regulariser is larger than the rounding error in the points' Gram matrix."""
        return bool(noise > FINEST * self.diagonal(points).mean())

    def gaps(self, points: Tensor, features: Tensor) -> Tensor:
        """Each point's squared distance from the span of the centres, as a share of its k(x, x)."""
        diagonal = self.diagonal(points)
        return (diagonal - features.square().sum(1)) / diagonal.clamp_min(math.ulp(0))

    def truncate(self, size: int) -> None:
        """Keep the first ``size`` centres. The first ``size`` features stay as they are."""
        self.centers, self.factor = self.centers[:size].clone(), self.factor[:size, :size].clone()


def _independent(block: Tensor, floor: Tensor) -> Tensor:
    """The rows of a residual Gram matrix that keep a tenth of their residual, given all the rows before them."""
    rows = (block.diagonal() > floor).nonzero()[:, 0]
    block = block[rows][:, rows]
    pivots = _leading_cholesky(block + torch.diag(1e-4 * block.diagonal())).diagonal() ** 2
    return rows[: len(pivots)][pivots > (0.1 * block.diagonal()).maximum(floor[rows])[: len(pivots)]]


def _leading_cholesky(matrix: Tensor) -> Tensor:
    """The Cholesky factor of the largest leading block that has one."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return _leading_cholesky(matrix[: failed - 1, : failed - 1]) if failed else factor


def _rows(columns: int) -> int:
    """How many rows of kernel values fit in the cache."""
    return max(2**18 // max(columns, 1), 64)
