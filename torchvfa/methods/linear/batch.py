"""The base class of the linear methods that learn from a whole data set at once."""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from torchvfa.data import Batches, Data, Policy, Transitions
from torchvfa.data.policies import UniformPolicy
from torchvfa.functional import taken, td_errors
from torchvfa.inputs import total_memory
from torchvfa.methods.base import Method
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.core.backup import next_probs
from torchvfa.methods.core.coverage import tried_actions
from torchvfa.methods.core.evaluator import ActionValues, Evaluator, Resampler
from torchvfa.methods.core.feature_table import Chunk, FeatureTable, Prediction, Target
from torchvfa.methods.linear.base import LinearMethod

_STREAM_ROOM = 2**25  # 270 MB: data that come as a stream may be far larger than the memory
_UNTRIED_SHARE = 0.05  # of the successors. With a lower share, the edge of any data set would cause a warning


class BatchMethod(LinearMethod, abstract=True):
    """A linear method that reads its data as a `FeatureTable`, so that policy iteration computes features only once.

    A subclass implements `learn`.

    Attributes:
        doubled: Whether the data are double samples: transitions 2i and 2i + 1 are independent draws from one state.
    """

    lam = 0.0
    doubled: bool | None = False

    def prepare(self, data: Data) -> Evaluator:
        """An evaluator that caches the features. A subclass that overrides ``fit`` gets one that calls it instead."""
        return self._evaluator(data) if type(self).fit is Method.fit else super().prepare(data)

    def tabulate(self, batches: Batches) -> FeatureTable:
        """The features of checked data, as `learn` takes them."""
        return FeatureTable(self._phi, batches)

    def learn(self, table: FeatureTable, target: Target) -> Diagnostics:
        """Set the weights from ``table`` alone, for the policy that ``target`` stands for."""
        raise NotImplementedError

    def relearn(self, table: FeatureTable, target: Target) -> Diagnostics:
        """`learn`, when the current weights are those of a similar policy and may serve as a warm start."""
        return self.learn(table, target)

    def target(self, policy: Policy | None, k: int) -> Target:
        """``policy``, or by default for Q the current weights, which stand for their greedy policy."""
        if policy is not None or self.n_actions is None:
            return policy
        return self._weight_matrix(k)

    def predict(self, chunk: Chunk) -> Prediction:
        """The current values on a chunk."""
        return chunk.predict(self._weight_matrix(chunk.phi.shape[1]), self.gaps)

    def report(self, table: FeatureTable, target: Target) -> Diagnostics:
        """The diagnostics of a fit. The Bellman error is over the transitions whose features are cached."""
        errors = [self._errors(chunk, target) for chunk in table.kept]
        sums = table.communicator.gather((sum(float(part @ part) for part in errors), sum(map(len, errors))))
        squares, rows = map(sum, zip(*sums, strict=True))
        return {
            "value/bellman_error": math.sqrt(squares / rows),
            "basis/n_active": int(self.weights.view(len(self.weights), -1).any(1).sum()),
        }

    def _evaluator(self, data: Data) -> Evaluator:
        return TableEvaluator(self, data)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        table = self.tabulate(batches)
        diagnostics = self.learn(table, self.target(policy, table.k))
        if (
            policy is not None and len(self.gaps) and not isinstance(policy, UniformPolicy)
        ):  # that is only a first policy
            self._warn_if_untried(table.kept[0], policy)
        return diagnostics

    def _warn_if_untried(self, chunk: Chunk, policy: Policy) -> None:
        untried = ~tried_actions(chunk.next_phi, self.gaps) & ~chunk.data.terminated[:, None]
        share = float((next_probs(policy, chunk.data, self.gaps.shape[1]) * untried).sum(1).mean())
        if share > _UNTRIED_SHARE:
            warnings.warn(
                f"This policy's values are unreliable: in {share:.0%} of the successors it takes an action that the "
                "data never tried there. Gather data that include its actions.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _backup(self, chunk: Chunk, target: Target) -> Backup:
        return chunk.backup(target, gamma=self.gamma, lam=self.lam, n_actions=self.n_actions, gaps=self.gaps)

    def _errors(self, chunk: Chunk, target: Target) -> Tensor:
        data = chunk.data
        if not isinstance(target, Tensor):
            now = self.predict(chunk)
            return self._backup(chunk, target).errors(now.values, now.next_values, data.reward)
        assert data.action is not None
        followed, now = chunk.predict(target, self.gaps).greedy, self.predict(chunk)  # in this order both stay cached
        value, next_value = taken(now.values, data.action), taken(now.next_values, followed)
        return td_errors(value, reward=data.reward, discount=data.discount(self.gamma), next_value=next_value)


def room_for(batches: Batches) -> float:
    """How many feature values to cache between passes: a quarter of the memory, or 270 MB for a stream."""
    return total_memory() / 8 / 4 if batches.in_memory else _STREAM_ROOM


class TableEvaluator(Evaluator):
    """An `Evaluator` that caches the features between fits."""

    method: BatchMethod

    def __init__(self, method: BatchMethod, data: Data) -> None:
        super().__init__(method, data)
        self.table = method.tabulate(self.batches)
        self.communicator = self.table.communicator
        if method.n_actions:  # V is fitted once, and so needs no cache
            self.table.room = room_for(self.batches)

    def evaluate(self, policy: Policy | None = None) -> Diagnostics:
        with self.method.transaction(afresh=True):
            return self._learn(self.method.target(policy, self.table.k))

    def action_values(self) -> Iterator[ActionValues]:
        for chunk in self.table:
            prediction = self.method.predict(chunk)
            yield ActionValues(chunk.data, prediction.values, prediction.next_values, prediction.greedy)

    def extend(self, batch: Transitions) -> None:
        self.table.room = room_for(self.batches)
        self.table.extend(self.method.checked_batches(batch))

    def resampler(self, policy: Policy, segment: Tensor, generator: torch.Generator) -> Resampler:
        if self.method.doubled:
            raise ValueError("A bootstrap over trajectories would split doubled samples. Use LSTD.")
        return super().resampler(policy, segment, generator)

    def _learn(self, target: Target) -> Diagnostics:
        return self.method.relearn(self.table, target)
