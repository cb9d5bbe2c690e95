"""Transitions in the form that kernel methods use: from one point to another, under the policy being evaluated.

A *point* is a state followed by a weight for each action. It stands for that weighted sum of the state's action values.
So a point can be a state and an action, an expectation over a policy's actions, or, with zero weights, a terminal
state. V is treated as Q with a single action.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.data.sampling import reservoir_sample, spread_rows
from torchvfa.functional import discounted_sums
from torchvfa.methods.core import Backup


@dataclass(frozen=True)
class Steps:
    """``n`` transitions between points, in one table so that they are sliced, joined and saved as one tensor.

    Attributes:
        table: Each row holds the point, the next point, the reward, and whether the episode goes on.
        state_size: d.
    """

    table: Tensor
    state_size: int

    @classmethod
    def of(cls, data: Transitions, backup: Backup) -> Self:
        """The transitions, each scaled by the root of its importance ratio. Those with a ratio of zero are left out."""
        scale = backup.ratio.sqrt()[:, None]
        weights = scale * torch.nn.functional.one_hot(backup.action, backup.next_probs.shape[1])
        next_probs = scale * backup.next_probs * ~data.terminated[:, None]
        goes_on = data.continues
        goes_on[-1] = ~(data.terminated[-1] | data.truncated[-1])
        columns = [data.state, weights, data.next_state, next_probs, scale * data.reward[:, None], goes_on[:, None]]
        table = torch.cat([column.double() for column in columns], 1)
        return cls(table if backup.ratio.all() else table[backup.ratio > 0], data.state.shape[1])

    @classmethod
    def cat(cls, parts: Iterable["Steps"]) -> Self:
        parts = list(parts)
        return cls(torch.cat([part.table for part in parts]), parts[0].state_size)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.table[rows], self.state_size)

    @property
    def point(self) -> Tensor:
        return self.table[:, : self.table.shape[1] // 2 - 1]

    @property
    def next_point(self) -> Tensor:
        return self.table[:, self.table.shape[1] // 2 - 1 : -2]

    @property
    def reward(self) -> Tensor:
        return self.table[:, -2]

    @property
    def state(self) -> Tensor:
        return self.table[:, : self.state_size]

    @property
    def n_outputs(self) -> int:
        return self.point.shape[1] - self.state_size

    @property
    def action(self) -> Tensor:
        return self.point[:, self.state_size :].argmax(1)

    @property
    def alive(self) -> Tensor:
        """Whether each next point is non-terminal."""
        return self.next_point[:, self.state_size :].any(1)

    @property
    def goes_on(self) -> Tensor:
        """Whether each transition is neither terminated nor truncated."""
        return self.table[:, -1].bool()

    @property
    def continues(self) -> Tensor:
        """Whether the next transition starts at each next point. It does not where its action leaves the policy."""
        joined = self.goes_on & (self.next_point == self.point.roll(-1, 0)).all(1)
        joined[-1:] = False
        return joined

    def returns(self, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
        """For each transition: the return to the end of its trajectory, that end's index, and the discount there."""
        continues = self.continues
        last = (~continues).nonzero()[:, 0]
        last = last[torch.searchsorted(last, torch.arange(len(self), device=last.device))]
        remaining = last - torch.arange(len(self), device=last.device) + 1
        discount = self.alive[last] * gamma ** remaining.double()
        return discounted_sums(self.reward, gamma * continues.double()), last, discount

    def to_ends(self, gamma: float) -> Self:
        """A transition from each point to the end of its trajectory, with the discount in the next point's weights."""
        returns, last, reach = self.returns(gamma)
        rows = type(self)(self.table.clone(), self.state_size)
        rows.next_point.copy_(self.next_point[last])
        rows.next_point[:, self.state_size :] *= reach[:, None]
        rows.reward.copy_(returns)
        return rows

    def centered(self, mean: Tensor, gamma: float) -> Self:
        """The same transitions, with rewards under which every value is lower by ``mean``."""
        if not mean:
            return self
        rows = type(self)(self.table.clone(), self.state_size)
        rows.reward.sub_(mean * self.response(gamma))
        return rows

    def response(self, gamma: float) -> Tensor:
        """The rewards under which every value would be 1."""
        return (self.point - gamma * self.next_point)[:, self.state_size :].sum(1)

    def never_ends(self, gamma: float) -> bool:
        """Whether the task is discounted and continuing, so that its values can share a large constant."""
        return gamma < 1 and bool(self.alive.all())

    def thinned(self, size: int) -> Self:
        """At most ``size`` of the transitions, spread over the data."""
        return self[spread_rows(len(self), size, self.table.device)]


def state_points(state: Tensor) -> Tensor:
    """``(n, d)`` states as points with a single action."""
    return torch.nn.functional.pad(state.double(), (0, 1), value=1.0)


def regroup(stream: Iterable[Steps], size: int) -> Iterator[Steps]:
    """The same transitions, in chunks of ``size``."""
    waiting: list[Steps] = []
    count = 0
    for steps in stream:
        waiting, count = [*waiting, steps], count + len(steps)
        if count >= size:
            joined, count = Steps.cat(waiting) if len(waiting) > 1 else steps, count % size
            yield from (joined[start : start + size] for start in range(0, len(joined) - count, size))
            waiting = [joined[len(joined) - count :]]
    if count:
        yield Steps.cat(waiting)


def survey(stream: Iterable[Steps], size: int, generator: torch.Generator) -> tuple[int, Steps]:
    """The number of transitions, and a uniform sample of up to ``size`` of them, in their order."""
    chunks = regroup(stream, 8 * size)
    if (first := next(chunks, None)) is None:
        raise ValueError("data holds no action that policy would take, so the policy cannot be evaluated.")
    sample, count = reservoir_sample(itertools.chain([first], chunks), size, generator, Steps.cat)
    return count, sample
