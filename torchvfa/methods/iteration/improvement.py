"""Policy iteration: evaluate the greedy policy until it stops changing or comes round again."""

import copy
import hashlib
import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Data, Transitions
from torchvfa.inputs import check_count
from torchvfa.methods.base import Diagnostics, Method
from torchvfa.methods.iteration.refit import Refit
from torchvfa.methods.targets import taken

MAX_ITERATIONS = 30


def policy_iteration(method: Method, data: Data, *, max_iterations: int = MAX_ITERATIONS) -> list[Diagnostics]:
    """Improve a Q method in place, starting from its present greedy policy. With `LSTD` this is LSPI.

    It ends in one of three ways. If no successor's greedy action changes, it keeps that fixed point. If a policy comes
    round again, it goes on to the member of the cycle with the least ``value/optimality_error``. At ``max_iterations``
    it goes back to the least such error in the later half of the run. A control method needs a single fit.

    Returns:
        Each iteration's diagnostics, with ``policy/changes`` (how many successors got a new greedy action),
        ``policy/converged``, ``policy/cycle_length`` and ``value/optimality_error`` (the RMS of r + γ·max Q′ − Q).
    """
    iteration = Iteration(method, data, max_iterations=max_iterations)
    if method.n_actions is None and not method.controls:
        raise ValueError(
            f"policy_iteration needs action values, and this {type(method).__name__} learns state values. "
            "Pass n_actions= when you build it."
        )
    warn_if_uninformative(iteration.refit.batches)
    return iteration.run()


def warn_if_uninformative(batches: Iterable[Transitions]) -> None:
    """Warn if no row is terminal and all have one reward."""
    reward = None
    for batch in batches:
        reward = batch.reward[0] if reward is None else reward
        if batch.terminated.any() or (batch.reward != reward).any():
            return
    warnings.warn(
        "The data hold no terminal state and every reward is the same, so all policies look equally good. "
        "Gather data that reach the goal, for instance with Exploration(1.0, max_hold=100).",
        stacklevel=3,
    )


class Iteration:
    """Policy iteration one step at a time, for `policy_iteration` and for the Lightning loop.

    A control method or a V method is finished after one step, since another fit would give the same.
    """

    def __init__(self, method: Method, data: Data, *, max_iterations: int = MAX_ITERATIONS) -> None:
        self.max_iterations = check_count("max_iterations", max_iterations)
        if not isinstance(method, Method):
            raise TypeError(f"method must be a torchvfa method, got {type(method).__name__}.")
        self.method, self.refit = method, Refit.of(method, data)
        self._ordered = isinstance(data, Transitions | list | tuple)
        self.restart()

    def restart(self) -> None:
        """Iterate afresh from the present policy, as after a change to the method's options."""
        self.finished = False
        self._actions: Tensor | None = None  # greedy at the successors
        self._policies: list[str] = []  # a digest of the policy that each step evaluated
        self._errors: list[float] = []
        self._cycle_length = 0
        self._last_step = self.max_iterations
        self._best: dict[str, Any] | None = None

    def extend(self, batch: Transitions) -> None:
        """Add rows, and iterate afresh from the present policy."""
        self.refit.extend(batch)
        self.restart()

    def run(self) -> list[Diagnostics]:
        """Step to the end, and return each step's diagnostics."""
        history = []
        while not self.finished:
            history.append(self.step())
        return history

    @torch.no_grad()
    def step(self) -> Diagnostics:
        """Evaluate the greedy policy once."""
        if self.method.controls or self.method.n_actions is None:
            diagnostics, self.finished = self.refit.fit(), True
            return diagnostics
        before = self._survey()[0] if self._actions is None else self._actions
        diagnostics = self.refit.fit()
        self._actions, error = self._survey()
        changes = sum(self.refit.gather(int((self._actions != before).sum())))
        self._policies.append(self._digest(before))
        self._errors.append(error)
        if changes:
            self._watch(self._digest(self._actions))
        else:
            self.finished = True
        return diagnostics | {
            "policy/changes": changes,
            "policy/converged": float(not changes),
            "policy/cycle_length": self._cycle_length,
            "value/optimality_error": error,
        }

    def state_dict(self) -> dict[str, Any]:
        """Plain data with which another iteration on the same method and data carries on from here."""
        return {name: copy.copy(getattr(self, name)) for name in _PROGRESS} | {"refit": self.refit.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict`."""
        for name in _PROGRESS:
            setattr(self, name, state[name])
        self.refit.load_state_dict(state["refit"])

    def _watch(self, policy: str) -> None:
        """Decide, given the next policy to evaluate, whether to end and with which iterate."""
        steps, errors = len(self._errors), self._errors
        if not self._cycle_length and policy in self._policies:
            cycle = errors[self._policies.index(policy) :]
            self._cycle_length = len(cycle)
            self._last_step = steps + (cycle.index(min(cycle)) + 1) % len(cycle)
        if errors[-1] <= min(errors[self.max_iterations // 2 :], default=-math.inf):
            self._best = copy.deepcopy(self.method.state_dict())
        self.finished = steps >= min(self._last_step, self.max_iterations)
        if self.finished and not (self._cycle_length and steps == self._last_step):
            assert self._best is not None
            self.method.load_state_dict(self._best)

    def _survey(self) -> tuple[Tensor, float]:
        """The greedy actions at the successors, zero at terminal ones, and the error in the optimality equation."""
        actions, keys, squares, n = [torch.empty(0, dtype=torch.int16, device=self.method.device)], [], 0.0, 0
        for data, values, next_values, greedy in self.refit.values():
            assert data.action is not None
            best, live = taken(next_values, greedy), ~data.terminated
            errors = data.reward + data.discount(self.method.gamma) * best - taken(values, data.action)
            squares, n = squares + float(errors @ errors), n + len(data)
            actions.append(greedy.short() * live)
            if not self._ordered:  # a loader may shuffle
                keys.append(_row_keys(data.next_state) * live)
        greedy = torch.cat(actions)
        squares, n = map(sum, zip(*self.refit.gather((squares, n)), strict=True))
        return (greedy[torch.cat(keys).argsort()] if keys else greedy).cpu(), math.sqrt(squares / n)

    def _digest(self, actions: Tensor) -> str:
        return "".join(self.refit.gather(hashlib.blake2b(actions.numpy().tobytes(), digest_size=16).hexdigest()))


_PROGRESS = ("finished", "_policies", "_errors", "_cycle_length", "_last_step", "_best")


def _row_keys(state: Tensor) -> Tensor:
    """A 64-bit hash of each row."""
    bits = state.double().contiguous().view(torch.int64)
    odd = 2 * torch.randint(2**62, state.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu") + 1
    return ((bits ^ (bits >> 32)) * odd.to(state.device)).sum(1)
