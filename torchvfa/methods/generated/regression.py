"""Regression by equi-gradient descent on Gaussian units of several widths (Loth, Davy, Coulom & Preux, 2006)."""

import itertools
import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchvfa.inputs import (
    as_matrix,
    as_states,
    as_tensor,
    as_vector,
    check_choice,
    check_count,
    check_entries,
    check_memory,
    check_number,
)
from torchvfa.linalg import add_gram
from torchvfa.methods.generated.dictionary import multiscale_units
from torchvfa.nn.gaussians import Gaussians
from torchvfa.nn.interpolators.points import spread_out
from torchvfa.serialization import FittedModule, Serializable
from torchvfa.solvers import System, homotopy, max_penalty
from torchvfa.solvers.regression import as_sample_weight

_CHUNK_ROWS = 512  # inputs whose features stay in the cache
_OVERLAP = 1.0  # the narrowest units are as wide as the spacing of the centres
_UNIT_COST = 1.4  # degrees of freedom per unit. At 1, generalised cross-validation often fits noise
_KNOTS_PER_CHECK = 8  # a check costs as much as a knot
_LOWEST_PENALTY = 1e-6  # as a share of the largest. Below it the path only follows rounding error
_PARAMETERS = ("penalty", "widths", "max_centers", "max_units", "seed")


class Descent(NamedTuple):
    """A regularisation path, and the knot (breakpoint) of it that is used.

    Attributes:
        penalties: ``(knots,)``, falling.
        weights: ``(knots, k)``.
        biases: ``(knots,)``.
        chosen: The knot.
    """

    penalties: Tensor
    weights: Tensor
    biases: Tensor
    chosen: int


class UnitDesign:
    """Gaussian units at ``(n, d)`` inputs, with their covariance, which all targets share."""

    def __init__(self, x: Tensor, centers: Tensor, inverse_widths: Tensor) -> None:
        k = len(centers)
        check_memory(f"A dictionary of {k:,} units", 4 * k * k, "Lower max_centers.", device=x.device)
        self.x, self.units = x, Gaussians(centers, inverse_widths)
        total, products = x.new_zeros(k), x.new_zeros(k, k)
        for phi in map(self.units, x.split(_CHUNK_ROWS)):
            total += phi.sum(0)
            add_gram(products, phi)
        self.means = total / len(x)
        # The features are not normalised, so a narrow unit has to explain more than a wide one to get in.
        self.covariance = products / len(x) - torch.outer(self.means, self.means)

    def descend(self, y: Tensor, penalty: float | None, max_units: int) -> Descent:
        """Follow the LASSO path to ``penalty``, or until generalised cross-validation has passed its best."""
        n, centered = len(y), y - y.mean()
        parts = zip(centered.split(_CHUNK_ROWS), self.x.split(_CHUNK_ROWS), strict=True)
        vector = torch.stack([part @ self.units(x) for part, x in parts]).sum(0) / n
        system, variance, best = System(self.covariance, vector), centered.square().mean(), (math.inf, 0)
        knots = itertools.count()

        def score(weights: Tensor) -> Tensor:
            error = variance - (weights * (2 * vector - weights @ self.covariance)).sum(-1)
            freedom = 1 - (1 + _UNIT_COST * weights.count_nonzero(-1)) / n
            return (error / freedom.square()).where(freedom > 0, math.inf)

        def past_best(_: Tensor, end: Tensor) -> float | None:
            nonlocal best
            if next(knots) % _KNOTS_PER_CHECK:
                return None
            size = int(end.count_nonzero())
            best = min(best, (float(score(end)), size))
            return 1.0 if size > 1.5 * best[1] + 10 else None

        path = homotopy(
            system,
            max(penalty or 0, _LOWEST_PENALTY * max_penalty(system)),
            ridge=1e-9,
            max_features=max_units,
            stop=past_best if penalty is None else None,
        )
        weights = vector.new_zeros(len(path.weights), len(vector)).index_copy_(1, path.features, path.weights)
        chosen = int(score(weights).argmin()) if penalty is None else len(weights) - 1
        return Descent(path.penalties, weights, y.mean() - weights @ self.means, chosen)


class SparseRBFRegressor(Serializable, FittedModule):
    """f(x) = bias + Σ wⱼφⱼ(x), with a few Gaussian units that the LASSO picks from a dictionary of several widths.

    It minimises ½·mean((y − f)²) + penalty·Σ|wⱼ|. It is also a scikit-learn regressor, which works in ``Pipeline``,
    ``clone`` and ``GridSearchCV``.

    Args:
        penalty: By default, the knot (breakpoint) of the regularisation path that generalised cross-validation
            prefers. The path goes no lower than a millionth of the penalty at which it starts.
        widths: Widths in the units of ``x``, ``(scales,)`` or ``(scales, d)``, each to be tried at every centre. By
            default they follow the data, from the spacing of the centres up to the whole range.
        max_centers: How many inputs become candidate centres.
        max_units: The path ends before more units than this are in use.
        seed: For the random choice of candidate centres.

    Attributes:
        penalties: ``(knots,)``, the penalty at each knot of the path, falling.
        chosen: The knot in use.
    """

    centers: Tensor
    inverse_widths: Tensor
    penalties: Tensor
    path_weights: Tensor
    path_biases: Tensor
    chosen: Tensor

    def __init__(
        self,
        *,
        penalty: float | None = None,
        widths: Any = None,
        max_centers: int = 400,
        max_units: int = 200,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.penalty = None if penalty is None else check_number("penalty", penalty, 0)
        self.widths = None
        if widths is not None:
            table = as_matrix("widths", torch.atleast_1d(as_tensor("widths", widths)))
            check_entries("widths", table, table > 0, "positive numbers")
            self.widths = table.tolist()
        self.max_centers = check_count("max_centers", max_centers)
        self.max_units = check_count("max_units", max_units)
        self.seed = check_count("seed", seed, 0)
        self.register_fitted("centers", "inverse_widths", "penalties", "path_weights", "path_biases")
        self.register_fitted("chosen", dtype=torch.int64)

    @torch.no_grad()
    def fit(self, x: Any, y: Any) -> Self:
        """Learn afresh from ``(n, d)`` or ``(n,)`` inputs and ``(n,)`` targets."""
        x = as_matrix("x", x, dtype=torch.float64, device=self.centers.device).to_dense()
        y = as_vector("y", y, length=len(x), dtype=torch.float64, device=x.device)
        centers, inverse_widths = self.dictionary(x)
        descent = UnitDesign(x, centers, inverse_widths).descend(y, self.penalty, self.max_units)
        used = descent.weights.any(0)
        self.centers, self.inverse_widths = centers[used], inverse_widths[used]
        self.penalties, self.path_weights, self.path_biases = (
            descent.penalties,
            descent.weights[:, used],
            descent.biases,
        )
        self.chosen = self.chosen.new_tensor(descent.chosen)
        return self

    def forward(self, x: Any) -> Tensor:
        """The ``(...,)`` predictions at ``(..., d)`` inputs, in float64."""
        return self._predict(x, self.chosen)

    def predict(self, x: Any) -> Tensor:
        """The same as calling the regressor."""
        return self(x)

    def score(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        """R², the share of the variance of ``y`` that the predictions explain. For a constant ``y`` it is 1 or 0."""
        predictions = self(x).detach().reshape(-1)
        y = as_vector("y", y, length=len(predictions), dtype=torch.float64, device=predictions.device).detach()
        shares = torch.ones_like(y) if sample_weight is None else as_sample_weight(sample_weight, len(y), y.device)
        error = float(shares @ (y - predictions).square())
        variance = float(shares @ (y - shares @ y / len(y)).square())
        return 1 - error / variance if variance and y.min() < y.max() else float(torch.allclose(predictions, y, atol=0))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in _PARAMETERS}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments, for the next `fit`."""
        for name in params:
            check_choice("A parameter of SparseRBFRegressor", name, _PARAMETERS)
        checked = SparseRBFRegressor(**{name: params.get(name, getattr(self, name)) for name in _PARAMETERS})
        for name in params:
            setattr(self, name, getattr(checked, name))
        return self

    def __sklearn_clone__(self) -> Self:
        """scikit-learn's default cloning would reject a constructor that converts its arguments."""
        return type(self)(**self.get_params()).to(self.centers.device)

    def __sklearn_is_fitted__(self) -> bool:
        return len(self.penalties) > 0

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags  # only scikit-learn calls this, so it is installed

        return Tags(estimator_type="regressor", target_tags=TargetTags(required=True), regressor_tags=RegressorTags())

    def path(self, x: Any) -> Tensor:
        """The ``(..., knots)`` predictions at each of `penalties`."""
        return self._predict(x, slice(None))

    @property
    def n_active(self) -> int:
        """The number of units in use."""
        return len(self.units()[0])

    def units(self, knot: int | None = None) -> tuple[Tensor, Tensor]:
        """The ``(k, d)`` centres and widths in use, or those at another ``knot`` of the path."""
        self._check_fitted()
        active = self.path_weights[self.chosen if knot is None else knot] != 0
        return self.centers[active], 1 / self.inverse_widths[active]

    def dictionary(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ``(k, d)`` centres and inverse widths of the candidates for ``(n, d)`` float64 inputs."""
        centers = spread_out(x, self.max_centers, torch.Generator().manual_seed(self.seed))
        if self.widths is None:
            return multiscale_units(centers, _OVERLAP)
        widths = x.new_tensor(self.widths)
        if widths.shape[1] not in (1, x.shape[1]):
            raise ValueError(f"widths must have shape (scales,) or (scales, {x.shape[1]}), got {tuple(widths.shape)}.")
        return centers.repeat(len(widths), 1), 1 / widths.expand(-1, x.shape[1]).repeat_interleave(len(centers), 0)

    def _predict(self, x: Any, knots: Tensor | slice) -> Tensor:
        self._check_fitted()
        points = as_states("x", x, self.centers.shape[1], dtype=torch.float64)
        units, weights = Gaussians(self.centers, self.inverse_widths), self.path_weights[knots].t()
        rows = points.reshape(-1, points.shape[-1]).to(self.centers.device)
        values = torch.cat([units(chunk) @ weights for chunk in rows.split(_CHUNK_ROWS)]) + self.path_biases[knots]
        return values.reshape(points.shape[:-1] + values.shape[1:]).to(points.device)

    def _check_fitted(self) -> None:
        if not len(self.penalties):
            raise RuntimeError("This SparseRBFRegressor has seen no data yet. Call fit first.")
