"""Inventory control with a lead time, where unmet demand is lost."""

import math

import torch
from torch import Tensor

from torchvfa.data import Policy
from torchvfa.data.policies import action_probabilities
from torchvfa.envs.base import Domain
from torchvfa.inputs import check_count, check_memory, check_number

_MAX_ORDER, _DEMAND, _START = 15, 5.0, 5.0
_WARM_UP = 100  # periods before a simulation starts to count
_TOLERANCE = 1e-6  # between the upper and the lower bound on the optimal cost


class Inventory(Domain):
    """``torchvfa/Inventory-v0``: lost-sales inventory control (Zipkin, 2008).

    The state is the stock on hand, followed by the ``lead`` − 1 outstanding orders, oldest first. There is no capacity.
    An action orders 0 to 15 items, and demand is Poisson(5). Episodes start with every state variable at 5, and never
    terminate.

    Args:
        lead: The number of periods that an order takes to arrive.
        penalty: The cost of each lost sale. Holding an item for a period costs 1.
    """

    def __init__(self, lead: int = 2, penalty: float = 4.0) -> None:
        self.lead, self.penalty = check_count("lead", lead), check_number("penalty", penalty, 0)
        super().__init__([0] * self.lead, [math.inf] * self.lead, _MAX_ORDER + 1)

    def base_stock(self, level: int) -> Policy:
        """The usual heuristic: order enough to bring the stock plus the outstanding orders up to ``level``."""
        return lambda state: (level - state.sum(1)).clamp(0, _MAX_ORDER).long()

    def cost(self, policy: Policy, *, runs: int = 200, periods: int = 1000, seed: int = 0) -> float:
        """The long-run mean cost per period under ``policy``, from ``runs`` parallel simulations."""
        runs, periods = check_count("runs", runs), check_count("periods", periods)
        generator = torch.Generator().manual_seed(seed)
        demands = torch.poisson(torch.full((_WARM_UP + periods, runs), _DEMAND), generator).double()
        state, costs = demands.new_full((runs, self.lead), _START), []
        for demand in demands:
            order = torch.multinomial(action_probabilities(policy, state, _MAX_ORDER + 1), 1, generator=generator)
            costs.append(self._period_cost(state[:, 0] - demand))
            left = (state[:, 0] - demand).clamp_min(0)
            state = torch.cat([state[:, 1:], order], 1)
            state[:, 0] += left
        return float(torch.stack(costs[_WARM_UP:]).mean())

    def optimal_cost(self) -> float:
        """The optimal long-run mean cost per period, by relative value iteration."""
        orders = _MAX_ORDER + 1
        size = orders + math.ceil(_DEMAND * (self.lead + 1))  # more stock than an optimal policy holds
        check_memory("The inventory's exact solution", 3 * size * orders**self.lead, "Lower lead.")
        stock, demand = torch.arange(size)[:, None], torch.arange(2 * size).double()
        chance = torch.distributions.Poisson(demand.new_tensor(_DEMAND)).log_prob(demand).exp()
        cost = self._period_cost(stock - demand) @ chance
        after = ((stock - demand).clamp_min(0)[:, None] + torch.arange(orders)[:, None]).clamp_max(size - 1).long()
        moves = chance.new_zeros(size, orders, size).scatter_add_(2, after, chance.expand_as(after))
        values = chance.new_zeros(size, orders ** (self.lead - 1))
        while True:  # the bounds converge, since the chain is aperiodic
            change = cost[:, None] + (moves @ values).view(size, -1, orders).amin(2) - values
            low, high = change.aminmax()
            if high - low < _TOLERANCE:
                return float(low + high) / 2
            values += change - low

    def _period_cost(self, surplus: Tensor) -> Tensor:
        return surplus.maximum(-self.penalty * surplus)

    def _start(self) -> list[float]:
        return [_START] * self.lead

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        surplus = state[0] - int(self.np_random.poisson(_DEMAND))
        arriving, *later = *state[1:], action
        return [max(surplus, 0) + arriving, *later], -max(surplus, -self.penalty * surplus), False
