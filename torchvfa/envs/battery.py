"""Storing energy to buy low and sell high."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa.data import FiniteModel, Policy
from torchvfa.data.policies import action_probabilities
from torchvfa.envs.base import Domain

_CAPACITY, _RATE, _EFFICIENCY = 10, 2, 0.95
_LOWEST_PRICE, _PRICE_STEP, _LEVELS = 20, 6, 11


class Battery(Domain):
    """``torchvfa/Battery-v0``: a battery of 0 to 10 units that trades at a mean-reverting price.

    The state is (charge, price). Actions 0 to 4 change the charge by −2 to 2, with a loss of 5% each way, and
    `action_masks` forbids those that would overfill or overdraw it. The price has 11 levels from 20 to 80, and moves
    from level i to j with probability proportional to exp(−½((j − 5 − 0.8(i − 5))/1.5)²). Episodes start in any state,
    and never terminate.

    Attributes:
        states, masks: ``(121, 2)`` and ``(121, 5)``, every state and its legal actions.
        model: The `FiniteModel` over ``states``. There, an illegal action acts as the nearest legal one.
    """

    def __init__(self) -> None:
        charge, level = torch.arange(_CAPACITY + 1), torch.arange(_LEVELS).double()
        prices = _LOWEST_PRICE + _PRICE_STEP * level
        super().__init__([0, prices[0]], [_CAPACITY, prices[-1]], 2 * _RATE + 1)
        price_moves = (-0.5 * ((level - 5 - 0.8 * (level[:, None] - 5)) / 1.5) ** 2).softmax(1)
        self.states = torch.cartesian_prod(charge.double(), prices)
        wanted = self.states[:, :1] + torch.arange(-_RATE, _RATE + 1)
        after = wanted.clamp(0, _CAPACITY)
        self.masks = after == wanted
        bought = after - self.states[:, :1]
        reward = -self.states[:, 1:] * torch.where(bought > 0, bought / _EFFICIENCY, bought * _EFFICIENCY)
        moves = one_hot(after.long())[..., None] * price_moves.repeat(len(charge), 1)[:, None, None]
        self.model = FiniteModel(moves.flatten(2), reward)
        self._successors, self._reward = self.model.transition.cumsum(2).numpy(), reward.numpy()

    def action_masks(self) -> np.ndarray:
        """Which actions are legal now."""
        return self.masks.numpy()[self._index(self.state.tolist())].copy()

    def thresholds(self, buy: float = 44.0, sell: float = 56.0) -> Policy:
        """The usual heuristic: charge at full rate at a price of ``buy`` or less, and sell at ``sell`` or more."""

        def policy(state: Tensor) -> Tensor:
            charge, price = state.T
            wanted = charge + _RATE * ((price <= buy).long() - (price >= sell).long())
            return (wanted.clamp(0, _CAPACITY) - charge).long() + _RATE

        return policy

    def value(self, policy: Policy, *, gamma: float = 0.99) -> float:
        """The exact discounted return of ``policy``, averaged over the start states."""
        table = action_probabilities(policy, self.states, self.model.n_actions, self.masks)
        return float(self.model.values(table, gamma=gamma).mean())

    def optimal_value(self, *, gamma: float = 0.99) -> float:
        """The highest `value` of any policy."""
        return float(self.model.optimal_values(gamma=gamma).mean())

    def _index(self, state: list[float]) -> int:
        return round(state[0]) * _LEVELS + round((state[1] - _LOWEST_PRICE) / _PRICE_STEP)

    def _start(self) -> list[float]:
        return self.states[self.np_random.integers(len(self.states))].tolist()

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        here = self._index(state)
        there = self._draw(self._successors[here, action])
        return self.states[there].tolist(), float(self._reward[here, action]), False
