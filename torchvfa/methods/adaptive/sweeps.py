"""Least-squares Q(λ) iteration on fixed units."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa.functional import taken
from torchvfa.linalg import ridge_inverse, root_mean_square
from torchvfa.methods.adaptive.action_ridge import SHARED_RIDGE, ActionPrior, ActionRidge
from torchvfa.methods.adaptive.returns import Returns
from torchvfa.methods.core.fixed_point import FixedPoint, fixed_point

_MAX_SWEEPS = 1200  # with traces and extrapolation, enough for a horizon of many thousand steps
_LOOSE = 0.03  # of a prior's strength: weak enough to reveal the prior's bias
_MIXING_STEPS = 6  # enough to mostly forget the starting distribution. Each costs as much as a sweep
_COHERENT = 0.3  # weights that cancel down to less than this share of their size extrapolate beyond the data
_ROUNDING = 1e-6  # the least relative change that float32 sums reliably get below
_DRIFT = 1e-3  # of the targets' spread, in a cycle of sweeps
_NOISE_DRIFT = 0.1  # or of the values' standard error, since no later sweep could matter beside that


class Fit(NamedTuple):
    """``(k, n_actions)`` weights, the constant that is added to their outputs, and the resulting values."""

    weights: Tensor
    bias: float
    q: Tensor


class Regression:
    """Weighted least squares from ``(n,)`` targets to action values, factored once for any number of targets.

    Args:
        phi: The features at the ``n`` transitions' states, and then at any other states whose values are wanted.
        action, importance: ``(n,)``, each transition's action and weight.
        grams, prior: As for `ActionRidge`.
    """

    def __init__(self, phi: Tensor, action: Tensor, importance: Tensor, grams: Tensor, prior: ActionPrior) -> None:
        self.importance, self.grams = importance, grams
        self._phi, self._action, self._prior = phi, action, prior
        self._taken = (importance * one_hot(action, len(grams)).T).contiguous()
        # A unit's ridges scale with the mean weight of its transitions. Otherwise they swamp the low-weight ones.
        unweighted = torch.linalg.vector_norm(phi[: len(action)], dim=0).double()
        self._scale = (unweighted / grams.diagonal(0, 1, 2).sum(0).sqrt()).nan_to_num_(1, 1)
        self._ridge = ActionRidge(grams * (self._scale[:, None] * self._scale), prior)

    def select(self, index: Tensor) -> "Regression":
        """The regression on the features at ``index``."""
        grams = self.grams[:, index][:, :, index]
        return Regression(self._phi.index_select(1, index), self._action, self.importance, grams, self._prior)

    def fit(self, target: Tensor, *, bias: bool = True) -> Fit:
        """The weighted fit of ``target``. Far from the data it tends to the mean target, or to 0 with no ``bias``."""
        center = self._mean(target) if bias else 0.0
        weights = self._solve((self._taken * (target - center)) @ self._phi[: len(target)])
        q = outputs(self._phi, weights)
        center = self._mean(target - taken(q[: len(target)], self._action)) if bias else 0.0
        return Fit(weights, center, q.add_(center))

    def carried(self, weight: Tensor, probs: Tensor, successor: Tensor) -> Tensor:
        """Move a distribution over the ``n`` transitions, ``weight``, forward by one step of the policy.

        This is the transpose of a sweep. ``probs`` is the policy at every state, and ``successor`` indexes the states.
        """
        arrivals = weight.new_zeros(len(self._phi)).index_add_(0, successor, weight)
        ratios = outputs(self._phi[: len(weight)], self._solve((probs.T * arrivals) @ self._phi))
        return self.importance * taken(ratios, self._action)

    def hidden_share(self, errors: Tensor) -> float:
        """The share of the ``(n,)`` errors' variance that a much weaker prior would explain, beyond chance."""
        loose = Regression(self._phi, self._action, self.importance, self.grams, self._prior.scaled(_LOOSE))
        fits = self.fit(errors), loose.fit(errors)
        left, least = (self.error(errors - taken(fit.q[: len(errors)], self._action)) ** 2 for fit in fits)
        return 1 - least / left - fits[0].weights.numel() / len(errors) if left else 0.0

    def fit_state_values(self, value: Tensor) -> Tensor:
        """The ``(k,)`` weights of ``(n,)`` values that do not depend on the action."""
        solve = ridge_inverse(self.grams.sum(0), self.grams.new_full(self.grams.shape[2:], SHARED_RIDGE))
        return solve(self._phi[: len(value)].T.double() @ (self.importance * value)[:, None].double())[:, 0]

    def error(self, errors: Tensor) -> float:
        """The weighted root mean square of ``(n,)`` errors."""
        return math.sqrt(self._mean(errors.square()))

    def _solve(self, moments: Tensor) -> Tensor:
        return self._ridge(moments * self._scale) * self._scale[:, None]

    def _mean(self, values: Tensor) -> float:
        return float(values @ self.importance / self.importance.sum())


def sweep(regression: Regression, returns: Returns, target: Tensor, count: int, *, bias: bool = True) -> Fit:
    """The fit of ``target``, after ``count`` further sweeps."""
    for remaining in range(count, -1, -1):
        fit = _leveled(regression, returns, target) if bias else regression.fit(target, bias=False)
        target = returns.targets(fit.q) if remaining else target
    return fit


def converge(regression: Regression, returns: Returns, fit: Fit) -> tuple[Fit, FixedPoint]:
    """Iterate from ``fit`` until the targets change by much less than their spread or their sampling error."""
    on_policy, previous = returns.on_policy(fit.q), returns.targets(fit.q).double()
    standard_error = regression.error(previous.float() - returns.chosen(fit.q)) * math.sqrt(
        fit.weights.numel() / returns.n
    )

    def backup(target: Tensor) -> Tensor:
        return returns.targets(_leveled(regression, returns, target.float(), on_policy).q, on_policy).double()

    def solved(target: Tensor, _: int) -> bool:
        nonlocal previous
        drift, previous = root_mean_square(target - previous), target
        return drift <= max(_DRIFT * float(target.std(correction=0)), _NOISE_DRIFT * standard_error)

    end = fixed_point(backup, previous, tolerance=_ROUNDING, max_steps=_MAX_SWEEPS, extrapolate=True, solved=solved)
    return _leveled(regression, returns, end.values.float(), on_policy), end


def polish_level(regression: Regression, returns: Returns, fit: Fit) -> Fit:
    """``fit``, with its constant solved for under the policy's long-run distribution, where that is most precise."""
    if not returns.endless:
        return fit
    probs = returns.probs(fit.q)
    weight = regression.importance * returns.chosen(probs)
    for _ in range(_MIXING_STEPS):
        weight = regression.carried(weight, probs, returns.successor)
    if not weight.sum() > _COHERENT * weight.abs().sum():
        return fit
    level = returns.missing_level(fit.q, weight)
    return Fit(fit.weights, fit.bias + level, fit.q + level)


def outputs(phi: Tensor, weights: Tensor) -> Tensor:
    """``(n, n_actions)`` values. With the actions along the slow axis, maxima over them are several times faster."""
    return (weights.T.float() @ phi.T).T


def _leveled(regression: Regression, returns: Returns, target: Tensor, on_policy: Tensor | None = None) -> Fit:
    """The fit of ``target``, shifted so that the TD errors of on-policy transitions have a mean of zero."""
    weights, bias, q = regression.fit(target)
    on_policy = returns.on_policy(q) if on_policy is None else on_policy
    level = returns.missing_level(q, regression.importance * on_policy)
    return Fit(weights, bias + level, q.add_(level))
