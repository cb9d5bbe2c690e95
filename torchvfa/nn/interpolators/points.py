"""The geometry of a set of states: nearest neighbours, and a subset that covers it."""

import math

import torch
from torch import Tensor

from torchvfa.data.sampling import shuffled
from torchvfa.data.states import Scaling, distinct_rows

CHUNK_ENTRIES = 2**18  # the size of a block of distances that stays in the cache
_CANDIDATES_PER_POINT = 4  # more would spread the points more evenly, at a cost in proportion, and follow the data less
_POINTS_PER_ANCHOR = 10  # so that an anchor's circle of about 40 points holds the neighbours of nearly all its states
_BLOCK = 128  # the most points placed at once. Their distances from each other are then a small part of the work


def spread_out(candidates: Tensor, count: int, generator: torch.Generator, *, present: Tensor | None = None) -> Tensor:
    """Up to ``count`` distinct candidates, by approximate farthest-point sampling away from the ``present`` points.

    Only a random sample of the candidates is considered, so the points are somewhat denser where the data are.
    """
    return candidates[spread_out_rows(candidates, count, generator, present=present)]


def spread_out_rows(
    candidates: Tensor, count: int, generator: torch.Generator, *, present: Tensor | None = None
) -> Tensor:
    """The indices of the candidates that `spread_out` returns."""
    present = candidates[:0] if present is None else present
    pool = torch.cat([present, candidates])
    origin, spread, varies = Scaling.of(pool)
    scale = varies / spread
    first = distinct_rows(pool)[0]
    fresh = first[first >= len(present)]
    rows = fresh[shuffled(len(fresh), generator, pool.device)[: _CANDIDATES_PER_POINT * count]] - len(present)
    if not len(rows):
        return rows
    scaled = (candidates[rows] - origin) * scale
    squares = scaled.square().sum(1)
    gaps = torch.full_like(squares, math.inf)
    if len(present):
        gaps = nearest(scaled, (present - origin) * scale, 1)[1][:, 0]
    chosen, placed, left = [], len(present), min(count, len(rows))
    while left:
        # Of the farthest few, add at once all that are no nearer to each other than to the points so far.
        block_gaps, block = gaps.topk(min(1 + placed // 2, left, _BLOCK))
        between = torch.addmm(squares[block] + squares[block, None], scaled[block], scaled[block].T, alpha=-2)
        block = block[~(between < block_gaps[:, None]).tril(-1).any(1)]
        nearer = torch.addmm(squares[block, None], scaled[block], scaled.T, alpha=-2).amin(0)
        gaps = torch.minimum(gaps, nearer + squares).index_fill_(0, block, -math.inf)
        chosen.append(block)
        placed, left = placed + len(block), left - len(block)
    return rows[torch.cat(chosen)]


def nearest(state: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ``(n, count)`` indices of each state's nearest points and its squared distances to them, nearest first."""
    (k, d), reach = points.shape, 3 * count + 12
    if d > 2 or k < 8 * reach or len(state) < k // 2:
        return _search_all(state, points, count)
    # In the plane, search only around the nearest of a few anchors, where the triangle inequality shows that suffices.
    anchors = points[: k // _POINTS_PER_ANCHOR]
    circles, radii = _search_all(anchors, points, reach)
    anchor, offset = (column[:, 0] for column in _search_all(state, anchors, 1))
    candidates, coordinates, found = circles[anchor], points[circles].permute(2, 0, 1).contiguous(), []
    for chunk, rows in zip(state.split(CHUNK_ENTRIES // 256), anchor.split(CHUNK_ENTRIES // 256), strict=True):
        differences = coordinates.index_select(1, rows) - chunk.T[..., None]
        found.append(differences.square().sum(0).topk(count, largest=False))
    distances, places = (torch.cat(column) for column in zip(*found, strict=True))
    index = candidates.gather(1, places)
    unproven = (distances[:, -1].sqrt() + offset.sqrt() >= radii[:, -1].sqrt()[anchor]).nonzero(as_tuple=True)
    exact_index, exact_distances = _search_all(state[unproven], points, count)
    return index.index_put(unproven, exact_index), distances.index_put(unproven, exact_distances)


def _search_all(state: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    squares, found = points.square().sum(1), []
    for chunk in state.split(max(CHUNK_ENTRIES // max(len(points), count * points.shape[1]), 64)):
        ranks = torch.addmm(squares, chunk.detach(), points.T, alpha=-2)
        index = ranks.topk(count, largest=False).indices if count > 1 else ranks.min(1, keepdim=True).indices
        # The product only ranks the points. Distances come from differences, so that a state's own is exactly zero.
        found.append((index, (points[index] - chunk[:, None]).square().sum(2)))
    indices, distances = zip(*found, strict=True)
    return torch.cat(indices), torch.cat(distances)
