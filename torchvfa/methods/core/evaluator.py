"""`Evaluator`: the protocol with which policy iteration and the bootstrap refit one method on the same data."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchvfa.data import Data, Policy, Transitions
from torchvfa.distributed import ALONE
from torchvfa.functional import greedy_actions
from torchvfa.methods.core.diagnostics import Diagnostics

if TYPE_CHECKING:
    from torchvfa.methods.base import Method


class ActionValues(NamedTuple):
    """A batch of transitions, with Q at their states and successors, and the greedy action at each successor."""

    data: Transitions
    values: Tensor
    next_values: Tensor
    greedy: Tensor


class Resampler(NamedTuple):
    """What a bootstrap needs: the groups of transitions to resample, and a way to refit on each sample.

    Attributes:
        group: ``(n,)``, each transition's group.
        refits: Takes an iterator of ``(groups,)`` counts, which say how often each group occurs in a sample. It yields
            each back once the method is fitted to that sample.
    """

    group: Tensor
    refits: Callable[[Iterator[Tensor]], Iterator[Tensor]]


class Evaluator:
    """A method together with its data, as ``method.prepare(data)`` returns it.

    This base class calls ``fit`` for each policy. A method that can reuse work between fits returns a subclass.

    Attributes:
        batches: The checked data.
        communicator: The ranks among which `action_values` divides the transitions.
    """

    communicator = ALONE

    def __init__(self, method: "Method", data: Data) -> None:
        self.method, self.data = method, data
        self.batches = method.checked_batches(data)

    def evaluate(self, policy: Policy | None = None) -> Diagnostics:
        """Fit the method to ``policy``, whose default is that of ``fit``. An error leaves the method unchanged."""
        return self.method.fit(self.data, policy)

    def action_values(self) -> Iterator[ActionValues]:
        """The method's current values on the data, a batch at a time."""
        for batch in self.batches:
            next_values = self.method(batch.next_state)
            yield ActionValues(
                batch, self.method(batch.state), next_values, greedy_actions(next_values, batch.next_legal)
            )

    def extend(self, batch: Transitions) -> None:
        """Add transitions. Their episode ids must continue the numbering of the earlier ones."""
        self.data = Transitions.cat([self.batches.whole(), batch.to(self.method.device)], renumber=False)
        self.batches = self.method.checked_batches(self.data)

    def resampler(self, policy: Policy, segment: Tensor, generator: torch.Generator) -> Resampler:
        """A `Resampler` that evaluates ``policy`` on bootstrap samples of the ``(n,)`` trajectory segments."""
        data = self.batches.whole()

        def refits(draws: Iterator[Tensor]) -> Iterator[Tensor]:
            for counts in draws:
                copies = [data[counts[segment] > layer] for layer in range(int(counts.max()))]
                self.method.fit(Transitions.cat(copies, renumber=False), policy)  # copies share an id, and so a fold
                yield counts

        return Resampler(segment, refits)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, besides the method and the data, to reproduce this one's fits exactly."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state_dict`."""
