"""Fitting one method to the same data again and again."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchvfa.data import Data, Transitions
from torchvfa.functional import greedy_actions
from torchvfa.methods.base import Diagnostics, Method


class Refit:
    """A method with its data. A method that can reuse work between fits returns a subclass from ``refit(data)``."""

    def __init__(self, method: Method, data: Data) -> None:
        self.method, self.data = method, data
        self.batches = method._batches(data)

    @staticmethod
    def of(method: Method, data: Data) -> "Refit":
        """The method's own kind of refit if it has one. On an error the method stays as it was."""
        with method._all_or_nothing():
            own = getattr(method, "refit", None)
            return own(data) if own else Refit(method, data)

    def extend(self, batch: Transitions) -> None:
        """Add rows, whose episode ids go on from those before."""
        self.data = Transitions.cat([self.batches.whole(), batch.to(self.method.device)], renumber=False)
        self.batches = self.method._batches(self.data)

    def share_out(self) -> None:
        """Have each process of torch.distributed work on its own share of fixed data, if the method can."""

    def gather(self, value: Any) -> list[Any]:
        """``value`` from each process that works on a share of the data."""
        return [value]

    def fit(self) -> Diagnostics:
        """Do what ``method.fit(data)`` does."""
        return self.method.fit(self.data)

    def values(self) -> Iterator[tuple[Transitions, Tensor, Tensor, Tensor]]:
        """The data in parts, each with Q at its states, and Q and the greedy actions at its successors."""
        for batch in self.batches:
            next_values = self.method(batch.next_state)
            yield batch, self.method(batch.state), next_values, greedy_actions(next_values)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, beside the method and the data, to repeat this one's fits to the last bit."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict`."""
