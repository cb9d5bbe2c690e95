"""The test that a policy learned from logs must pass in a model of the task."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from torchvfa.methods.offline.simulator import Rollouts

_TOLERATED = 0.25  # how far values may overestimate the return, as a share of the gain or of the returns' spread
_ROUNDING = 1e-9


class Trial(NamedTuple):
    """How a policy did in simulated episodes.

    Attributes:
        gain, gain_error: Its mean return less that of a baseline policy, and the standard error of that.
        optimism, optimism_error: The mean return that its values predicted less the one it earned, likewise.
        spread: The standard deviation of its returns.
    """

    gain: float
    gain_error: float
    optimism: float
    optimism_error: float
    spread: float

    @classmethod
    def of(cls, own: Rollouts, baseline: Rollouts, value: Callable[[Tensor, Tensor | None], Tensor]) -> "Trial":
        """Compare episodes from the same start states. ``value`` is the policy's V, given states and action masks."""
        data, starts = own.data, own.data[~own.data.continues.roll(1)]
        predicted = value(starts.state, starts.action_mask)
        if len(cut := data[data.truncated]):
            predicted[cut.episode] -= own.final_discount * value(cut.next_state, cut.next_legal)
        predicted = own.returns.where(predicted.isclose(own.returns, rtol=_ROUNDING, atol=0), predicted)
        gain, optimism = _mean_and_error(own.returns - baseline.returns), _mean_and_error(predicted - own.returns)
        return cls(*gain, *optimism, float(own.returns.std()))

    @property
    def is_worse(self) -> bool:
        """Whether the policy loses more to the baseline than the simulation's noise explains."""
        return self.gain < -self.gain_error

    @property
    def passes(self) -> bool:
        """Whether the policy is no worse than the baseline, and earns about what its values predict."""
        return not self.is_worse and self.optimism - 2 * self.optimism_error <= _TOLERATED * max(self.gain, self.spread)

    @property
    def is_credible(self) -> bool:
        """Whether the policy passes, or gains more than its values and the model disagree by. Either may be wrong."""
        return self.passes or self.gain > max(self.optimism, 0)


def _mean_and_error(samples: Tensor) -> tuple[float, float]:
    return float(samples.mean()), float(samples.std()) / math.sqrt(len(samples))
