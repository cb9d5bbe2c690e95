"""How much evidence the logs hold for each action in each state."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.data.sampling import shuffled
from torchvfa.data.states import distinct_rows
from torchvfa.methods.offline.behaviour import LoggedPolicy
from torchvfa.serialization import FittedModule

USUAL = 0.5  # an action is usual in a state if its probability is at least this share of the most probable one's

_FEWEST = 3.0  # transitions nearby, below which an unusual action has no support
_CELLS_PER_ROOT = 0.5  # so that the transitions in each cell grow with the data
_LLOYD_STEPS = 4
_RADIUS = 3.0  # a cell ends at this many times its members' root mean square distance


class Evidence(NamedTuple):
    """What the logs show at ``n`` states.

    Attributes:
        shares: ``(n, n_actions)``, the logged policy's probabilities.
        counts: ``(n, n_actions)``, about how many transitions nearby took each action. Zero far from the data.
        cell: ``(n,)``, the nearest cell.
    """

    shares: Tensor
    counts: Tensor
    cell: Tensor

    @property
    def usual(self) -> Tensor:
        """The actions that count as the logged behaviour. Every state has one."""
        return self.shares >= USUAL * self.shares.amax(1, keepdim=True)

    @property
    def supported(self) -> Tensor:
        """The usual actions, and the others that were tried nearby."""
        return self.usual | (self.counts >= _FEWEST)


class Support(FittedModule):
    """The estimated logged policy, and the counts of its actions in overlapping k-means cells of the state space.

    Either alone overstates the evidence. A rule may take an action in one half of a cell and never in the other, and
    the estimated policy says nothing about how dense the data are. So an action's count is the smaller of the two that
    they imply.

    Attributes:
        anchors, radii: ``(cells, d)`` and ``(cells,)``, the cells' centres and radii, in standardised states.
        counts: ``(cells, n_actions)``. Each transition counts in its two nearest cells.
    """

    anchors: Tensor
    radii: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.policy = LoggedPolicy()
        self.register_fitted("anchors", "radii", "counts")

    def forward(self, state: Tensor, mask: Tensor | None = None) -> Evidence:
        """The evidence at ``(n, d)`` states, for the actions that ``mask`` allows."""
        points = self.policy.basis.points(state.double())
        shares = self.policy(points, mask)
        squares, cell = _square_distances(points, self.anchors.double()).min(1)
        nearby = self.counts[cell] * (squares <= self.radii[cell].square())[:, None]
        return Evidence(shares, nearby.minimum(nearby.sum(1, keepdim=True) * shares), cell)

    def fit(self, data: Transitions, generator: torch.Generator) -> None:
        """Estimate the logged policy, and count the actions of ``data`` in each cell."""
        assert data.action is not None
        self.policy.fit(data, generator)
        points = self.policy.basis.points(data.state)
        self.anchors = _k_means(points, math.ceil(_CELLS_PER_ROOT * math.sqrt(len(data))), generator)
        squares, cells = _square_distances(points, self.anchors).topk(min(2, len(self.anchors)), largest=False)
        self.counts = points.new_zeros(len(self.anchors), len(self.policy.logged))
        self.counts.index_put_((cells, data.action[:, None]), points.new_ones(()), accumulate=True)
        self.radii = _RADIUS * cell_means(squares.flatten(), cells.flatten(), len(self.anchors)).sqrt() + 1e-6


def cell_means(values: Tensor, cell: Tensor, size: int) -> Tensor:
    """The mean of ``(n, ...)`` values in each of ``size`` cells, and zero in an empty one."""
    totals = values.new_zeros(size, *values.shape[1:]).index_add_(0, cell, values)
    return totals / cell.bincount(minlength=size).clamp_min(1).view(-1, *[1] * (values.ndim - 1))


def _k_means(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    sample = points[shuffled(len(points), generator, points.device)[: 50 * count]]
    anchors = sample[distinct_rows(sample)[0][:count]]
    for _ in range(_LLOYD_STEPS):
        used, cell = _square_distances(sample, anchors).argmin(1).unique(return_inverse=True)
        anchors = cell_means(sample, cell, len(used))
    return anchors


def _square_distances(points: Tensor, anchors: Tensor) -> Tensor:
    squares = points.square().sum(1, keepdim=True) + anchors.square().sum(1)
    return (squares - 2 * points @ anchors.T).clamp_min(0)
