"""Interpolators over points that may lie anywhere, in any dimension."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.data.states import Scaling, distinct_rows
from torchvfa.data.warp import Warp
from torchvfa.inputs import as_matrix, as_vector, check_count, check_entries
from torchvfa.nn.interpolators.base import Interpolator, Stencil
from torchvfa.nn.interpolators.points import nearest, spread_out_rows

_SETTLED_POINTS = 256  # the warp is chosen again until there are this many, since fewer may come from one trajectory


class Scattered(Interpolator, abstract=True):
    """An interpolator that weighs the nearest basis points.

    Args:
        points: ``(k, d)`` fixed basis points. By default the method that owns the interpolator grows them from data.
        scale: ``(d,)``, the unit of length of each state variable. By default, the points' standard deviation, after
            a `Warp` that is chosen from the first states.
    """

    frame: Tensor  # (2, d): the origin and the inverse lengths
    scaled_basis: Tensor

    def __init__(self, points: Any = None, *, scale: Any = None) -> None:
        super().__init__()
        self.register_fitted("frame", "scaled_basis")
        self.warp = Warp()
        self.points = None if points is None else as_matrix("points", points, dtype=torch.float64).detach().clone()
        self.scale = None
        if scale is not None:
            lengths = as_vector("scale", scale, dtype=torch.float64)
            check_entries("scale", lengths, lengths > 0, "positive numbers")
            self.scale = lengths.tolist()
        if self.points is not None:
            self._place(self.points[distinct_rows(self.points)[0]])

    def grow(self, state: Tensor, count: int, generator: torch.Generator) -> Stencil | None:
        if self.points is not None or count <= 0:
            return None
        present = self.basis.view(-1, state.shape[1])
        if len(present) < _SETTLED_POINTS and self.scale is None:
            self.warp = Warp.of(torch.cat([present, state]))
            if len(present):
                self._place(present)
        added = state[spread_out_rows(self.warp(state), count, generator, present=self.warp(present))]
        if not len(added):
            return None
        inherited = self.stencil(added) if len(present) else None
        self._place(torch.cat([present, added]))
        return inherited

    def reset(self) -> None:
        if self.points is None:
            self.basis = self.basis.new_empty(0)

    def _place(self, basis: Tensor) -> None:
        origin, spread, varies = Scaling.of(self.warp(basis))
        inverse = varies / spread
        if self.scale is not None:
            inverse = 1 / as_vector("scale", self.scale, length=basis.shape[1], device=basis.device)
        self.basis, self.frame = basis, torch.stack([origin, inverse])
        self.scaled_basis = self._scaled(basis)

    def _scaled(self, state: Tensor) -> Tensor:
        return (self.warp(state) - self.frame[0]) * self.frame[1]

    def _nearest(self, state: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return nearest(self._scaled(state), self.scaled_basis, min(count, len(self.basis)))


class NearestNeighbor(Scattered):
    """All the weight goes to the nearest basis point, so values are constant on the Voronoi cells.

    Args:
        points, scale: As for `Shepard`.
    """

    def stencil(self, state: Tensor) -> Stencil:
        index, distances = self._nearest(state, 1)
        return Stencil(index, torch.ones_like(distances))


class Shepard(Scattered):
    """Local inverse-distance weights, wᵢ ∝ (1/dᵢ − 1/R)², where R is the distance to the first point left out.

    A weight reaches zero just as its point stops being a neighbour, so values are continuous.

    Args:
        points: ``(k, d)`` fixed basis points. By default the method that owns the interpolator grows them from data.
        neighbors: How many points share the weight.
        scale: ``(d,)``, the unit of length of each state variable. By default, the points' standard deviation.
    """

    def __init__(self, points: Any = None, *, neighbors: int = 8, scale: Any = None) -> None:
        super().__init__(points, scale=scale)
        self.neighbors = check_count("neighbors", neighbors)

    def stencil(self, state: Tensor) -> Stencil:
        index, distances = self._nearest(state, self.neighbors + 1)
        closeness = distances.clamp_min(1e-100).rsqrt()
        if index.shape[1] > self.neighbors:
            # The factor just below 1 keeps the weights positive if all neighbours are as far as the point left out.
            index, closeness = index[:, :-1], (closeness[:, :-1] - (1 - 1e-9) * closeness[:, -1:]).clamp_min(0)
        weights = closeness.square()
        weights = weights * (weights > 1e-30 * weights[:, :1])
        return Stencil(index, weights / weights.sum(1, keepdim=True))
