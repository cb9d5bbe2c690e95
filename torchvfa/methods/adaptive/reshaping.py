"""One pass of moving, adding and removing a network's units."""

import torch
from torch import Tensor

from torchvfa.adapt import eliminate
from torchvfa.adapt.growth import propose_units, select_units
from torchvfa.adapt.tuning import tune_units
from torchvfa.adapt.units import Units
from torchvfa.data.states import Scaling
from torchvfa.methods.adaptive.action_ridge import ActionPrior, action_grams
from torchvfa.methods.adaptive.relevance import unpredictable, without_noise
from torchvfa.methods.adaptive.returns import Returns
from torchvfa.methods.adaptive.sweeps import Regression, outputs

GROWTH = 30  # units a round: a tenth of a grown network
_CANDIDATES = 250  # about as many as there are units, so that scoring them costs no more than projecting those out
_SCORING_ROWS = 2500  # ten for each candidate
_RIDGE = 0.1  # in transitions at a unit's centre: keeps a unit with almost no data from being chosen
_TUNING_STEPS, _ROWS_PER_TUNING_STEP = 60, 30  # more steps than this on few transitions fit their noise
# By chance, each of a unit's weights explains about the mean squared error. So a unit stays while it explains that
# once for each action, but at least 4 times, and at most 16, beyond which shrinkage ties the weights together.
_LEAST_WORTH, _MOST_WORTH = 4, 16
_REMOTE = 1e4  # spreads. Outliers are moved in to here, so that float32 can square them


class Reshaping:
    """Fits units to the ``(n,)`` targets of some transitions, weighted by their ``importance``.

    It standardises the state variables over the transitions with the highest weights. The units that it takes and
    returns are in the coordinates of ``states``.
    """

    def __init__(
        self, returns: Returns, states: Tensor, target: Tensor, importance: Tensor, generator: torch.Generator
    ) -> None:
        self._returns, self._target, self._importance, self._generator = returns, target, importance, generator
        self._scaling = Scaling.of(states[: returns.n][importance >= importance.max() / 2])
        self._points = self._scaling.standardize(states).clamp_(-_REMOTE, _REMOTE)

    def __call__(self, units: Units, weights: Tensor, prior: ActionPrior, limit: int) -> tuple[Units, Regression, int]:
        """At most ``limit`` units in place of ``units``, the regression on them, and how many of them are new."""
        returns, scaling, present = self._returns, self._scaling, len(weights)
        units = Units(scaling.standardize(units.centers), units.inverse_widths * scaling.spread)
        if present:
            steps, points = min(returns.n // _ROWS_PER_TUNING_STEP, _TUNING_STEPS), self._points[: returns.n]
            units, weights = tune_units(
                units, weights, points, returns.action, self._target, steps, self._generator, self._importance
            )
        units = self._grown(units, weights)
        phi = units.features(self._points)
        grams = action_grams(phi[: returns.n], returns.action, len(returns.taken), self._importance)
        regression = Regression(phi, returns.action, self._importance, grams, prior)
        kept = self._worth_keeping(regression, limit)
        centers, inverse_widths = units.select(kept)
        units = Units(centers * scaling.spread + scaling.center, inverse_widths / scaling.spread)
        return units, regression.select(kept), int((kept >= present).sum())

    def _grown(self, units: Units, weights: Tensor) -> Units:
        """``units`` and the candidates that best explain their residual, with irrelevant state variables ignored."""
        returns = self._returns
        rows = torch.randperm(returns.n, generator=self._generator)[:_SCORING_ROWS]
        points, taken, target = self._points[rows], returns.taken[:, rows], self._target[rows]
        present, root = units.features(points), self._importance[rows, None].sqrt()
        errors = root * taken.T * (target[:, None] - outputs(present, weights))
        candidates = propose_units(points, errors.sum(1), units, _CANDIDATES, self._generator)
        proposed = root * candidates.features(points)
        chosen = select_units(proposed, root * present, errors, GROWTH, ridge=_RIDGE, present_ridge=_RIDGE)
        suspects = unpredictable(points, self._points[returns.successor[rows]])
        return without_noise(units.join(candidates.select(chosen)), suspects, points, taken, target, returns.n)

    def _worth_keeping(self, regression: Regression, limit: int) -> Tensor:
        """The indices of up to ``limit`` units that explain more of the targets than noise would."""
        fit, gram = regression.fit(self._target), regression.grams.mean(0)
        gram.diagonal().add_(_RIDGE / len(regression.grams))
        worth = min(max(len(regression.grams), _LEAST_WORTH), _MOST_WORTH)
        tolerance = worth * regression.error(self._target - self._returns.chosen(fit.q)) ** 2
        removed, _ = eliminate(gram, fit.weights, at_least=len(gram) - limit, tolerance=tolerance)
        return (~removed).nonzero()[:, 0]
