"""The base class of the sparse methods: standardised features, cross-validation, and prediction from few features."""

import math

import torch
from torch import Tensor

from torchvfa.data import Batches
from torchvfa.data.sampling import spread_rows
from torchvfa.data.splits import assign_folds, segments
from torchvfa.inputs import as_matrix
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.core.coverage import avoid_gaps
from torchvfa.methods.core.feature_table import FeatureTable, Target
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.linear.batch import BatchMethod
from torchvfa.methods.sparse import selection
from torchvfa.methods.sparse.design import Design, WholeTable
from torchvfa.methods.sparse.folds import Folds
from torchvfa.methods.sparse.restriction import selected_features
from torchvfa.methods.sparse.systems import TDSystem
from torchvfa.nn.features import Features

_FOLDS = 5  # the usual compromise between the size of each training set and the number of solves
# Transitions. Once the folds held out so far have this many, more would seldom change the choice.
_ENOUGH_HELD_OUT = 5000
_DRAWN_LINES = 40  # the most weights in a plot of the path that stays legible
_PROBES = 64  # states at which the features are checked for a constant: any other feature varies among so many


class SparseMethod(BatchMethod, abstract=True):
    """A linear method with few non-zero weights. A subclass implements `_tunes` and `_select`.

    Args:
        features, gamma, n_actions, model: As for `LinearMethod`.
        seed: The seed of the cross-validation folds.

    Attributes:
        intercept: ``(outputs,)``, added to the values. It is empty unless the penalty or size is cross-validated and
            the features are non-negative and include no constant, like indicators, tiles and radial basis functions.
    """

    standardize = True
    axis: str  # the name of the regularisation path's parameter

    intercept: Tensor
    path: Tensor  # a column of that parameter's values, then a column for each of the largest standardised weights
    validation: Tensor  # the parameter's values, and the margin by which each lost in cross-validation

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        n_actions: int | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        self.register_fitted("intercept", "path", "validation")

    @property
    def selected(self) -> Tensor:
        """The indices of the features with a non-zero weight for any action."""
        return (self.weights.any(1) if self.weights.ndim == 2 else self.weights).nonzero()[:, 0]

    def units(self) -> tuple[Tensor, Tensor] | None:
        units = super().units()
        if units is None or len(units[0]) != len(self.weights):
            return units
        return units[0][self.selected], units[1][self.selected]

    def curves(self) -> dict[str, tuple[str, Tensor, Tensor]]:
        tables = {"solver/path": self.path, "solver/held_out_margin": self.validation}
        return {key: (self.axis, table[:, 0], table[:, 1:]) for key, table in tables.items() if len(table) > 1}

    def histograms(self) -> dict[str, Tensor]:
        return {"basis/weights": self.weights[self.weights != 0]}

    def _values(self, state: Tensor) -> Tensor:
        selected = self.selected
        if not len(self.weights):
            return super()._values(state)
        gaps = self.gaps
        if len(gaps) > 1:  # the features that an action has missed are needed too
            selected = torch.cat([selected, gaps[: len(self.weights)].any(1).nonzero()[:, 0]]).unique()
            gaps = torch.cat([gaps[selected], gaps[-1:]])
        phi = state[:, :0]
        if len(selected):
            phi = selected_features(self.features, state, selected)
            phi = as_matrix("features' output", phi, rows=len(state), dtype=torch.float64)
        values = phi @ self.weights[selected]
        return avoid_gaps(values + self.intercept if len(self.intercept) else values, phi, gaps)

    @property
    def _tunes(self) -> bool:
        """Whether the penalty or size is left to cross-validation."""
        raise NotImplementedError

    def _select(self, folds: Folds, start: Tensor | None) -> tuple[Tensor, Diagnostics]:
        """The standardised weights and the solver's diagnostics. ``start`` is policy iteration's warm start."""
        raise NotImplementedError

    def _system(self, design: Design, backup: Backup) -> TDSystem:
        return TDSystem(design, backup)

    def _segments(self, design: Design) -> Tensor:
        return segments(design.chunk.data)

    def tabulate(self, batches: Batches) -> FeatureTable:
        """The features, with a constant added where `intercept` says.

        Without one, local features could represent the values' common level only if all of them were selected.
        """
        state = next(iter(batches)).state
        probes = state[spread_rows(len(state), _PROBES, self.device)]
        if self._tunes and self.standardize and _lacks_a_constant(self._phi(probes)):
            return WholeTable(lambda state: _with_constant(self._phi(state)), batches)
        return WholeTable(self._phi, batches)

    def learn(self, table: FeatureTable, target: Target) -> Diagnostics:
        return self._learn_from(None, table, target)

    def relearn(self, table: FeatureTable, target: Target) -> Diagnostics:
        return self._learn_from(self._weight_matrix(table.k), table, target)

    def _learn_from(self, weights: Tensor | None, table: FeatureTable, target: Target) -> Diagnostics:
        assert isinstance(table, WholeTable)
        design = table.design(self.n_actions or 1, self.standardize)
        backup = design.chunk.backup(
            target, gamma=self.gamma, lam=selection.LAM, n_actions=self.n_actions, gaps=self.gaps
        )
        self.path = self.validation = self.path.new_empty(0)
        start = None if weights is None else design.from_weights(weights)
        x, diagnostics = self._select(self._folds(self._system(design, backup)), start)
        weights, added = design.to_weights(x), table.features != self._phi
        self._set_weights(weights[:-1] if added else weights)
        self.intercept, self.gaps = weights[-1].clone() if added else x.new_empty(0), design.gaps
        return self.report(table, target) | diagnostics

    def _weight_matrix(self, k: int) -> Tensor:
        if len(self.weights) in (0, k):
            return super()._weight_matrix(k)
        return torch.cat([super()._weight_matrix(k - 1), self.intercept.view(1, -1)])

    def _folds(self, system: TDSystem) -> Folds:
        """Up to five folds of whole trajectory segments. On large data only some of them are held out."""
        segment = self._segments(system.design) if self._tunes else torch.zeros_like(system.backup.action)
        n_folds = min(_FOLDS, int(segment.max()) + 1)
        if n_folds == 1:
            return Folds(system, segment, 0)
        held = min(n_folds, math.ceil(n_folds * _ENOUGH_HELD_OUT / len(segment)))
        return Folds(system, assign_folds(segment, n_folds, self._generator()), held)

    def _record_path(self, positions: Tensor, weights: Tensor) -> None:
        """Store, for `curves`, the columns of ``(positions, weights)`` weights that grow largest."""
        reach = weights.abs().amax(0)
        self.path = torch.column_stack([positions, weights[:, reach.topk(min(_DRAWN_LINES, len(reach))).indices]])


def _lacks_a_constant(phi: Tensor) -> bool:
    """Whether ``(n, k)`` features are all non-negative, and none of them is constant."""
    phi = phi if phi.layout == torch.strided else phi.to_sparse_coo()
    ones = torch.ones(len(phi), dtype=phi.dtype, device=phi.device)
    sums, magnitudes, squares = (part.t() @ ones for part in (phi, phi.abs(), phi * phi))
    return bool((sums >= (1 - 1e-9) * magnitudes).all()) and not (sums.square() > (1 - 1e-9) * len(phi) * squares).any()


def _with_constant(phi: Tensor) -> Tensor:
    ones = torch.ones(len(phi), 1, dtype=phi.dtype, device=phi.device)
    if phi.layout == torch.strided:
        return torch.cat([phi, ones], 1)
    return torch.cat([phi.to_sparse_coo(), ones.to_sparse()], 1).coalesce()
