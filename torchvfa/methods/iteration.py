"""Policy iteration: evaluate the greedy policy until it stops changing or enters a cycle."""

import copy
import hashlib
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Data, Transitions
from torchvfa.data.policies import UniformPolicy
from torchvfa.data.states import row_hashes
from torchvfa.functional import Bounds, return_bounds, taken, td_errors
from torchvfa.functional.actions import narrow
from torchvfa.inputs import check_count
from torchvfa.methods.base import Method
from torchvfa.methods.core import Diagnostics, DivergenceError
from torchvfa.methods.core.diagnostics import CONVERGED, warn_unless_converged
from torchvfa.methods.linear import FittedQ, LinearMethod
from torchvfa.methods.linear.contraction import PRIOR_ROWS
from torchvfa.solvers import SolverError

MAX_ITERATIONS = 30  # LSPI converges in about ten, where it converges at all
_NEAR_TIES = 0.01  # a cycle has converged if the actions that change hold under this share of the total action gap
_OVERSHOOT = 0.25  # smooth features overshoot the bounds on returns by less than this share of the values' range
_SLACK = 0.01  # and by this share of their size, which matters for values that are nearly constant
_GUIDE_SWEEPS = 256  # of value iteration in a restart. With 64 or 128, more corridors of 30 to 60 cells failed
_PATIENCE = MAX_ITERATIONS // 2  # a run that is still suspect by then restarts, while it has iterations left
_MOST_GUIDED = 1000  # the most weights for a restart: value iteration regresses on all of them, even for sparse methods


def policy_iteration(method: Method, data: Data, *, max_iterations: int = MAX_ITERATIONS) -> list[Diagnostics]:
    """Improve a Q method in place, starting from its current greedy policy. With `LSTD` this is LSPI.

    A method with no values yet starts by evaluating the uniform policy. A control method needs only one fit.

    | The iteration ends when | It keeps |
    |---|---|
    | No successor's greedy action changes | That fixed point |
    | A policy recurs | The member of the cycle with the least ``value/optimality_error`` |
    | It reaches ``max_iterations`` | The iterate with the least such error in the second half of the run |

    A linear method restarts once, from value iteration, after a cycle, after values outside the bounds that the rewards
    allow, or if it depends on the largest stabilising ridge. There is a `ConvergenceWarning` unless the run ends with
    values within those bounds, at a fixed point or in a cycle among nearly tied actions.

    Returns:
        Each iteration's diagnostics, with ``policy/changes`` (how many successors got a new greedy action),
            ``policy/converged``, ``policy/cycle_length`` and ``value/optimality_error`` (the RMS of r + γ·max Q′ − Q).
            The last also has ``value/out_of_bounds``.
    """
    iteration = Iteration(method, data, max_iterations=max_iterations)
    if method.n_actions is None and not method.controls:
        raise ValueError(
            f"policy_iteration needs action values, and this {type(method).__name__} learns state values. "
            "Pass n_actions= when you build it."
        )
    warn_if_uninformative(iteration.evaluator.batches)
    history = iteration.run()
    warn_unless_converged("Policy iteration", history[-1])
    return history


def warn_if_uninformative(batches: Iterable[Transitions]) -> None:
    """Warn if no transition is terminal and all have the same reward, since all policies then have the same value."""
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


class _RandomPlay(UniformPolicy):
    """The uniform policy over the legal actions that ``(n_actions,)`` flags mark as tried, if there are any."""

    def __init__(self, tried: Tensor) -> None:
        super().__init__(len(tried))
        self.tried = tried

    def __call__(self, state: Tensor, action_mask: Tensor | None = None) -> Tensor:
        allowed = self.tried.to(state.device).expand(len(state), -1)
        return super().__call__(state, allowed if action_mask is None else narrow(action_mask, allowed))


@dataclass
class _Progress:
    """The state of policy iteration that a checkpoint stores."""

    last_step: int
    finished: bool = False
    policies: list[str] = field(default_factory=list)  # a digest of the policy that each step evaluated
    errors: list[float] = field(default_factory=list)
    cycle_length: int = 0
    guided_step: int | None = None  # the step that restarts from value iteration
    best: dict[str, Any] | None = None  # the method's state at the best iterate


class Iteration:
    """Policy iteration one step at a time, for `policy_iteration` and for the Lightning loop.

    A control method or a V method finishes in one step, since another fit would give the same result.
    """

    def __init__(self, method: Method, data: Data, *, max_iterations: int = MAX_ITERATIONS) -> None:
        self.max_iterations = check_count("max_iterations", max_iterations)
        if not isinstance(method, Method):
            raise TypeError(f"method must be a torchvfa method, got {type(method).__name__}.")
        self.method = method
        with method.transaction():
            self.evaluator = method.prepare(data)
        self.restart()

    @property
    def finished(self) -> bool:
        """Whether there is no step left to take."""
        return self._progress.finished

    def restart(self) -> None:
        """Start a new run from the current policy, for instance after a change to the method's options."""
        self._progress = _Progress(self.max_iterations)
        self._actions: Tensor | None = None  # the greedy actions at the successors

    def extend(self, batch: Transitions) -> None:
        """Add transitions, and start a new run from the current policy."""
        self.evaluator.extend(batch)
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
        progress = self._progress
        if self.method.controls or self.method.n_actions is None:
            fitted = self.evaluator.evaluate()
            progress.finished = True
            return fitted
        diagnostics = self._evaluate_new_start()
        before = None
        if diagnostics is None:
            before = self._survey()[0] if self._actions is None else self._actions
            diagnostics = self.evaluator.evaluate()
        self._actions, error = self._survey()
        changed = self._actions >= 0 if before is None else self._actions != before
        changes = sum(self.evaluator.communicator.gather(int(changed.sum())))
        progress.policies.append("" if before is None else self._digest(before))
        progress.errors.append(error)
        if changes:
            self._watch(self._digest(self._actions))
        else:
            progress.finished = True
        diagnostics |= {
            "policy/changes": changes,
            "policy/cycle_length": progress.cycle_length,
            "value/optimality_error": error,
        }
        # A fixed point that needs the largest ridge may repel value iteration, and then its policy is often trapped.
        suspect = diagnostics.get("solver/prior_rows") == PRIOR_ROWS[-1]
        if not progress.finished:
            if suspect and len(progress.errors) >= _PATIENCE and not progress.cycle_length:
                self._plan_guide()
            return diagnostics | {CONVERGED: 0.0}
        settled, plausible = not changes or (progress.cycle_length and self._tied(changed)), self._plausible()
        if suspect or not (settled and plausible):
            self._plan_guide()
        converged = progress.finished and settled and plausible and diagnostics.get(CONVERGED, 1)
        return diagnostics | {CONVERGED: float(converged), "value/out_of_bounds": float(not plausible)}

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which another `Iteration` on the same method and data can resume."""
        progress = {name: copy.copy(value) for name, value in vars(self._progress).items()}
        return {"progress": progress, "evaluator": self.evaluator.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state_dict`."""
        self._progress = _Progress(**state["progress"])
        self.evaluator.load_state_dict(state["evaluator"])

    def _evaluate_new_start(self) -> Diagnostics | None:
        """At the start or the restart, evaluate the initial policy. At any other step, return None."""
        steps = len(self._progress.errors)
        if steps == self._progress.guided_step:
            return self._evaluate_guide()
        return None if steps else self._evaluate_random_play()

    def _evaluate_random_play(self) -> Diagnostics | None:
        """If the values are all zero, evaluate the uniform policy over the data's actions.

        The greedy policy of such values is arbitrary, and may never reach the goal. Its values then say nothing about
        where the goal is, or are infinite. The uniform policy reaches every state that the data do.
        """
        counts, blank = torch.zeros(self.method.n_actions or 1, dtype=torch.int64), True
        for data, values, _, _ in self.evaluator.action_values():
            assert data.action is not None
            if not (blank := not values.any()):
                break
            counts += data.action.bincount(minlength=len(counts)).to(counts.device)
        blanks, all_counts = zip(*self.evaluator.communicator.gather((blank, counts)), strict=True)
        tried = torch.stack(all_counts).any(0)
        try:
            return self.evaluator.evaluate(_RandomPlay(tried)) if all(blanks) else None
        except (DivergenceError, SolverError):  # the greedy policy may still be solvable, with a larger ridge
            return None

    def _plan_guide(self) -> None:
        """Make the next step a restart from `_evaluate_guide`: only once, and only with few enough weights."""
        progress, method = self._progress, self.method
        if progress.guided_step is not None or not 1 < len(progress.errors) < self.max_iterations - 1:
            return
        if isinstance(method, LinearMethod) and method.may_restart and method.weights.numel() <= _MOST_GUIDED:
            progress.guided_step, progress.policies = len(progress.errors), [""] * len(progress.errors)
            progress.finished, progress.cycle_length, progress.last_step = False, 0, self.max_iterations

    def _evaluate_guide(self) -> Diagnostics | None:
        """Evaluate the greedy policy of fitted Q-iteration on the same features, or return None if that diverges.

        One wrong action can trap a policy for ever. The features often cannot represent such a policy's values, so
        policy iteration goes astray. Value iteration never has to represent them.
        """
        method = self.method
        assert isinstance(method, LinearMethod)
        guide = FittedQ(method.features, gamma=method.gamma, n_actions=method.n_actions, max_sweeps=_GUIDE_SWEEPS)
        guide.prior_rows = (0.0,)  # sweeps that diverge without a ridge are no better a guide with one
        try:
            guide.to(method.device).prepare(self.evaluator.batches).evaluate()
        except DivergenceError:
            return None
        return self.evaluator.evaluate(guide.policy)

    def _tied(self, changed: Tensor) -> bool:
        """Whether the greedy actions that ``changed`` were nearly tied with the second best."""
        leads, keys = [], []
        for data, _, next_values, _ in self.evaluator.action_values():
            leads.append(-next_values.topk(2).values.diff()[:, 0] * ~data.terminated)
            keys += self._keys(data)
        lead = _in_order(leads, keys)
        at_stake, total = self._add_up(float(lead[changed].sum()), float(lead.sum()))
        return at_stake <= _NEAR_TIES * total

    def _plausible(self) -> bool:
        """Whether the values of the data's actions are roughly within the bounds that the rewards allow."""
        found = allowed = Bounds()
        for data, values, _, _ in self.evaluator.action_values():
            assert data.action is not None
            found = found.union(Bounds.of(taken(values, data.action)))
            allowed = allowed.union(return_bounds(data.reward, data.discount(self.method.gamma)))
        found, allowed = (reduce(Bounds.union, self.evaluator.communicator.gather(part)) for part in (found, allowed))
        excess = max(found.high - allowed.high, allowed.low - found.low)
        return excess <= _OVERSHOOT * (found.high - found.low) + _SLACK * found.magnitude

    def _watch(self, policy: str) -> None:
        """Detect a cycle or the iteration limit, given the next policy's digest, and choose the iterate to keep."""
        progress = self._progress
        steps, errors = len(progress.errors), progress.errors
        if not progress.cycle_length and policy in progress.policies:
            cycle = errors[progress.policies.index(policy) :]
            progress.cycle_length = len(cycle)
            progress.last_step = steps + (cycle.index(min(cycle)) + 1) % len(cycle)
        if errors[-1] <= min(errors[self.max_iterations // 2 :], default=-math.inf):
            progress.best = copy.deepcopy(self.method.state_dict())
        progress.finished = steps >= min(progress.last_step, self.max_iterations)
        if progress.finished and not (progress.cycle_length and steps == progress.last_step):
            assert progress.best is not None
            self.method.load_state_dict(progress.best)

    def _survey(self) -> tuple[Tensor, float]:
        """The greedy actions at the successors (−1 at terminal ones), and the Bellman optimality error."""
        actions, keys, squares = [], [], 0.0
        for data, values, next_values, greedy in self.evaluator.action_values():
            assert data.action is not None
            value, best = taken(values, data.action), taken(next_values, greedy)
            errors = td_errors(value, reward=data.reward, discount=data.discount(self.method.gamma), next_value=best)
            squares += float(errors @ errors)
            actions.append(greedy.short().masked_fill_(data.terminated, -1))
            keys += self._keys(data)
        squares, n = self._add_up(squares, sum(map(len, actions)))
        return _in_order(actions, keys), math.sqrt(squares / n)

    def _keys(self, data: Transitions) -> list[Tensor]:
        """Sort keys that give the successors a fixed order, if a data loader may shuffle them."""
        return [] if self.evaluator.batches.in_memory else [row_hashes(_situations(data)) * ~data.terminated]

    def _add_up(self, *numbers: float) -> list[float]:
        """Each number's sum over the ranks."""
        return list(map(sum, zip(*self.evaluator.communicator.gather(numbers), strict=True)))

    def _digest(self, actions: Tensor) -> str:
        digest = hashlib.blake2b(actions.numpy().tobytes(), digest_size=16).hexdigest()
        return "".join(self.evaluator.communicator.gather(digest))


def _in_order(parts: list[Tensor], keys: list[Tensor]) -> Tensor:
    """The parts joined on the CPU, and sorted by their keys if they have any. A rank may have no parts."""
    joined = torch.cat(parts) if parts else torch.empty(0, dtype=torch.int16)
    return (joined[torch.cat(keys).argsort()] if keys else joined).cpu()


def _situations(data: Transitions) -> Tensor:
    """Each successor with its action mask, which together determine the greedy action."""
    return data.next_state if data.next_action_mask is None else torch.cat([data.next_state, data.next_action_mask], 1)
