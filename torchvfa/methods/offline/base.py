"""The base class of the agents that improve safely on logs, and their policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.data.masks import as_mask, check_some_legal
from torchvfa.functional import greedy_actions
from torchvfa.methods.base import CHUNK_ROWS, GreedyPolicy, Method


class CautiousMethod(Method, abstract=True):
    """A control method that, on fixed data, departs from the logged policy only where the data support that.

    Its policy takes the action with the highest score, which is Q minus a penalty for rarely logged actions.

    Attributes:
        cautious: Whether the method is cautious on fixed data.
        in_environment: True within `without_caution`.
    """

    cautious: bool
    in_environment = False

    @property
    def holds_back(self) -> bool:
        """Whether the current policy came from a cautious fit, so that it may not be greedy with respect to Q."""
        raise NotImplementedError

    @property
    def policy(self) -> GreedyPolicy:
        return CautiousPolicy(self)

    def scores(self, state: Tensor, mask: Tensor | None = None) -> Tensor:
        """The ``(n, n_actions)`` scores that the policy maximises, at validated ``(n, d)`` float64 states."""
        raise NotImplementedError

    def learned_from(self, data: Transitions) -> tuple[Tensor, int]:
        """Which transitions of ``data`` the method has learned from, and how many it has learned from in all."""
        raise NotImplementedError

    def _may_hold_back(self, policy: Any) -> bool:
        return self.cautious and policy is None and not self.in_environment

    def _cautious_choice(self, state: np.ndarray, mask: np.ndarray | None) -> int:
        return int(self.policy(state[None], None if mask is None else mask[None]))


class CautiousPolicy(GreedyPolicy):
    """The policy that takes the legal action with the highest score."""

    method: CautiousMethod

    @torch.no_grad()
    def __call__(self, state: Any, action_mask: Any = None) -> Tensor:
        method = self.method
        if not method.holds_back:
            return super().__call__(state, action_mask)
        states = method.bound_spaces.as_states(state)
        chunks = states.reshape(-1, states.shape[-1]).to(method.device).split(CHUNK_ROWS)
        masks: Any = [None] * len(chunks)
        if action_mask is not None:
            mask = as_mask("action_mask", action_mask, (*states.shape[:-1], method.n_actions), method.device)
            masks = check_some_legal("action_mask", mask).reshape(-1, mask.shape[-1]).split(CHUNK_ROWS)
        actions = [greedy_actions(method.scores(chunk, mask), mask) for chunk, mask in zip(chunks, masks, strict=True)]
        return torch.cat(actions).view(states.shape[:-1]).to(states.device)


@contextmanager
def without_caution(method: Method) -> Iterator[None]:
    """Turn caution off for a block. Use it when learning in an environment, where trying a mistake corrects it."""
    if not isinstance(method, CautiousMethod):
        yield
        return
    before, method.in_environment = method.in_environment, True
    try:
        yield
    finally:
        method.in_environment = before
