"""Chains of states, on which policy evaluation and policy iteration can be checked exactly."""

from collections.abc import Sequence

import torch

from torchvfa.data import FiniteModel
from torchvfa.envs.finite import FiniteEnv
from torchvfa.inputs import as_indices, check_count, check_memory, check_number
from torchvfa.nn import Lookup

_PAPERS_GOALS = {4: (1, 2), 50: (9, 40)}


class ChainWalk(FiniteEnv):
    """``torchvfa/ChainWalk-v0`` (Lagoudakis & Parr, 2003). A walk along a chain of states.

    Action 0 goes left and 1 goes right. A move past either end stays in place.

    Args:
        size: The number of states. Episodes start in any of them, and never terminate.
        goals: The states, numbered from 0, in which a step earns a reward of 1. By default they are the paper's: 1 and
            2 of 4 states, 9 and 40 of 50, and otherwise the two ends.
        success: The probability that a move goes in the chosen direction. Otherwise it goes the opposite way.
    """

    def __init__(self, size: int = 20, *, goals: Sequence[int] | None = None, success: float = 0.9) -> None:
        size, success = check_count("size", size, 2), check_number("success", success, 0, 1)
        check_memory("The chain's model", 10 * size**2, "Lower size.")
        eye, state = torch.eye(size, dtype=torch.float64), torch.arange(size)
        moves = torch.stack([eye[(state - 1).clamp_min(0)], eye[(state + 1).clamp_max(size - 1)]], 1)
        goals = _PAPERS_GOALS.get(size, (0, size - 1)) if goals is None else goals
        reward = torch.isin(state, as_indices("goals", goals, below=size))
        super().__init__(FiniteModel(success * moves + (1 - success) * moves.flip(1), reward))


class BoyanChain(FiniteEnv):
    """``torchvfa/BoyanChain-v0`` (Boyan, 2002): from state 12 down to 0, with one action. With γ = 1, V(i) = −2i.

    A step moves down one state or two with equal probability, for a reward of −3. From state 1 the reward is −2.
    """

    def __init__(self) -> None:
        eye, state = torch.eye(13, dtype=torch.float64), torch.arange(13)
        moves = (eye[(state - 1).clamp_min(0)] + eye[(state - 2).clamp_min(0)]) / 2
        super().__init__(FiniteModel(moves, torch.where(state == 1, -2, -3), terminal=state == 0, start=eye[12]))


class BoyanFeatures(Lookup):
    """Four triangular features that peak at states 12, 8, 4 and 0 of `BoyanChain`. Exact weights: (−24, −16, −8, 0)."""

    def __init__(self) -> None:
        super().__init__((1 - (torch.arange(13)[:, None] - torch.tensor([12, 8, 4, 0])).abs() / 4).clamp_min(0))
