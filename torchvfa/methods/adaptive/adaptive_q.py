"""The default agent."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Batches, Exploration, Policy, Spaces, Transitions
from torchvfa.data.replay import random_stretches
from torchvfa.functional import best_actions, taken
from torchvfa.methods.adaptive.network_q import NetworkQ
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.offline.base import CautiousMethod
from torchvfa.methods.offline.caution import Caution
from torchvfa.methods.offline.recognition import shared_rows
from torchvfa.methods.offline.simulator import Rollouts, Simulator
from torchvfa.methods.offline.trial import Trial
from torchvfa.methods.tabular import TabularQ

_REPAIRS = 4  # most faults go with the first; each costs about a third of the fit
_LOGGED_PER_SIMULATED, _FEWEST_SIMULATED = 4, 3000  # transitions that a repair adds
_STRETCH = 25  # consecutive simulated transitions: a few times the length of a trace
_FINAL_ROUNDS = 2  # after a change of policy or of simulated data, when the units are already in place


class AdaptiveQ(CautiousMethod, NetworkQ):
    """Batch Q iteration on a Gaussian network that sizes and shapes itself. It needs no features and no tuning.

    It is `NetworkQ`, whose arguments it takes, with two additions.

    On fixed data it is cautious. It keeps to the actions that the data support, and takes a rare one only where that is
    better by a standard error. It then tests its policy in a model learned from the data, and falls back on behaviour
    cloning if that does better.

    With Discrete observations it uses a `TabularQ`, because no such state says anything about another. Only ``gamma``
    and ``cautious`` then apply.
    """

    caution: Caution
    _simulated: tuple[Transitions, ...] = ()  # learned from beside the replay buffer, during a cautious fit only

    @property
    def _is_tabular(self) -> bool:
        return self.spaces is not None and self.spaces.one_hot

    @property
    def holds_back(self) -> bool:
        if self.spaces is None:
            return False
        return self.table.holds_back if self._is_tabular else self.caution.noise.numel() > 0

    @property
    def exploration(self) -> Exploration:  # type: ignore[override]
        return self.table.exploration if self._is_tabular else super().exploration

    @property
    def exploring_policy(self) -> Policy:
        if self._is_tabular:
            return self.table.exploring_policy
        return self.policy if self.holds_back else super().exploring_policy

    @property
    def n_active(self) -> int:
        return self.table.n_active if self._is_tabular else super().n_active

    def choose(self, state: np.ndarray, mask: np.ndarray | None = None) -> int:
        if self._is_tabular:
            return self.table.choose(state, mask)
        return self._cautious_choice(state, mask) if self.holds_back else super().choose(state, mask)

    def scores(self, state: Tensor, mask: Tensor | None = None) -> Tensor:
        if self._is_tabular:
            return self.table.scores(state, mask)
        return self._values(state) - self.caution(state, mask) if self.holds_back else self._values(state)

    def learned_from(self, data: Transitions) -> tuple[Tensor, int]:
        if self._is_tabular:
            return self.table.learned_from(data)
        if not len(self.replay_buffer):
            return torch.zeros_like(data.terminated), 0
        return shared_rows(data, self.replay_buffer.read(self.bound_spaces)), len(self.replay_buffer)

    def covers(self, state: Any) -> Tensor:
        """Whether the logs of a cautious fit come near each of ``(..., d)`` states. Elsewhere it extrapolates."""
        if self._is_tabular or not self.holds_back:
            raise RuntimeError("covers needs an agent that learned a network by a cautious fit on logs.")
        return self._at(lambda rows: self.caution.support(rows).counts.any(1), state)

    def units(self) -> tuple[Tensor, Tensor] | None:
        return self.table.units() if self._is_tabular else super().units()

    def histograms(self) -> dict[str, Tensor]:
        return self.table.histograms() if self._is_tabular else super().histograms()

    def _build(self, spaces: Spaces) -> None:
        if spaces.one_hot:
            self.table = TabularQ(gamma=self.gamma).to(self.device)
            self.table.bind(spaces)
        else:
            super()._build(spaces)

    def _reset(self) -> None:
        super()._reset()
        self.caution = Caution().to(self.device)

    def _values(self, state: Tensor) -> Tensor:
        return self.table(state) if self._is_tabular else super()._values(state)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        if self._is_tabular:
            return self._current_table().fit(batches, policy)
        self._remember(batches)
        return self._improve_cautiously() if self._may_hold_back(policy) else self._settle(policy)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        if self._is_tabular:
            return self._current_table().update(data, policy)
        if self.holds_back and self._may_hold_back(policy):
            self.explorer.steps += len(data)
            self.replay_buffer.add(data, limit=self.memory, generator=self._generator())
            return self._improve_cautiously()
        if self.holds_back:
            self.caution = Caution().to(self.device)
        return super()._update(data, policy)

    def _improve_cautiously(self) -> Diagnostics:
        """Find the best supported policy, drop the departures that noise could explain, and test what is left."""
        data, self.caution = super()._replayed(), Caution().to(self.device)
        self.caution.fit(data, self._generator())
        diagnostics = self._settle(None)
        values, next_values = self(data.state), self(data.next_state)
        best = Backup.greedy(self._replayed(), next_values, gamma=self.gamma)
        self.caution.measure(data.state, best.errors(values, next_values, data.reward))
        if (self.policy(data.next_state, data.next_legal) != best.next_probs.argmax(1)).any():
            diagnostics = self._settle(None, _FINAL_ROUNDS)
        try:
            return self._test_and_repair(Simulator(data, self.gamma, self._generator()), diagnostics)
        finally:
            self._simulated = ()

    def _test_and_repair(self, simulator: Simulator, diagnostics: Diagnostics) -> Diagnostics:
        """Run the policy in a model of the task, and learn from those episodes for as long as it fails there.

        Q iteration can overrate a gap in the data, or a loop, with no TD error on the logs to show it, and its policy
        then heads there. The best credible policy is kept. With none, the agent falls back on behaviour cloning.
        """
        cloned, best = simulator.rollouts(self.caution.support.policy.likeliest), None
        for repairs_left in range(_REPAIRS, -1, -1):
            rollouts = simulator.rollouts(self.policy)
            trial = Trial.of(rollouts, cloned, self._policy_values)
            if trial.is_credible and (best is None or trial.gain > best[0]):
                best = trial.gain, copy.deepcopy(self.state_dict()), diagnostics
            if trial.passes or not repairs_left:
                break
            self._add_simulated(rollouts)
            for _ in range(_FINAL_ROUNDS):
                data = self._replayed()
                diagnostics = diagnostics | self._round(data, None, recent=len(data))
        if best is None:
            self.caution.imitate()
            self._add_simulated(cloned)
            return self._settle(None, _FINAL_ROUNDS)
        self.load_state_dict(best[1])
        return best[2]

    def _policy_values(self, state: Tensor, mask: Tensor | None) -> Tensor:
        return taken(self(state), self.policy(state, mask))

    def _add_simulated(self, rollouts: Rollouts) -> None:
        count = max(len(self.replay_buffer) // _LOGGED_PER_SIMULATED, _FEWEST_SIMULATED)
        self._simulated += (rollouts.data[random_stretches(len(rollouts.data), count, self._generator(), _STRETCH)],)

    def _replayed(self) -> Transitions:
        """The transitions to learn from. With caution, their masks allow the policy's action and unpenalised ones."""
        data = super()._replayed()
        if not self.holds_back:
            return data
        data = Transitions.cat([data, *self._simulated]) if self._simulated else data
        masks = {"action_mask": self._allowed(data.state, data.action_mask)}
        masks["next_action_mask"] = self._allowed(data.next_state, data.next_legal)
        unrestricted = data.action_mask is None and all(mask.all() for mask in masks.values())
        return data if unrestricted else Transitions.unchecked(data.columns() | masks, data.spaces)

    def _allowed(self, state: Tensor, mask: Tensor | None) -> Tensor:
        penalty = self.caution(state, mask)
        return (penalty == 0) | best_actions(self(state) - penalty)

    def _current_table(self) -> TabularQ:
        self.table.gamma, self.table.cautious = self.gamma, self.cautious
        self.table.in_environment = self.in_environment
        return self.table
