"""Orthogonal matching pursuit: greedy selection of features, with a refit after each."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_indices, check_choice, check_count, check_number
from torchvfa.solvers.gradients import needs_gradient, ridged_equations
from torchvfa.solvers.problem import TOLERANCE
from torchvfa.solvers.selection import Selection
from torchvfa.solvers.solution import Pursuit, Status, deliver
from torchvfa.solvers.system import System
from torchvfa.solvers.working_set import is_small
from torchvfa.solvers.wrappers import with_ridge

_POOL = 256  # the number of best-scoring features on which the next choices are predicted
_AHEAD = 64  # the most choices that are predicted at once


def omp(
    system: System,
    *,
    max_features: int | None = None,
    score: str = "own",
    forced: Any = None,
    min_gain: float = 0.0,
    ridge: Any = 0.0,
) -> Pursuit:
    """Orthogonal matching pursuit: repeatedly add the best-scoring feature, and solve A·x = b on those selected.

    The fits are differentiable in the system's tensors and in ``ridge``, with the choice of features held fixed.

    Args:
        system: A and b. With ``(k, m)`` targets, all share one support and their squared scores add.
        max_features: The most features, forced ones included.
        score: What |b − Ax|ⱼ is divided by. ``"own"`` is the feature's norm, and ``"plain"`` is nothing.
            ``"projected"`` is the norm of its part orthogonal to the selected features, which gives the largest gain at
            each step and needs a symmetric A.
        forced: Features to select first, in this order. One that is linearly dependent on earlier ones is left out.
        min_gain: Stop when the next feature would gain no more than this. See `Pursuit.gains`.
        ridge: A number, or ``(k,)``, added to the diagonal of A.
    """
    with torch.inference_mode():
        ridged = with_ridge(system, ridge)
        if check_choice("score", score, ("own", "projected", "plain")) == "projected" and not system.symmetric:
            raise ValueError('score="projected" needs a symmetric system.')
        pursuit = select(
            ridged,
            size=math.inf if max_features is None else check_count("max_features", max_features, 0),
            score=score,
            forced=() if forced is None else as_indices("forced", forced, below=len(system)).tolist(),
            min_gain=check_number("min_gain", min_gain, 0),
        )
    pursuit = deliver(pursuit)
    if not needs_gradient(system, ridge):
        return pursuit
    pursuit = replace(pursuit, equations=ridged_equations(system, ridge, pursuit.order))
    return replace(pursuit, x=pursuit.at(pursuit.steps))


def select(
    system: System, *, size: float = math.inf, score: str = "own", forced: Sequence[int] = (), min_gain: float = 0
) -> Pursuit:
    """`omp`, for checked arguments."""
    pursuer, b = Pursuer(system, score, forced, min_gain), system.vector
    pursuer.extend(size)
    order, fits, residual = pursuer.fits(range(len(pursuer.selection.order) + 1))
    size, fits = len(order), fits.transpose(0, 1).squeeze(2)
    x = torch.zeros_like(b).index_copy_(0, order, fits[-1])
    status = (
        Status.SOLVED if pursuer.selection.best is None and size == len(pursuer.selection.order) else Status.STOPPED
    )
    return Pursuit(x, size, residual, status, 0.0, order, b.new_tensor(pursuer.selection.gains[:size]), fits)


class Pursuer:
    """A pursuit that can be extended to more features. Its arguments are those of `omp`, checked."""

    def __init__(self, system: System, score: str = "own", forced: Sequence[int] = (), min_gain: float = 0) -> None:
        self._system, self._forced, self._min_gain = system, list(dict.fromkeys(forced)), min_gain
        self.selection = Selection(system, score)

    def extend(self, size: float) -> None:
        """Choose features until there are ``size``, or none improves the fit."""
        system, selection, forced = self._system, self.selection, self._forced
        column = system.column if is_small(system) else _Prefetcher(system, selection, forced, size, self._min_gain)
        while forced and len(selection.order) < size:
            feature = forced.pop(0)
            selection.offer(feature, column(feature), -math.inf)
        selection.extend(column, size, self._min_gain)

    def fits(self, sizes: Sequence[int]) -> tuple[Tensor, Tensor, float]:
        """The fits on the first ``sizes`` features, up to the last accurate one. Later ones fit only rounding error.

        Args:
            sizes: Ascending. The first is small enough to be accurate.

        Returns:
            The ``(s,)`` features of that last fit, the ``(s, fits, m)`` weights, and its relative residual.
        """
        system, b = self._system, self._system.vector
        order = torch.tensor(self.selection.order[: sizes[-1]], dtype=torch.long, device=b.device)
        if not (size := order.shape[0]):
            return order, b.new_zeros(0, len(sizes), b[0].numel()), 0.0
        block, targets = system.block(order, order), b.index_select(0, order).view(size, -1)
        inside = torch.arange(size, device=b.device).unsqueeze(1) < order.new_tensor(sizes)
        fits, norms = self.selection.nested_fits(order, block, targets, inside), system.norms().unsqueeze(1)
        scale = max(float((b.reshape(len(system), -1) / norms).nan_to_num_(0, 0, 0).abs_().max()), 1e-100)
        errors = (block @ fits.flatten(1)).view_as(fits).sub_(targets.unsqueeze(1)).abs_().amax(2).div_(norms[order])
        residuals = [error / scale for error in errors.where(inside, 0).amax(0).tolist()]
        count = max(next((place for place, error in enumerate(residuals) if not error <= TOLERANCE), len(sizes)), 1)
        return order[: sizes[count - 1]], fits[: sizes[count - 1], :count], residuals[count - 1]


class _Prefetcher:
    """Computes columns of A in blocks. It predicts which are next by running OMP on the best-scoring features."""

    def __init__(
        self, system: System, selection: Selection, forced: Sequence[int], size: float, min_gain: float
    ) -> None:
        self._system, self._selection, self._size, self._min_gain = system, selection, size, min_gain
        self._columns: dict[int, Tensor] = {}
        if forced:
            self._fetch(list(forced))

    def __call__(self, feature: int) -> Tensor:
        if feature not in self._columns:
            self._fetch([feature, *self._rehearse()])
        return self._columns.pop(feature)

    def _rehearse(self) -> list[int]:
        selection, chosen = self._selection, len(self._selection.order)
        best = selection.scores.topk(min(_POOL, len(self._system)))
        pool = best.indices[best.values > 0].sort().values
        index = pool if self._system.symmetric else torch.cat([pool.new_tensor(selection.order), pool])
        rehearsal = selection.restricted(index)
        rehearsal.floor = max(rehearsal.floor, float(best.values[-1]))
        rehearsal.extend(self._system.restricted(index).column, min(chosen + _AHEAD, self._size), self._min_gain)
        return index[rehearsal.order[chosen:]].tolist()

    def _fetch(self, features: list[int]) -> None:
        missing = sorted(set(features) - self._columns.keys())
        columns = self._system.columns(torch.tensor(missing, device=self._system.vector.device))
        self._columns.update(zip(missing, columns.T, strict=True))
