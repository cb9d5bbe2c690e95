"""Small tasks on which bootstrapping with linear features diverges. All rewards and true values are 0."""

import torch
from torch import Tensor

from torchvfa.data import FiniteModel
from torchvfa.envs.finite import FiniteEnv
from torchvfa.inputs import check_number
from torchvfa.nn import Lookup


class BairdStar(FiniteEnv):
    """``torchvfa/BairdStar-v0`` (Baird, 1995). Action 0 jumps to one of the outer states 0 to 5, and 1 to the hub, 6.

    Attributes:
        initial_weights: The usual weights of `BairdFeatures` to start from.
    """

    initial_weights = (1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 10.0, 1.0)

    def __init__(self) -> None:
        moves = torch.tensor([[1 / 6] * 6 + [0], [0] * 6 + [1]], dtype=torch.float64)
        super().__init__(FiniteModel(moves.expand(7, 2, 7), torch.zeros(7)))

    @staticmethod
    def behavior_policy(state: Tensor) -> Tensor:
        """Goes to the hub one time in seven, and so visits all states equally."""
        return torch.tensor([6 / 7, 1 / 7], dtype=torch.float64, device=state.device).expand(len(state), 2)

    @staticmethod
    def target_policy(state: Tensor) -> Tensor:
        """Always goes to the hub."""
        return torch.ones(len(state), dtype=torch.int64, device=state.device)


class BairdFeatures(Lookup):
    """Eight features for `BairdStar`: outer state i is worth 2wᵢ + w₇, and the hub w₆ + 2w₇."""

    def __init__(self) -> None:
        super().__init__(torch.cat([torch.tensor([2] * 6 + [1]).diag(), torch.tensor([[1]] * 6 + [[2]])], 1))


class TsitsiklisVanRoy(FiniteEnv):
    """``torchvfa/TsitsiklisVanRoy-v0`` (Tsitsiklis & Van Roy, 1996): state 0 leads to state 1, which loops.

    Least-squares value iteration that weights the two equally multiplies its weight by γ(6 − 4ε)/5 in each sweep.

    Args:
        termination: ε, the probability that state 1 goes to the terminal state 2 instead.
    """

    def __init__(self, termination: float = 0.0) -> None:
        chance = check_number("termination", termination, 0, 1)
        moves = [[0, 1, 0], [0, 1 - chance, chance], [0, 0, 1]]
        super().__init__(FiniteModel(moves, [0, 0, 0], terminal=[0, 0, 1], start=[1, 0, 0]))


class TsitsiklisVanRoyFeatures(Lookup):
    """One feature for `TsitsiklisVanRoy`: its two states are worth w and 2w."""

    def __init__(self) -> None:
        super().__init__([[1], [2], [0]])
