"""Gaussian-process SARSA (Engel, Mannor & Meir, 2005)."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torchvfa.data import Batches, MaskedPolicy, Policy, Spaces, Transitions
from torchvfa.data.sampling import spread_sample
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.kernel.base import EXACT_ROWS
from torchvfa.methods.kernel.gptd import GPTD
from torchvfa.methods.kernel.steps import Steps
from torchvfa.nn.interpolators import NearestNeighbor


class GPSARSA(GPTD):
    """`GPTD` on Q, which bootstraps from the action that the data took next. In a training loop, that is SARSA.

    Where the data have no next action, as at a time limit, ``fit`` uses the actions logged in the nearest state, and
    ``update`` the greedy action. The arguments are those of `GPTD`, and ``n_actions`` is inferred by default.
    """

    controls = True

    _logged: Policy | None = None  # set while a fit lasts

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def target_policy(self, policy: Policy | None) -> Policy | None:
        return policy

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        if policy is None:
            self._logged = _LoggedPolicy(spread_sample(batches, EXACT_ROWS), len(self._actions()))
        diagnostics = super()._fit(batches, policy)
        self._logged = None
        return diagnostics

    def _stream(self, batches: Iterable[Transitions], policy: Policy | None) -> Iterator[Steps]:
        """The last transition of a batch takes its next action from the following batch."""
        for batch, following in itertools.pairwise(itertools.chain(batches, [None])):
            assert batch is not None
            rows = batch if following is None else Transitions.cat([batch, following[:1]], renumber=False)
            yield self._steps(rows, policy)[: len(batch)]

    def _steps(self, data: Transitions, policy: Policy | None) -> Steps:
        if policy is not None:
            return super()._steps(data, policy)
        assert self.n_actions is not None
        at_cuts = self._logged or (self.policy if len(self.weights) else _LoggedPolicy(data, self.n_actions))
        return Steps.of(data, Backup.sarsa(data, at_cuts, gamma=self.gamma, n_actions=self.n_actions))


class _LoggedPolicy(MaskedPolicy):
    """Takes each legal action as often as the data do in the nearest logged state."""

    def __init__(self, data: Transitions, n_actions: int) -> None:
        assert data.action is not None
        self._cells = NearestNeighbor(data.state).to(data.state.device)
        pairs = self._cell(data.state) * n_actions + data.action
        self._counts = pairs.bincount(minlength=len(self._cells.basis) * n_actions).view(-1, n_actions).double()

    def __call__(self, state: Tensor, action_mask: Tensor | None = None) -> Tensor:
        counts = self._counts[self._cell(state)]
        if action_mask is not None:
            counts = torch.where((counts * action_mask).any(1, keepdim=True), counts * action_mask, action_mask)
        return counts / counts.sum(1, keepdim=True)

    def _cell(self, state: Tensor) -> Tensor:
        return self._cells.stencil(state.double()).index[:, 0]
