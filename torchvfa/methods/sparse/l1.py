"""L1-regularised TD fixed points: LARS-TD and LC-TD."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import check_number
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.sparse.base import SparseMethod
from torchvfa.methods.sparse.folds import Folds
from torchvfa.methods.sparse.systems import DesignSystem
from torchvfa.nn.features import Features
from torchvfa.solvers import Path, Solution, SolverError, Status, complementary, homotopy, max_penalty

_DECADES = 6  # the range of penalties to cross-validate, below the one at which all weights are zero
_PER_DECADE = 10  # so that neighbouring penalties differ by a quarter, about the least that held-out data resolve
_RESCUE_RIDGES = (0.01, 0.1, 1.0, 10.0)  # shares of a feature's mean square, from barely felt to dominant


class LARSTD(SparseMethod):
    """LARS-TD (Kolter & Ng, 2009): solves b − Aw ∈ penalty·∂‖w‖₁ by following the regularisation path from w = 0.

    Args:
        features, gamma, n_actions, model, seed: As for `SparseMethod`.
        penalty: The L1 penalty, on the reward's scale if features are standardised. By default it is chosen by
            cross-validation.
        standardize: Whether to penalise weights as if each feature had a variance of one, and a constant feature not at
            all.
        ridge: Added to the diagonal of A for the penalised features, which gives an elastic net. By default there is
            none, except that policy iteration adds one for a policy whose solution the solver cannot otherwise reach.
    """

    axis = "penalty"

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        penalty: float | None = None,
        standardize: bool = True,
        ridge: float | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        self.penalty = None if penalty is None else check_number("penalty", penalty, 0)
        self.standardize, self.ridge = bool(standardize), None if ridge is None else check_number("ridge", ridge, 0)

    @property
    def _tunes(self) -> bool:
        return self.penalty is None

    def _select(self, folds: Folds, start: Tensor | None) -> tuple[Tensor, Diagnostics]:
        system, steps, rescued = folds.whole, 0, start is not None and self.ridge is None
        if self.penalty is None:
            attempts = [(penalty, 0.0) for penalty in self._penalties(folds)]
        else:
            attempts = [(self.penalty, ridge) for ridge in (0.0, *(_RESCUE_RIDGES if rescued else ()))]
        while True:
            (penalty, ridge), *attempts = attempts
            terms = self._terms(system, ridge)
            if attempts:  # a longer path has turned back so often that the next attempt will give a better answer
                terms["max_steps"] = 1000 + 2 * len(system)
            try:
                solution = self._solve(system, penalty, start, terms)
            except SolverError as error:
                steps += error.solution.steps
                if not attempts:
                    raise
            else:
                steps += solution.steps
                return solution.x, {"solver/steps": steps, "solver/penalty": penalty, "solver/added_ridge": ridge}

    def _solve(self, system: DesignSystem, penalty: float, start: Tensor | None, terms: dict[str, Any]) -> Solution:
        path = homotopy(system, penalty, **terms)
        self._record_path(path.penalties, path.weights[:, ~torch.isin(path.features, system.intercepts)])
        return path

    def _terms(self, system: DesignSystem, added_ridge: float = 0.0) -> dict[str, Any]:
        factors = torch.ones_like(system.vector).index_fill_(0, system.intercepts, 0)
        return {"factors": factors, "ridge": factors * (self.ridge or added_ridge * system.norms().square())}

    def _penalties(self, folds: Folds) -> list[float]:
        """The penalty that wins the cross-validation, followed by larger ones in case the solver cannot reach it."""
        largest = max_penalty(folds.whole, **self._terms(folds.whole))
        grid = [largest * 10 ** (-step / _PER_DECADE) for step in range(_DECADES * _PER_DECADE + 1)]

        def candidates(fold: DesignSystem, limit: int) -> tuple[Tensor, bool]:
            try:
                path = homotopy(fold, grid[-1], max_features=limit, **self._terms(fold))
            except SolverError as error:
                assert isinstance(error.solution, Path)
                path = error.solution
            lowest = float(path.penalties.min())
            fits = [path.at(penalty) for penalty in grid if penalty >= lowest] or [path.at(lowest)]
            return torch.stack(fits, 1), path.status is Status.STOPPED

        choice = folds.cross_validate(candidates, self.gamma)
        if choice is None:
            return [grid[-1], largest]
        best, margins = choice
        self.validation = torch.column_stack([margins.new_tensor(grid[: len(margins)]), margins])
        return [*grid[best:0:-3], largest]  # each fallback doubles the penalty


class LCTD(LARSTD):
    """LC-TD (Johns, Painter-Wakefield & Parr, 2010): `LARSTD`'s fixed point, as a linear complementarity problem.

    It does not follow the path from zero, so in policy iteration each solve starts from the last policy's weights. The
    arguments are those of `LARSTD`.
    """

    def _solve(self, system: DesignSystem, penalty: float, start: Tensor | None, terms: dict[str, Any]) -> Solution:
        return complementary(system, penalty, start=start, **terms)
