"""The base class of LSTD, LSPE and BRM, which accumulate A and b, and then solve with a ridge."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Data, Policy, Transitions
from torchvfa.inputs import check_number
from torchvfa.methods.core import Chunk, Diagnostics, DivergenceError, Evaluator, FeatureTable, Moments
from torchvfa.methods.core.coverage import find_gaps
from torchvfa.methods.core.evaluator import Resampler
from torchvfa.methods.core.feature_table import Target
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.sharding import Sharding
from torchvfa.methods.linear.batch import BatchMethod, TableEvaluator
from torchvfa.methods.linear.bootstrap import moment_resampler
from torchvfa.methods.linear.equations import Prior, ridge_diagonal, solve_moments
from torchvfa.methods.linear.stabilizer import Stabilizer
from torchvfa.nn.features import Features

_UNEXPLAINED = 0.05  # a residual above this share of b means that A is singular, and the default ridge set the weights


class LeastSquaresMethod(BatchMethod, abstract=True):
    """A method that solves (A + ridge·I)·w = b. A subclass defines A and b in `_add`.

    Args:
        features, gamma, n_actions, model: As for `LinearMethod`.
        ridge: By default, just enough to make dependent and unvisited features harmless, whatever their scale.

    Attributes:
        moments: A and b of all the transitions since the last ``fit`` began.
        avoids_gaps: Whether to rank untried actions last. A subclass turns it off if its prior gives them a value.
        td_moments: Whether b − Aw is the mean of the traces times the TD errors, which the jackknife relies on.
    """

    stabilize: bool | None = False  # see `LSTD`
    avoids_gaps = True
    td_moments = True

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        ridge: float | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model)
        self.ridge = None if ridge is None else check_number("ridge", ridge, 0)
        self.moments = Moments()

    @property
    def may_restart(self) -> bool:
        return self.ridge is None and self.stabilize is not False

    def tabulate(self, batches: Batches) -> FeatureTable:
        """In a distributed run each rank takes a share of the transitions, since the moments are sums."""
        ranks = batches.communicator
        shared = ranks.size > 1 and self.doubled is not None  # borrowed draws would depend on the division
        sharding = Sharding(ranks, whole_trajectories=self.lam > 0) if shared else None
        return FeatureTable(self._phi, batches, sharding=sharding)

    def learn(self, table: FeatureTable, target: Target) -> Diagnostics:
        if self.stabilize and isinstance(target, Tensor):
            return Stabilizer(self, table).evaluate(target)
        self.accumulate(table, target)
        self.solve()
        return self.report(table, target)

    def accumulate(self, table: FeatureTable, target: Target, *, afresh: bool = True) -> None:
        """Sum the moments of a table's transitions, from zero if ``afresh``, and otherwise onto the current ones."""
        if afresh:
            self._clear(table.k)
        for chunk in table:
            self._add(chunk, target)
        table.communicator.add_up(self.totals())
        if table.communicator.size > 1:
            self.moments.forget_trace()  # it differs between the ranks
        if self.avoids_gaps:
            self.gaps = find_gaps(self.moments.scales)

    def totals(self) -> list[Tensor]:
        """The tensors that `accumulate` adds to. Each is a sum over trajectories."""
        return self.moments.totals()

    def solve(self, prior: Prior | None = None) -> None:
        """Set the weights to the solution of the moments."""
        weights, bare = solve_moments(self.moments, self.ridge, prior), not self.ridge and prior is None
        if not weights.isfinite().all() or (self.gamma == 1 and bare and not self._solves(weights)):
            raise DivergenceError(
                f"{type(self).__name__} found no finite values: A is singular. "
                "With gamma=1 the policy must reach a terminal state. Lower gamma, or set a ridge."
            )
        self._set_weights(weights)

    def _evaluator(self, data: Data) -> Evaluator:
        return MomentEvaluator(self, data)

    def _add(self, chunk: Chunk, target: Target) -> None:
        self.moments.add(chunk, self._backup(chunk, target), self.lam)

    def _clear(self, k: int) -> None:
        self.moments.reset(k, self.n_actions or 1)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        table = FeatureTable(self._phi, [data])
        target = self.target(policy, table.k)
        self.accumulate(table, target, afresh=not len(self.weights))
        self._advance()
        return self.report(table, target)

    def _advance(self) -> None:
        """Set the weights after an ``update``."""
        self.solve()

    def _solves(self, weights: Tensor) -> bool:
        """Whether ``weights`` nearly solve A·w = b without the default ridge."""
        vector = self.moments.vector
        unit = ridge_diagonal(self.ridge, self.moments.scales).rsqrt().repeat(weights.shape[1])
        residual = vector - self.moments.matrix @ weights.T.flatten()
        return bool((unit * residual).abs().max() <= _UNEXPLAINED * (unit * vector).abs().max())


class MomentEvaluator(TableEvaluator):
    """An `Evaluator` that also reuses the moments, from one greedy policy to the next and across bootstrap samples."""

    method: LeastSquaresMethod

    def __init__(self, method: LeastSquaresMethod, data: Data) -> None:
        super().__init__(method, data)
        self._stabilizer = Stabilizer(method, self.table)

    def extend(self, batch: Transitions) -> None:
        super().extend(batch)
        self._stabilizer = Stabilizer(self.method, self.table)

    def resampler(self, policy: Policy, segment: Tensor, generator: torch.Generator) -> Resampler:
        """The method must have been fitted to ``policy`` on these data."""
        method, data = self.method, self.batches.whole()
        if method.doubled:
            return super().resampler(policy, segment, generator)
        return moment_resampler(method, self.table, data, policy, segment, generator)

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated": self._stabilizer.evaluated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        evaluated = state.get("evaluated")
        self._stabilizer.evaluated = None if evaluated is None else evaluated.to(self.method.device)

    def _learn(self, target: Target) -> Diagnostics:
        if self.method.stabilize is not False and isinstance(target, Tensor):
            return self._stabilizer.evaluate(target)
        return super()._learn(target)
