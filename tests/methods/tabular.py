"""Small tasks written out as tables, with exactly proportioned transitions and exact answers."""

import itertools

import torch

from torchvfa import Transitions


def one_hot(size):
    return lambda state: torch.nn.functional.one_hot(state[:, 0].long(), size)


def boyan_features(state):
    return (1 - (state - torch.tensor([12, 8, 4, 0])).abs() / 4).clamp_min(0)


def boyan(doubled=False):
    """Boyan's chain: each state with each successor, or if ``doubled`` with each pair of successors."""
    moves = [move for pair in itertools.product((1, 2), repeat=2) for move in pair] if doubled else (1, 2)
    state, move = torch.cartesian_prod(torch.arange(1, 13), torch.tensor(moves)).T
    next_state = (state - move).clamp_min(0)
    return Transitions(state=state, reward=-3 + (state == 1).long(), next_state=next_state, terminated=next_state == 0)


class Chain:
    """The chain walk: a move goes the wrong way one time in ten."""

    def __init__(self, size=20, rewarded=(0, 19), gamma=0.9):
        self.size, self.gamma, self.states = size, gamma, torch.arange(size).double()[:, None]
        state, action, draw = torch.cartesian_prod(torch.arange(size), torch.arange(2), torch.arange(10)).T
        next_state = (state + (2 * action - 1) * torch.where(draw == 0, -1, 1)).clamp(0, size - 1)
        self.reward = torch.isin(torch.arange(size), torch.tensor(rewarded)).double()
        self.moves = (
            torch.zeros(size, 2, size)
            .double()
            .index_put_((state, action, next_state), torch.tensor(0.1, dtype=torch.float64), accumulate=True)
        )
        self.data = Transitions(
            state=state,
            action=action,
            reward=self.reward[state],
            next_state=next_state,
            terminated=torch.zeros_like(state),
            truncated=torch.ones_like(state),
            action_probability=torch.full((len(state),), 0.5),
        )

    def walk(self, episodes, steps):
        """Random play from random starts."""
        state, rows = torch.randint(self.size, (episodes,)), []
        for _ in range(steps):
            rows.append(20 * state + torch.randint(20, (episodes,)))
            state = self.data.next_state[rows[-1], 0].long()
        step = torch.arange(episodes * steps)
        columns = {"episode": step // steps, "truncated": step % steps == steps - 1}
        return Transitions(**self.data[torch.stack(rows, 1).flatten()].columns() | columns)

    def values(self, policy):
        probabilities = policy(self.states)
        probabilities = probabilities if probabilities.ndim == 2 else torch.eye(2)[probabilities.long()]
        moves = torch.einsum("sa,sat->st", probabilities.double(), self.moves)
        return torch.linalg.solve(torch.eye(self.size) - self.gamma * moves, self.reward)

    def action_values(self, values):
        return self.reward[:, None] + self.gamma * self.moves @ values

    def optimal_values(self):
        values = torch.zeros_like(self.reward)
        for _ in range(400):
            values = self.action_values(values).amax(1)
        return values


def mostly_right(state):
    return torch.tensor([0.25, 0.75]).expand(len(state), 2)


def inward(state):
    return state[:, 0] < 2
