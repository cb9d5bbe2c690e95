"""The bootstrap for least-squares methods. A and b are sums over trajectories, so it resamples those sums."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions
from torchvfa.data.splits import assign_folds
from torchvfa.inputs import check_memory
from torchvfa.linalg import ridge_inverse
from torchvfa.methods.core import Backup, Chunk, FeatureTable
from torchvfa.methods.core.coverage import gap_ridge
from torchvfa.methods.core.evaluator import Resampler
from torchvfa.methods.core.moments import add_product
from torchvfa.methods.linear.equations import refined, ridge_diagonal

if TYPE_CHECKING:
    from torchvfa.methods.linear.least_squares import LeastSquaresMethod

_FEWEST_GROUPS, _MOST_GROUPS = 32, 256  # a bootstrap of fewer is too coarse, and one of more is no better
_GROUP_ROOM = 2**26  # 540 MB for the groups' sums
_DRAWS_AT_ONCE = 16  # bootstrap samples whose sums are one matrix product
_FEW_WEIGHTS = 256  # up to this many weights, solving for each sample takes only about a millisecond
_AMPLE = 40  # with this many transitions for each weight, the weights are nearly linear in each group's count


def moment_resampler(
    method: "LeastSquaresMethod",
    table: FeatureTable,
    data: Transitions,
    policy: Policy,
    segment: Tensor,
    generator: torch.Generator,
) -> Resampler:
    """A `Resampler` for a method that is fitted to ``policy``.

    To bound memory, it resamples random groups of trajectory segments. With many weights and ample data it does not
    solve for each sample, but adds up the groups' jackknife influences.
    """
    groups, unknowns = min(int(segment.max()) + 1, _MOST_GROUPS), method.moments.targets.numel()
    if method.td_moments and unknowns > _FEW_WEIGHTS and len(data) >= _AMPLE * unknowns:
        group = assign_folds(segment, groups, generator)
        return Resampler(group, partial(_shifted, method, _Jackknife(method, table, data, policy, group).influences()))
    size = sum(total.numel() for total in method.totals())
    groups = min(groups, max(_GROUP_ROOM // size, _FEWEST_GROUPS))
    check_memory("The bootstrap", (groups + 2 * _DRAWS_AT_ONCE) * size, "Use fewer features.", device=method.device)
    group, sums, gaps = assign_folds(segment, groups, generator), data.reward.new_empty(groups, size), method.gaps
    for i in range(groups):
        method.accumulate(FeatureTable(table.features, [data[group == i]]), policy)
        torch.cat([total.flatten() for total in method.totals()], out=sums[i])
    method.gaps = gaps  # those of all the data, not of the last group
    return Resampler(group, partial(_solved, method, sums))


def _solved(method: "LeastSquaresMethod", sums: Tensor, draws: Iterator[Tensor]) -> Iterator[Tensor]:
    """Solve for each bootstrap sample, given each group's `LeastSquaresMethod.totals` as a row of ``sums``."""
    totals, room = method.totals(), sums.new_empty(_DRAWS_AT_ONCE, sums.shape[1])
    while batch := list(itertools.islice(draws, _DRAWS_AT_ONCE)):
        resamples = torch.mm(torch.stack(batch).double(), sums, out=room[: len(batch)])
        for counts, resampled in zip(batch, resamples, strict=True):
            for total, part in zip(totals, resampled.split([total.numel() for total in totals]), strict=True):
                total.copy_(part.view_as(total))
            method.solve()
            yield counts


def _shifted(method: "LeastSquaresMethod", influences: Tensor, draws: Iterator[Tensor]) -> Iterator[Tensor]:
    """Move the weights by each group's influence, once for each extra copy of the group."""
    weights = method.weights
    for counts in draws:
        method.weights = weights + ((counts.double() - 1) @ influences.flatten(1)).view_as(weights)
        yield counts


class _Jackknife:
    """How far the weights move when each group is left out, from a few passes over the data and one factorisation."""

    def __init__(
        self, method: "LeastSquaresMethod", table: FeatureTable, data: Transitions, policy: Policy, group: Tensor
    ) -> None:
        self._method, self._table, self._reward = method, table, data.reward
        self._backup = Backup.of(data, policy, gamma=method.gamma, lam=method.lam, n_actions=method.n_actions)
        self._group, self._shares = group, group.bincount().double() / len(group)
        self._outputs, self._matrix = len(method.moments.targets), method.moments.matrix
        if method.ridge is None and (pull := gap_ridge(method.moments.scales)) is not None:
            self._matrix.diagonal().add_(pull.flatten())
        ridge = ridge_diagonal(method.ridge, method.moments.scales).repeat(self._outputs)
        self._inverse = ridge_inverse(self._matrix, ridge)

    def influences(self) -> Tensor:
        """``(groups, k, outputs)``: (A − A_g)⁻¹(b_g − A_g·w) for each group g, to second order in its part A_g of A.

        The first order alone gives too narrow an interval, because the fit is biased towards each group that it
        includes.
        """
        predictions = [(now.values, now.next_values) for now in map(self._method.predict, self._table)]
        values, next_values = map(torch.cat, zip(*predictions, strict=True))
        first = self._solve(self._backup.errors(values, next_values, self._reward))
        both = first + self._solve(self._differences(first))
        return both.view(len(self._shares), self._outputs, -1).mT.contiguous()

    def _solve(self, errors: Tensor) -> Tensor:
        """``(groups·outputs, k)``: A⁻¹ times each group's sum of traces times ``(n,)`` errors, centred over groups."""
        weights = self._backup.coefficients()[0] * self._backup.lambda_errors(errors)[:, None]
        sums = errors.new_zeros(len(self._shares) * self._outputs, self._table.k)
        for chunk, rows in self._chunks():
            add_product(sums, self._by_group(weights, rows), chunk.phi)
        means = sums.view(len(self._shares), -1).T / len(errors)
        means -= means.sum(1, keepdim=True) * self._shares
        solved = refined(self._inverse, self._matrix, means, self._method.ridge, torch.zeros_like(means))
        return solved.T.reshape(sums.shape)

    def _differences(self, weights: Tensor) -> Tensor:
        """``(n,)``: Q(s, a) − γV(s′) of each transition, under its own group's ``(groups·outputs, k)`` weights."""
        own, ahead = self._backup.coefficients()

        def values(phi: Tensor, coefficients: Tensor, rows: slice) -> Tensor:
            return (phi * torch.sparse.mm(self._by_group(coefficients, rows), weights)).sum(1).to_dense()

        return torch.cat(
            [values(part.phi, own, rows) - values(part.next_phi, ahead, rows) for part, rows in self._chunks()]
        )

    def _by_group(self, coefficients: Tensor, rows: slice) -> Tensor:
        """Some transitions' ``(n, outputs)`` coefficients, as a sparse matrix with columns for each group."""
        part = coefficients[rows]
        row, output = part.nonzero().T
        places = torch.stack([row, self._group[rows][row] * self._outputs + output])
        width = len(self._shares) * self._outputs
        return torch.sparse_coo_tensor(places, part[row, output], (len(part), width), check_invariants=False)

    def _chunks(self) -> Iterator[tuple[Chunk, slice]]:
        end = 0
        for chunk in self._table:
            start, end = end, end + len(chunk.data)
            yield chunk, slice(start, end)
