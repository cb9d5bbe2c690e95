"""Linear methods that learn from all of the data at once."""

import math
from collections.abc import Iterator
from typing import Any

import psutil
from torch import Tensor

from torchvfa.data import Batches, Data, Policy, Transitions
from torchvfa.functional import td_errors
from torchvfa.methods.base import Diagnostics
from torchvfa.methods.iteration.refit import Refit
from torchvfa.methods.linear.base import LinearMethod
from torchvfa.methods.linear.shares import SharedTable
from torchvfa.methods.linear.table import Chunk, FeatureTable, Prediction
from torchvfa.methods.targets import Backup, taken

Target = Policy | Tensor | None  # weights stand for the policy that is greedy in them

_STREAM_ROOM = 2**25


class BatchMethod(LinearMethod):
    """A linear method that reads its data as a `FeatureTable`, which policy iteration then builds only once.

    A subclass writes `_learn`.

    Attributes:
        additive: Whether it learns from sums over the rows, so that processes can share the data out.
    """

    lam = 0.0
    additive = False
    table_type = FeatureTable

    def refit(self, data: Data) -> Refit:
        """What policy iteration calls in place of ``fit``."""
        return TableRefit(self, data)

    def _learn(self, table: FeatureTable, target: Target, *, iterating: bool = False) -> Diagnostics:
        """Set the weights from ``table`` alone. When ``iterating`` on policies, the present ones may speed that up."""
        raise NotImplementedError

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        table = self.table_type(self._phi, batches)
        return self._learn(table, self._target(policy, table.k))

    def _target(self, policy: Policy | None, k: int) -> Target:
        """``policy``, or for Q by default the present weights."""
        if policy is not None or self.n_actions is None:
            return policy
        return self._weight_matrix(k)

    def _weight_matrix(self, k: int) -> Tensor:
        """The ``(k, outputs)`` weights, which are zero before the first fit."""
        return self.weights.view(k, -1) if len(self.weights) else self.weights.new_zeros(k, self.n_actions or 1)

    def _backup(self, chunk: Chunk, target: Target) -> Backup:
        return chunk.backup(target, gamma=self.gamma, lam=self.lam, n_actions=self.n_actions)

    def _predict(self, chunk: Chunk) -> Prediction:
        return chunk.predict(self._weight_matrix(chunk.phi.shape[1]))

    def _errors(self, chunk: Chunk, target: Target) -> Tensor:
        data = chunk.data
        if not isinstance(target, Tensor):
            now = self._predict(chunk)
            return self._backup(chunk, target).errors(now.values, now.next_values, data.reward)
        assert data.action is not None
        followed, now = chunk.predict(target).greedy, self._predict(chunk)
        value, next_value = taken(now.values, data.action), taken(now.next_values, followed)
        return td_errors(value, reward=data.reward, discount=data.discount(self.gamma), next_value=next_value)

    def _report(self, table: FeatureTable, target: Target) -> Diagnostics:
        """The usual diagnostics. The Bellman error is that of the rows whose features are at hand."""
        errors = [self._errors(chunk, target) for chunk in table.kept]
        sums = table.gather((sum(float(part @ part) for part in errors), sum(map(len, errors))))
        squares, rows = map(sum, zip(*sums, strict=True))
        return {
            "value/bellman_error": math.sqrt(squares / rows),
            "basis/n_active": int(self.weights.view(table.k, -1).any(1).sum()),
        }


def room_for(batches: Batches) -> float:
    """How many numbers of features to keep between passes: a quarter of the memory, or 270 MB for a stream."""
    return psutil.virtual_memory().total / 8 / 4 if isinstance(batches._source, list | tuple) else _STREAM_ROOM


class TableRefit(Refit):
    """Keeps the features between fits."""

    method: BatchMethod

    def __init__(self, method: BatchMethod, data: Data) -> None:
        super().__init__(method, data)
        self.table = method.table_type(method._phi, self.batches)
        if method.n_actions:  # state values of fixed data take a single pass
            self.table.room = room_for(self.batches)

    def extend(self, batch: Transitions) -> None:
        self.table.room = room_for(self.batches)
        self.table.extend(self.method._batches(batch))

    def share_out(self) -> None:
        if self.method.additive:
            self.table = SharedTable(self.method._phi, self.batches, room=self.table.room)
            self.table.whole_trajectories = self.method.lam > 0

    def gather(self, value: Any) -> list[Any]:
        return self.table.gather(value)

    def fit(self) -> Diagnostics:
        method = self.method
        with method._all_or_nothing():
            method._draws = 0
            return method._learn(self.table, method._target(None, self.table.k), iterating=True)

    def values(self) -> Iterator[tuple[Transitions, Tensor, Tensor, Tensor]]:
        for chunk in self.table:
            prediction = self.method._predict(chunk)
            yield chunk.data, prediction.values, prediction.next_values, prediction.greedy

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self.table.derived.items() if name == "evaluated"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table.derived.update({name: value.to(self.method.device) for name, value in state.items()})
