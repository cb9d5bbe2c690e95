"""The three ways in which BEBF turns errors into basis functions, and stores them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data.warp import Warp
from torchvfa.inputs import as_vector
from torchvfa.methods.generated.regression import SparseRBFRegressor, UnitDesign
from torchvfa.nn.gaussians import Gaussians
from torchvfa.nn.interpolators import NearestNeighbor
from torchvfa.serialization import FittedModule

Functions = Callable[[Tensor], Tensor]  # (n, d) states to (n, outputs, m)
Learner = Callable[[Tensor], tuple[Functions, Tensor]]


class ErrorBasis(FittedModule):
    """``(n, d) -> (n, outputs, m)``: basis functions, added by successive fits of the errors. V has one output."""

    def learner(self, state: Tensor, action: Tensor, outputs: int) -> Learner:
        """A function that fits ``(n,)`` errors at these states and actions.

        It returns the basis functions that it adds to this module, and their ``(m,)`` weights in the fit.
        """
        raise NotImplementedError

    def keep(self, count: int) -> None:
        """Drop all but the first ``count`` basis functions."""
        raise NotImplementedError


class TabularBasis(ErrorBasis):
    """The errors themselves, one for each distinct state and action. Other states use the nearest one's."""

    table: Tensor  # (states, outputs, m)

    def __init__(self) -> None:
        super().__init__()
        self.cells = NearestNeighbor()
        self.register_fitted("table")

    def learner(self, state: Tensor, action: Tensor, outputs: int) -> Learner:
        self.cells.grow(state, len(state), torch.Generator())
        source = action.new_full((len(self.cells.basis), outputs), len(state))
        for output in action.unique().tolist():
            rows = (action == output).nonzero()[:, 0]
            source[:, output] = rows[NearestNeighbor(state[rows]).stencil(self.cells.basis).index[:, 0]]
        self._columns = [state.new_zeros(*source.shape, 0)]

        def learn(errors: Tensor) -> tuple[Functions, Tensor]:
            values = torch.cat([errors, errors.new_zeros(1)])[source]  # zero for an action that was never taken
            self._columns.append(values[..., None])
            return lambda state: values[self._cell(state), :, None], errors.new_ones(1)

        return learn

    def keep(self, count: int) -> None:
        self.table, self._columns = torch.cat(self._columns[: count + 1], 2), []

    def forward(self, state: Tensor) -> Tensor:
        return self.table[self._cell(state)]

    def _cell(self, state: Tensor) -> Tensor:
        return self.cells.stencil(state).index[:, 0]


class GaussianBasis(ErrorBasis):
    """The units that the fits of a `SparseRBFRegressor` use, each a basis function of its own, for one output.

    All fits share one dictionary, so its covariance is computed once. A fit's intercept is a unit of infinite width.
    The first fit stops where cross-validation says, so that its noise cannot hide a clear trend from the held-out data.
    """

    centers: Tensor
    inverse_widths: Tensor
    reach: Tensor  # (outputs, m): one at each unit's output

    def __init__(self, regressor: SparseRBFRegressor) -> None:
        super().__init__()
        self.regressor, self.warp = regressor, Warp()
        self.register_fitted("centers", "inverse_widths", "reach")

    def learner(self, state: Tensor, action: Tensor, outputs: int) -> Learner:
        self.warp = Warp.of(state)
        state = self.warp(state)
        centers, inverse_widths = self.regressor.dictionary(state)
        designs = {a: UnitDesign(state[action == a], centers, inverse_widths) for a in action.unique().tolist()}
        centers, inverse_widths = torch.cat([centers, centers[:1]]), torch.cat([inverse_widths, 0 * centers[:1]])
        used = state.new_zeros(len(centers), outputs, dtype=torch.bool)
        used[-1] = outputs == 1  # V has a constant of its own
        self.centers, self.inverse_widths, self.reach = centers[:0], centers[:0], state.new_zeros(outputs, 0)

        def learn(errors: Tensor) -> tuple[Functions, Tensor]:
            weights, before = errors.new_zeros(used.shape), len(self.centers)
            for a, design in designs.items():
                penalty = self.regressor.penalty if before else None
                descent = design.descend(errors[action == a], penalty, self.regressor.max_units)
                weights[:-1, a], weights[-1, a] = descent.weights[descent.chosen], descent.biases[descent.chosen]
            unit, output = weights.masked_fill(used, 0).nonzero().T
            used[unit, output] = True
            self.centers = torch.cat([self.centers, centers[unit]])
            self.inverse_widths = torch.cat([self.inverse_widths, inverse_widths[unit]])
            self.reach = torch.cat([self.reach, state.new_ones(outputs).diag()[:, output]], 1)
            return lambda state: self(state, slice(before, before + len(unit))), weights[unit, output]

        return learn

    def keep(self, count: int) -> None:
        self.select(slice(count))

    def select(self, units: Tensor | slice) -> None:
        """Drop all but these units."""
        self.centers, self.inverse_widths = self.centers[units], self.inverse_widths[units]
        self.reach = self.reach[:, units].contiguous()

    def forward(self, state: Tensor, units: slice = slice(None)) -> Tensor:
        return (
            Gaussians(self.centers[units], self.inverse_widths[units])(self.warp(state))[:, None] * self.reach[:, units]
        )


class ForeignBasis(ErrorBasis):
    """Fits of any regressor. A saved file cannot hold such objects, so it holds their data, and loading refits."""

    states: Tensor
    rows: Tensor  # (outputs, n): which transitions each output's regressors see
    targets: Tensor  # (m, n)
    witness: Tensor  # the basis functions at a few states, which a refit has to reproduce

    def __init__(self, regressor: Any, seed: int) -> None:
        super().__init__()
        self.regressor, self.seed = regressor, seed
        self.register_fitted("states", "targets", "witness")
        self.register_fitted("rows", dtype=torch.bool)
        self._fits: list[list[Any]] = []
        self.register_load_state_dict_post_hook(ForeignBasis._after_load)

    def learner(self, state: Tensor, action: Tensor, outputs: int) -> Learner:
        self.states, self.targets = state, state.new_zeros(0, len(state))
        self.rows = action == torch.arange(outputs, device=action.device)[:, None]

        def learn(errors: Tensor) -> tuple[Functions, Tensor]:
            self.targets = torch.cat([self.targets, errors[None]])
            self._fits.append(fits := self._fit(errors))
            return lambda state: _predict(fits, state), errors.new_ones(1)

        return learn

    def keep(self, count: int) -> None:
        self.targets, self._fits = self.targets[:count], self._fits[:count]
        self.witness = self(self.states[:32])

    def forward(self, state: Tensor) -> Tensor:
        columns = [_predict(fits, state) for fits in self._fits]
        return torch.cat([state.new_zeros(len(state), len(self.rows), 0), *columns], 2)

    def _fit(self, errors: Tensor) -> list[Any]:
        fits = [copy.deepcopy(self.regressor) if rows.any() else None for rows in self.rows]
        with _seeded(self.seed), torch.enable_grad():
            for fit, rows in zip(fits, self.rows, strict=True):
                if fit is not None:
                    fit.fit(self.states[rows], errors[rows])
        return fits

    def _is_faithful(self) -> bool:
        values = self(self.states[:32])
        return values.shape == self.witness.shape and bool((values - self.witness).norm() <= 1e-6 * self.witness.norm())

    def _after_load(self, _: Any) -> None:
        if not self._is_faithful():
            self._fits = [self._fit(errors) for errors in self.targets]
        if not self._is_faithful():
            raise RuntimeError(
                "The regressor gives other features than when BEBF was saved. It must have the same options and seed."
            )


def _predict(fits: list[Any], state: Tensor) -> Tensor:
    values = state.new_zeros(len(state), len(fits))
    for output, fit in enumerate(fits):
        if fit is not None:
            values[:, output] = as_vector("regressor's predictions", fit.predict(state), length=len(state))
    return values[..., None]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Make a regressor that draws from torch's or NumPy's global generator repeatable, and leave those as they were."""
    before = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        np.random.set_state(before)
