"""True online TD(λ) and SARSA(λ) on fixed features."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces, Transitions
from torchvfa.data.policies import UniformPolicy
from torchvfa.functional.actions import narrow
from torchvfa.methods.core import Backup, Diagnostics, FeatureTable
from torchvfa.methods.core.coverage import tried_actions
from torchvfa.methods.iteration import Iteration
from torchvfa.methods.linear import LSTD
from torchvfa.methods.online.base import OnlineMethod, Step
from torchvfa.nn.features import Features

_RESCALE = 1e4  # the most that the stored trace is scaled by: the weights lose that factor of their precision


class TD(OnlineMethod):
    """True online TD(λ) (van Seijen & Sutton, 2014).

    Args:
        features, gamma, lam, initial_weights, n_actions, model: As for `OnlineMethod`.
        step_size: α. By default it is 0.2 divided by the largest ρ‖φ‖² so far. For V that default decays slowly, so
            that the weights converge. For Q it does not, since the policy keeps changing.
        passes: As for `OnlineMethod`. If ``step_size`` or ``initial_weights`` is given, the default is one.
    """

    def _passes(self) -> int | None:
        return self.passes or (None if self.step_size is None and self.initial_weights is None else 1)

    def _step_size_decay(self, steps_before: Tensor, k: int) -> Tensor | float:
        # At the first step size, a table of k states forgets its initial values in about 5k/(1 − γ) steps. The decay
        # begins after twice that, and any exponent in (0.5, 1] meets the Robbins-Monro conditions.
        return 1.0 if self.n_actions else (1 + steps_before * max(1 - self.gamma, 0.01) / (10 * k)) ** -0.75

    def _sweep(
        self, vectors: Tensor, steps: Iterator[Step], old_values: list[float], carry: float
    ) -> tuple[list[float], list[float]]:
        (weights, trace), outputs, values = vectors, vectors.shape[1], []
        both, weight_rows, trace_rows = vectors.flatten(0, 1).T, weights.unbind(), trace.unbind()
        # The true trace is decay·trace, and the true weights are weights + pending·trace. A step then changes only the
        # taken action's row of each, where it would otherwise rescale the whole trace and add it to the weights.
        lam, decay, pending = self.lam, 1.0, 0.0
        for step in steps:
            now, after = step.pair.mm(both).tolist()
            action, alpha, traced = step.action, step.step_size * step.ratio, now[outputs + step.action]
            value = now[action] + pending * traced
            next_values = [after[other] + pending * after[outputs + other] for other in range(outputs)]
            if step.maximizes:
                next_value = max(itertools.compress(next_values, step.next_probs))
            else:
                next_value = sum(map(float.__mul__, step.next_probs, next_values))
            error = step.reward + step.discount * next_value - value
            if lam:
                drift, decay = value - old_values[action] if carry else 0.0, decay * carry * step.ratio
                entering = alpha * (1 - decay * traced)
                if not 1 / _RESCALE < decay < _RESCALE:
                    weights.add_(trace, alpha=pending)
                    trace.mul_(decay)
                    decay, pending = 1.0, 0.0
                trace_rows[action].add_(step.phi, alpha=entering / decay)
                weight_rows[action].add_(step.phi, alpha=-alpha * drift - pending * entering / decay)
                pending += (error + drift) * decay
            else:
                weight_rows[action].add_(step.phi, alpha=alpha * error)
            old_values, carry = next_values, step.carry
            values.append(value)
        weights.add_(trace, alpha=pending)
        trace.mul_(decay)
        return values, old_values


class SARSA(TD):
    """True online SARSA(λ): `TD` on Q, bootstrapping from the action that was taken next.

    Where the data have no next action, as at a time limit, it bootstraps from the greedy one. Given a policy, it is
    expected SARSA. By default ``fit`` solves for the limit of learning under the greedy policy, by LSPI.

    Args:
        features, gamma, lam, step_size, passes, initial_weights: As for `TD`.
        n_actions: By default, inferred from the data.
    """

    controls = True

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.9,
        step_size: float | None = None,
        passes: int | None = None,
        initial_weights: Any = None,
        n_actions: int | None = None,
    ) -> None:
        super().__init__(
            features,
            gamma=gamma,
            lam=lam,
            step_size=step_size,
            passes=passes,
            initial_weights=initial_weights,
            n_actions=n_actions,
        )

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def target_policy(self, policy: Policy | None) -> Policy | None:
        return policy

    def _backup(self, data: Transitions, table: FeatureTable, policy: Policy | None) -> Backup:
        if policy is not None:
            return super()._backup(data, table, policy)
        assert self.n_actions is not None
        allowed = data.next_legal
        if len(self.gaps):
            tried = torch.cat([tried_actions(chunk.next_phi, self.gaps) for chunk in table])
            allowed = tried if allowed is None else narrow(allowed, tried)
        at_cuts = UniformPolicy(self.n_actions)(data.next_state, allowed)  # the actions that `_maximizes` is over
        return Backup.sarsa(data, at_cuts, gamma=self.gamma, lam=self.lam, n_actions=self.n_actions)

    def _solve(self, limit: LSTD, batches: Batches, policy: Policy | None) -> Diagnostics:
        if policy is not None:
            return super()._solve(limit, batches, policy)
        limit.lam = 0.0  # traces would make the answer depend on the order of the data, and each iteration slow
        return Iteration(limit, batches).run()[-1]

    def _maximizes(self, data: Transitions, policy: Policy | None) -> Tensor:
        return ~data.continues & (policy is None)
