"""Directed exploration in a finite model."""

import math
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import MaskedPolicy
from torchvfa.functional import best_actions, state_values
from torchvfa.methods.core import fixed_point
from torchvfa.methods.tabular.model import EmpiricalModel

_PATIENCE, _WORTH_A_DETOUR = 0.97, 0.3  # so a detour to a seldom tried action takes 40 steps at most
_SELDOM = 0.3  # of the root of the mean count; tuned on the 8 × 8 frozen lake
_STANDARD_ERRORS = 2.0  # the usual 95% upper bound
_MAX_BACKUPS = 3000  # far beyond the longest detour


class DirectedPolicy(MaskedPolicy):
    """Heads for an untried action, else for a nearby one that was seldom tried, else takes the best upper bound.

    An action was seldom tried if its count is below a share of the square root of the mean count. So every count
    grows without limit, but detours become rarer. The policy also counts its own choices between updates, so that it
    does not repeat one untried action.

    Args:
        model, q: The model so far, and its ``(states, n_actions)`` values.
        legal: The actions that are known to be legal in each state.
        key: From a flat state to its index, or to some other hashable value if it is new.
    """

    def __init__(self, model: EmpiricalModel, q: Tensor, legal: Tensor, key: Callable[[np.ndarray], Hashable]) -> None:
        usual = float(model.tries.sum()) / max(int(model.tries.count_nonzero()), 1)
        untried = legal & (model.tries == 0)
        seldom = legal & (model.tries < max(_SELDOM * math.sqrt(usual), 1))
        variance = model.mean(model.errors(q).square()).sum(1, keepdim=True) / legal.sum(1, keepdim=True)
        ucb = q + _STANDARD_ERRORS * (variance / model.tries.clamp_min(1)).sqrt()
        for targets, patience in (seldom, _PATIENCE), (untried, 1 - 1 / len(q)):
            reach = _reach_probability(model, targets, patience)
            ucb = reach.where(state_values(reach)[:, None] > _WORTH_A_DETOUR, ucb)
        candidates = best_actions(ucb, legal) | seldom.any(1, keepdim=True)
        self._tries: dict[Hashable, list[float]] = dict(enumerate(model.tries.where(candidates, torch.inf).tolist()))
        self._ucb, self._key = ucb, key

    def __call__(self, state: Tensor, action_mask: Tensor | None = None) -> list[int]:
        masks = [None] * len(state) if action_mask is None else action_mask.numpy(force=True)
        return [self.choose(*each) for each in zip(state.numpy(force=True), masks, strict=True)]

    def choose(self, state: np.ndarray, action_mask: np.ndarray | None = None) -> int:
        key = self._key(state)
        tries = self._tries.setdefault(key, [0.0] * self._ucb.shape[1])
        legal = range(len(tries)) if action_mask is None else action_mask.nonzero()[0].tolist()
        action = min(legal, key=tries.__getitem__)
        if tries[action] == math.inf:  # the state offers fewer actions than it has before
            return max(legal, key=lambda action: float(self._ucb[key, action]))
        tries[action] += 1
        return action


def _reach_probability(model: EmpiricalModel, targets: Tensor, patience: float) -> Tensor:
    """``(states, n_actions)``: the best chance of reaching one of ``targets``, times ``patience`` for each step."""

    def backup(reach: Tensor) -> Tensor:
        return model.mean(patience * model.goes_on * model.next_values(reach)).masked_fill_(targets, 1)

    return fixed_point(backup, targets.double(), tolerance=1e-3, max_steps=_MAX_BACKUPS, cycle=10).values
