"""Orthogonal matching pursuit for the TD fixed point and for the Bellman residual."""

from bisect import bisect_left

import torch
from torch import Tensor

from torchvfa.inputs import check_count
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.linear.second_draws import SecondDraws
from torchvfa.methods.sparse.base import SparseMethod
from torchvfa.methods.sparse.design import Design
from torchvfa.methods.sparse.folds import Folds
from torchvfa.methods.sparse.systems import BorrowingSystem, DesignSystem, ResidualSystem, TDSystem
from torchvfa.nn.features import Features
from torchvfa.solvers import omp
from torchvfa.solvers.pursuit import Pursuer

_EVERY_SIZE = 40  # compare every size up to this. Held-out data cannot tell apart sizes that differ by under 2.5%


class OMPTD(SparseMethod):
    """OMP-TD (Painter-Wakefield & Parr, 2012): add the feature most correlated with the TD error, and solve LSTD again.

    A constant feature is selected first, and a feature's scale does not affect the choice.

    Args:
        features, gamma, n_actions, model, seed: As for `SparseMethod`.
        max_features: The most non-zero weights, over all actions. By default it is chosen by cross-validation.
    """

    axis = "features"

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        max_features: int | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        self.max_features = None if max_features is None else check_count("max_features", max_features)

    @property
    def _tunes(self) -> bool:
        return self.max_features is None

    def _select(self, folds: Folds, start: Tensor | None) -> tuple[Tensor, Diagnostics]:
        # The size never falls from one policy to the next, or policy iteration might not converge.
        least = 0 if start is None else int(start.count_nonzero())
        system, size = folds.whole, self.max_features or max(self._size(folds), least)
        pursuit = omp(system, max_features=size, forced=system.intercepts[:size])
        self._record_path(pursuit.x.new_tensor(range(len(pursuit.weights))), pursuit.weights)
        return pursuit.x, {"solver/steps": pursuit.steps}

    def _size(self, folds: Folds) -> int:
        sizes = _sizes(len(folds.whole.intercepts), len(folds.whole))
        pursuers: dict[DesignSystem, Pursuer] = {}

        @torch.inference_mode()
        def candidates(fold: DesignSystem, limit: int) -> tuple[Tensor, bool]:
            if fold not in pursuers:
                pursuers[fold] = Pursuer(fold, forced=fold.intercepts.tolist())
            pursuer = pursuers[fold]
            pursuer.extend(sizes[min(bisect_left(sizes, limit), len(sizes) - 1)])
            wanted = sizes[: bisect_left(sizes, len(pursuer.selection.order)) + 1]
            order, fits, _ = pursuer.fits(wanted)
            cut_off = pursuer.selection.best is not None and fits.shape[1] == len(wanted)
            return fits.new_zeros(len(fold), fits.shape[1]).index_copy_(0, order, fits[..., 0]), cut_off

        choice = folds.cross_validate(candidates, self.gamma, resumes=True)
        if choice is None:
            return max(sizes[0], 1)
        best, margins = choice
        self.validation = torch.column_stack([margins.new_tensor(sizes[: len(margins)]), margins])
        return sizes[best]


def _sizes(least: int, most: int) -> list[int]:
    """The numbers of features to compare: every small one, and then sizes about 2.5% apart."""
    sizes = [least]
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] + 1 + sizes[-1] // _EVERY_SIZE, most))
    return sizes


class OMPBRM(OMPTD):
    """OMP-BRM (Painter-Wakefield & Parr, 2012): orthogonal matching pursuit of r with the columns of Φ − γΦ′.

    Args:
        features, gamma, max_features, n_actions, model, seed: As for `OMPTD`.
        doubled: As for `BRM`. False gives the paper's algorithm.
    """

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        max_features: int | None = None,
        doubled: bool | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(features, gamma=gamma, max_features=max_features, n_actions=n_actions, model=model, seed=seed)
        self.doubled = None if doubled is None else bool(doubled)

    def _system(self, design: Design, backup: Backup) -> TDSystem:
        if self.doubled is None and (draws := SecondDraws.of(design.chunk.data, backup)):
            return BorrowingSystem(design, backup, draws)
        return ResidualSystem(design, backup, bool(self.doubled))

    def _segments(self, design: Design) -> Tensor:
        segment = super()._segments(design)
        return segment[::2].unique(return_inverse=True)[1].repeat_interleave(2) if self.doubled else segment
