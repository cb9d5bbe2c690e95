"""The weights of `NetworkQ`'s regression: high where its policy goes, and where rewards have little noise."""

import math
from typing import NamedTuple

from torch import Tensor

from torchvfa.data.states import quantile_sample
from torchvfa.methods.adaptive.returns import Returns
from torchvfa.methods.adaptive.sweeps import Regression

_NOISE_SPANS = 5.0  # a policy's values span at least this many typical TD errors
_REACH = 2.0  # spans. A value this far below the policy's own gets half the weight
_LEAST_WEIGHT = 0.003  # enough for far states to learn the way back
_LOST = 8.0  # spans. Exploration that reaches states this far below has strayed
_USUAL_NOISE = 3.0  # typical TD errors. A reward whose noise is this large gets about half the weight
_LOG_BIAS = 1.3  # corrects for the mean of a logarithm being below the logarithm of the mean
_LEAST_PRECISION = 0.01  # so that a region that looks noisy only for lack of units can still gain some
_LARGE_GAP = 2.0  # upper quartiles of the gaps. Clipping usual ones would put kinks into smooth action values
_SAFE_GAP = 6.0  # RMS TD errors, by which hardly any error changes the greedy action


class Focus(NamedTuple):
    """The range of the values that a policy meets, in the units of a `Returns`.

    It runs from the lower of the policy's start states and its median state up to its best states, and includes the
    terminal value. States and actions far below it need not be estimated precisely, only known to be bad.

    Attributes:
        low, span: The bottom of the range, and its length.
        noise: The median absolute TD error of the policy's transitions.
    """

    low: float
    span: float
    noise: float

    @classmethod
    def of(cls, returns: Returns, q: Tensor, recent: int) -> "Focus":
        """The focus of the policy that gathered the last ``recent`` transitions, according to the values ``q``."""
        value = returns.values(q)[: returns.n]
        low = min(_quantile(value[-recent:], 0.5), _quantile(value[returns.starts], 0.1))
        high = _quantile(value[-recent:], 0.9)
        if returns.terminal_value is not None:
            low, high = min(low, returns.terminal_value), max(high, returns.terminal_value)
        noise = _quantile(returns.errors(q)[-recent:].abs(), 0.5)
        return cls(low, max(high - low, _NOISE_SPANS * noise, 1e-30), noise)

    @property
    def floor(self) -> float:
        """The value below which exploration counts as having strayed too far."""
        return self.low - _LOST * self.span

    def weights(self, values: Tensor) -> Tensor:
        """The regression weight for each of ``values``: 1 in the range, and that of a relative error below it."""
        shortfall = (self.low - values).clamp_min(0) / (_REACH * self.span)
        return (1 + shortfall.square()).reciprocal().clamp_min(_LEAST_WEIGHT)


def widening_limit(returns: Returns, q: Tensor, importance: Tensor) -> float:
    """The most by which advantage learning should widen an action gap, given the present values ``q``.

    A gap that is already large, both among the others and beside the TD errors, needs no more protection. Widening it
    in full makes a bad action's value so steep that it takes the units, and pulls the best action's value down.
    """
    gaps = returns.values(q)[: returns.n] - returns.chosen(q)
    usual = returns.gap * _quantile(gaps[gaps > 0], 0.75) if (gaps > 0).any() else 0.0
    error = math.sqrt(returns.errors(q).square() @ importance / importance.sum())
    return max(_LARGE_GAP * usual, _SAFE_GAP * error)


def fit_reward_noise(regression: Regression, returns: Returns, usual: float) -> Tensor:
    """The ``(k, n_actions)`` weights that predict the log of the reward noise, relative to a ``usual`` TD error.

    A terminal reward never counts as noise, since it may be the only signal.
    """
    reward = returns.reward.where(~returns.terminated, returns.reward.median())
    if (reward == reward[0]).all():
        return regression.grams.new_zeros(regression.grams.shape[1], len(regression.grams))
    surprise = (reward - returns.chosen(regression.fit(reward).q)) * ~returns.terminated
    return regression.fit((surprise / (_USUAL_NOISE * usual + 1e-12)).square().log1p(), bias=False).weights


def precisions(log_noise: Tensor) -> Tensor:
    """The weights of weighted least squares, from the outputs of `fit_reward_noise`."""
    return (-_LOG_BIAS * log_noise).exp().clamp(_LEAST_PRECISION, 1)


def _quantile(values: Tensor, share: float) -> float:
    return float(quantile_sample(values[:, None]).quantile(share))
