"""Finite Markov decision processes, whose values are known exactly."""

import math
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from torchvfa.data.policies import action_probabilities
from torchvfa.data.spaces import Spaces
from torchvfa.data.transitions import Transitions
from torchvfa.inputs import as_flags, as_tensor, as_vector, check_entries, check_finite, check_number

MAX_EXACT_ROWS = 10_000_000


class FiniteModel:
    """A Markov decision process with ``S`` states and ``A`` actions. State i is observed as ``[i]``.

    In its methods, ``policy`` may be a function of a batch of states, a table of ``(S,)`` actions or of ``(S, A)``
    probabilities, or None for uniformly random actions.

    Args:
        transition: ``(S, A, S)`` probabilities, or ``(S, S)`` for a chain with one action.
        reward: ``(S,)`` for leaving a state, ``(S, A)``, or ``(S, A, S)``.
        terminal: ``(S,)`` flags. Entering such a state ends the episode, and its value is zero.
        start: ``(S,)`` probabilities. By default, uniform over the states that are not terminal.

    Attributes:
        states: ``(S, 1)``, every state as a method takes it.
    """

    def __init__(self, transition: Any, reward: Any, *, terminal: Any = None, start: Any = None) -> None:
        transition = as_tensor("transition", transition, dtype=torch.float64).to_dense()
        found, device = tuple(transition.shape), transition.device
        transition = transition[:, None] if transition.ndim == 2 else transition
        if transition.ndim != 3 or len(transition) != transition.shape[2] or not transition.numel():
            raise ValueError(f"transition must have shape (S, A, S) or (S, S), got {found}.")
        self.n_states, self.n_actions = size, _ = transition.shape[:2]
        self.states = torch.arange(size, dtype=torch.float64, device=device)[:, None]
        self.terminal = as_flags("terminal", [0] * size if terminal is None else terminal, length=size, device=device)
        if self.terminal.all():
            raise ValueError("terminal must leave at least one state that is not terminal.")
        stay = torch.eye(size, dtype=torch.float64, device=device)[:, None]
        self.transition = _probabilities("transition", torch.where(self.terminal[:, None, None], stay, transition))
        reward = check_finite("reward", as_tensor("reward", reward, dtype=torch.float64, device=device))
        if not reward.ndim or reward.shape != transition.shape[: reward.ndim]:
            raise ValueError(
                f"reward must have shape {tuple(transition.shape)}, or a prefix of that, got {tuple(reward.shape)}."
            )
        reward = reward[(..., *[None] * (3 - reward.ndim))].masked_fill(self.terminal[:, None, None], 0)
        self.reward = reward.expand_as(transition)
        self.start = self.distribution(start, "start")

    def __repr__(self) -> str:
        return f"FiniteModel({self.n_states} states, {self.n_actions} actions)"

    def policy_table(self, policy: Any = None) -> Tensor:
        """The ``(S, A)`` probabilities of any kind of policy."""
        if policy is None:
            return torch.full_like(self.transition[:, :, 0], 1 / self.n_actions)
        return action_probabilities(policy if callable(policy) else lambda _: policy, self.states, self.n_actions)

    def distribution(self, weights: Any = None, name: str = "distribution") -> Tensor:
        """Checked ``(S,)`` probabilities that avoid the terminal states, and by default are uniform on the rest."""
        if weights is None:
            return (~self.terminal).double() / (~self.terminal).sum()
        weights = as_vector(name, weights, length=self.n_states, dtype=torch.float64, device=self.states.device)
        check_entries(name, weights, (weights == 0) | ~self.terminal, "zeros at the terminal states")
        return _probabilities(name, weights)

    def chain(self, policy: Any = None) -> tuple[Tensor, Tensor]:
        """P, ``(S, S)``, and r, ``(S,)``, such that V = r + γPV. P is zero into and out of terminal states."""
        flow = self.policy_table(policy)[:, :, None] * self.transition
        return flow.sum(1) * ~self.terminal, (flow * self.reward).sum((1, 2))

    def values(self, policy: Any = None, *, gamma: float) -> Tensor:
        """The exact V of ``policy``, ``(S,)``."""
        gamma, (moves, reward) = check_number("gamma", gamma, 0, 1), self.chain(policy)
        matrix = torch.eye(self.n_states).to(moves) - gamma * moves
        values, horizon = torch.linalg.solve_ex(matrix, torch.stack([reward, torch.ones_like(reward)], 1)).result.T
        if not ((horizon > 0) & (horizon < 1e13)).all():
            raise ValueError("gamma must be below 1, since the policy does not reach a terminal state from everywhere.")
        return values

    def action_values(self, policy: Any = None, *, gamma: float) -> Tensor:
        """The exact Q of ``policy``, ``(S, A)``."""
        return (self.transition * (self.reward + gamma * self.values(policy, gamma=gamma))).sum(2)

    def optimal_action_values(self, *, gamma: float) -> Tensor:
        """Q*, ``(S, A)``, by policy iteration. Its ``argmax(1)`` is an optimal policy."""
        values = self.action_values(gamma=gamma)
        while True:  # each pass raises some value by more than rounding, so no policy comes twice
            tolerance = 1e-13 * values.abs().max()
            best = (values >= values.amax(1, keepdim=True) - tolerance).double()
            values, previous = self.action_values(best / best.sum(1, keepdim=True), gamma=gamma), values
            if (values - previous).mean() <= tolerance / values.numel():
                return values

    def optimal_values(self, *, gamma: float) -> Tensor:
        """V*, ``(S,)``."""
        return self.optimal_action_values(gamma=gamma).amax(1)

    def stationary(self, policy: Any = None) -> Tensor:
        """The ``(S,)`` stationary distribution of states under ``policy``, with a restart after each termination."""
        moves = self.chain(policy)[0]
        moves = moves + torch.outer((1 - moves.sum(1)).where(moves.sum(1) < 1 - 1e-14, 0), self.start)
        moves = (moves + torch.eye(self.n_states).to(moves)) / 2  # the lazy chain is aperiodic
        for _ in range(64):
            moves, previous = torch.nn.functional.normalize(moves @ moves, p=1), moves
            if torch.allclose(moves, previous, rtol=1e-12, atol=1e-100):
                break
        return self.start @ moves

    def transitions(self, policy: Any = None, *, distribution: Any = None) -> Transitions:
        """The smallest batch in which each transition appears in exact proportion to its probability.

        A mean over this batch is the exact expectation, so a method can be checked on it without sampling error.

        Args:
            policy: Chooses the actions.
            distribution: ``(S,)``, the probability of each state. By default, uniform over the non-terminal states.
        """
        table = self.policy_table(policy)
        return self.rows(table, *_repeats(self.distribution(distribution), table, self.transition))

    def doubled_transitions(self, policy: Any = None, *, distribution: Any = None) -> tuple[Transitions, Transitions]:
        """Two batches like `transitions`, with the same states and actions, and independent next states."""
        table, again = self.policy_table(policy), self.transition[:, :, None].expand(-1, -1, self.n_states, -1)
        state, action, *successors = _repeats(self.distribution(distribution), table, self.transition, again)
        return self.rows(table, state, action, successors[0]), self.rows(table, state, action, successors[1])

    def rows(self, table: Tensor, state: Tensor, action: Tensor, successor: Tensor) -> Transitions:
        """The transitions with these ``(n,)`` indices, as a policy with the ``(S, A)`` ``table`` would log them."""
        return Transitions(
            state=self.states[state],
            action=action,
            reward=self.reward[state, action, successor],
            next_state=self.states[successor],
            terminated=self.terminal[successor],
            truncated=~self.terminal[successor],  # the rows are not a trajectory
            action_probability=table[state, action],
            spaces=Spaces(1, self.n_actions),
        )


def _probabilities(name: str, probs: Tensor) -> Tensor:
    total = probs.sum(-1, keepdim=True)
    check_entries(name, probs, (probs >= 0) & ((total - 1).abs() < 1e-6), "probabilities that sum to 1")
    return probs / total


def _repeats(*stages: Tensor) -> tuple[Tensor, ...]:
    """The outcomes of a sequence of random draws, each repeated in proportion to its probability.

    Each stage holds the probabilities of one draw along its last axis, given the earlier draws along the others.
    """
    outcomes: dict[tuple[int, ...], Fraction] = {(): Fraction(1)}
    for stage in stages:
        outcomes = {
            (*path, draw): chance * _fraction(stage[path][draw].item())
            for path, chance in outcomes.items()
            for draw in stage[path].nonzero()[:, 0].tolist()
        }
    rows = math.lcm(*(chance.denominator for chance in outcomes.values()))
    if rows > MAX_EXACT_ROWS:
        raise ValueError(
            f"Exact proportions would take more than {MAX_EXACT_ROWS:,} rows. Sample with collect instead."
        )
    counts = torch.tensor([int(chance * rows) for chance in outcomes.values()])
    return torch.tensor(list(outcomes)).repeat_interleave(counts, 0).to(stages[0].device).unbind(1)


def _fraction(chance: float) -> Fraction:
    """The simple fraction that ``chance`` is a rounding of, or else its exact value."""
    simple = Fraction(chance).limit_denominator(1_000_000)
    return simple if abs(simple - chance) < 1e-14 * chance else Fraction(chance)
