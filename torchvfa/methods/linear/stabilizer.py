"""LSPI's evaluation step: LSTD for successive greedy policies, with a ridge that makes each backup contract."""

import itertools
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchvfa.functional import effective_horizon
from torchvfa.methods.core import Diagnostics, FeatureTable
from torchvfa.methods.core.moments import add_switches
from torchvfa.methods.linear.contraction import PRIOR_ROWS, Projection

if TYPE_CHECKING:
    from torchvfa.methods.linear.least_squares import LeastSquaresMethod

_HORIZONS = 5  # the length of a test for contraction: on-policy, five horizons shrink an error a hundredfold
_FEWEST_STEPS, _MOST_STEPS = 64, 1000  # its limits: long enough for transients to pass, and cheap beside the solve


class Stabilizer:
    """Evaluates greedy policies for an `LSTD` or `LSPE` on one table, reusing work from each policy for the next.

    Attributes:
        evaluated: Two stacked weight matrices: the one whose greedy policy was evaluated last, and the result. The
            method's moments are those of that policy. None if there is nothing to reuse.
    """

    def __init__(self, method: "LeastSquaresMethod", table: FeatureTable) -> None:
        self.method, self.table = method, table
        self.evaluated: Tensor | None = None

    def evaluate(self, target: Tensor) -> Diagnostics:
        """Fit the method to the policy that is greedy in the ``(k, n_actions)`` weights ``target``."""
        gaps = self.method.gaps
        self._switch_policy(target)
        prior_rows = self._prior_rows() if self.method.ridge is None else 0.0
        self.method.solve(self._projection.prior(prior_rows) if prior_rows else None)
        # If the gaps changed, the same weights now stand for another greedy policy.
        self.evaluated = torch.stack([target, self.method.weights]) if torch.equal(gaps, self.method.gaps) else None
        return self.method.report(self.table, target) | {"solver/prior_rows": prior_rows}

    @cached_property
    def _projection(self) -> Projection:
        return Projection.of(self.table, self.method.moments, self.method.ridge)

    def _switch_policy(self, target: Tensor) -> None:
        """Compute the policy's moments, if possible by updating the last policy's where their actions differ."""
        method, last = self.method, self.evaluated
        # Moments from a format 1 checkpoint lack `ends`, which the prior needs.
        if method.lam or last is None or not len(method.moments.ends) or not torch.equal(last[1], target):
            method.accumulate(self.table, target)
            return
        change = torch.zeros_like(method.moments.sums)
        for chunk in self.table:
            old, new = (chunk.predict(weights, method.gaps).greedy for weights in (last[0], target))
            add_switches(change, chunk, old, new, method.gamma)
        self.table.communicator.add_up([change])
        method.moments.sums += change

    def _prior_rows(self) -> float:
        """The ridge to add: zero if the backup contracts, or else the smallest of `PRIOR_ROWS` from which on it does.

        If none is enough, it is the largest.
        """
        gamma = self.method.gamma
        steps = max(round(_HORIZONS * effective_horizon(gamma, _MOST_STEPS / _HORIZONS)), _FEWEST_STEPS)

        def enough(prior_rows: float) -> bool:
            prior = self._projection.prior(prior_rows)
            return self._projection.contracts(self.method.moments, prior, steps)

        return 0.0 if enough(0) else min(itertools.takewhile(enough, PRIOR_ROWS[-2:0:-1]), default=PRIOR_ROWS[-1])
