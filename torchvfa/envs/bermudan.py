"""Optimal stopping: when to exercise an option."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Policy, Transitions
from torchvfa.data.policies import action_probabilities
from torchvfa.envs.base import Domain
from torchvfa.inputs import check_count, check_memory, check_number
from torchvfa.linalg import ridge_inverse

_LATTICE_STEPS = 5000  # of the binomial tree, whose error is then near 1e-4


class BermudanOption(Domain):
    """An option on independent assets in geometric Brownian motion, which can be exercised at evenly spaced dates.

    The state is the date, from 0 to ``dates``, and then the prices. Action 0 holds. Action 1 exercises and ends the
    episode, as either action does at the last date. The reward is the payoff discounted to date 0, so use γ = 1.
    A subclass implements `_intrinsic`.

    Args:
        assets, dates: The number of assets, and of exercise dates after date 0.
        spot, strike: Each asset's price at date 0, and the strike price.
        rate, dividend, volatility: Per year.
        years: The time to the last date.
    """

    def __init__(
        self,
        *,
        assets: int,
        dates: int,
        spot: float,
        strike: float,
        rate: float,
        dividend: float,
        volatility: float,
        years: float,
    ) -> None:
        self.assets, self.dates = check_count("assets", assets), check_count("dates", dates)
        self.spot, self.strike = check_number("spot", spot, 0, strict=True), check_number("strike", strike, 0)
        period = check_number("years", years, 0, strict=True) / self.dates
        self._interest = check_number("rate", rate, -1, 1) * period
        self._shock = check_number("volatility", volatility, 0, strict=True) * math.sqrt(period)
        self._growth = self._interest - check_number("dividend", dividend, -1, 1) * period
        super().__init__([0] * (1 + self.assets), [self.dates] + [math.inf] * self.assets, 2)

    def payoff(self, state: Any) -> np.ndarray:
        """The reward for exercising at ``(..., 1 + assets)`` states."""
        state = np.asarray(state)
        return np.exp(-self._interest * state[..., 0]) * np.maximum(self._intrinsic(state[..., 1:]), 0)

    def paths(self, count: int, *, seed: int = 0) -> Tensor:
        """``(count, dates + 1, 1 + assets)`` states along simulated price paths, with no early exercise."""
        shape = check_count("count", count), self.dates + 1, 1 + self.assets
        check_memory("The paths", 3 * math.prod(shape), "Lower count.")
        rng, paths = np.random.default_rng(seed), np.empty(shape)
        paths[:, 0] = self._start()
        for date in range(self.dates):
            paths[:, date + 1] = self._held(paths[:, date], rng)
        return torch.from_numpy(paths)

    def transitions(self, paths: Tensor) -> Transitions:
        """The transitions of both actions at each state of ``paths``: first all that hold, then all that exercise."""
        state, payoff = paths.flatten(0, 1), torch.from_numpy(self.payoff(paths)).flatten()
        last = state[:, 0] == self.dates
        return Transitions(
            state=state.repeat(2, 1),
            action=torch.arange(2).repeat_interleave(len(state)),
            reward=torch.cat([payoff * last, payoff]),
            next_state=torch.cat([state.where(last[:, None], state.roll(-1, 0)), state]),
            terminated=torch.cat([last, torch.ones_like(last)]),
        )

    def value(self, policy: Policy, paths: Tensor) -> float:
        """The mean discounted payoff of ``policy`` on ``paths``. Unseen paths give a lower bound on the price."""
        payoff = torch.from_numpy(self.payoff(paths))
        value = payoff[:, -1]
        for date in reversed(range(self.dates)):
            value = value.lerp(payoff[:, date], action_probabilities(policy, paths[:, date], 2)[:, 1])
        return float(value.mean())

    def longstaff_schwartz(self, paths: Tensor) -> Policy:
        """The usual heuristic (Longstaff & Schwartz, 2001): exercise when that beats a regression of later payoffs.

        Each date has its own regression, on the paths that are in the money. The regressors are the sorted prices,
        their pairwise products and their cubes.
        """
        payoff = torch.from_numpy(self.payoff(paths))
        weights = torch.zeros(self.dates + 1, self._regressors(paths[:, 0]).shape[1], dtype=torch.float64)

        def policy(state: Tensor) -> Tensor:
            holding = (self._regressors(state) * weights[state[:, 0].long()]).sum(1)
            return (torch.from_numpy(self.payoff(state)) > holding.clamp_min(0)).long()

        value = payoff[:, -1]
        for date in reversed(range(self.dates)):
            in_the_money = payoff[:, date] > 0
            x = self._regressors(paths[in_the_money, date])
            solve = ridge_inverse(x.T @ x, torch.full_like(weights[0], 1e-6))
            weights[date] = solve(x.T @ value[in_the_money, None])[:, 0]
            value = payoff[:, date].where(policy(paths[:, date]) == 1, value)
        return policy

    def price(self) -> float:
        """The value of the best policy on one asset, from a binomial tree."""
        if self.assets > 1:
            raise ValueError(
                f"price needs one asset, got {self.assets}. For more, take the value of longstaff_schwartz."
            )
        between = math.ceil(_LATTICE_STEPS / self.dates)
        jump = self._shock / math.sqrt(between)
        up = (math.exp(self._growth / between) - math.exp(-jump)) / (2 * math.sinh(jump))
        value = np.zeros(between * self.dates + 2)
        for step in reversed(range(between * self.dates + 1)):
            value = up * value[1:] + (1 - up) * value[:-1]
            if step % between == 0:
                prices = self.spot * np.exp(jump * np.arange(-step, step + 1, 2))
                value = np.maximum(value, self.payoff(np.stack([np.full_like(prices, step // between), prices], 1)))
        return float(value[0])

    def _intrinsic(self, prices: np.ndarray) -> np.ndarray:
        """What exercising at ``(..., assets)`` prices would gain or lose."""
        raise NotImplementedError

    def _regressors(self, state: Tensor) -> Tensor:
        x = (state[:, 1:] / self.spot - 1).sort(1).values
        first, second = torch.triu_indices(self.assets, self.assets)
        return torch.cat([torch.ones_like(x[:, :1]), x, x[:, first] * x[:, second], x**3], 1)

    def _held(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        shocks = self._shock * rng.standard_normal(state[..., 1:].shape)
        prices = state[..., 1:] * np.exp(self._growth - self._shock**2 / 2 + shocks)
        return np.concatenate([state[..., :1] + 1, prices], -1)

    def _start(self) -> list[float]:
        return [0.0] + [self.spot] * self.assets

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        if action or state[0] >= self.dates:
            return state, float(self.payoff(state)), True
        return self._held(np.array(state), self.np_random).tolist(), 0.0, False


class BermudanPut(BermudanOption):
    """``torchvfa/BermudanPut-v0`` (Longstaff & Schwartz, 2001), worth 4.478. Arguments override the paper's."""

    def __init__(self, **terms: Any) -> None:
        paper = {"dates": 50, "spot": 36, "strike": 40, "rate": 0.06, "dividend": 0, "volatility": 0.2, "years": 1}
        terms = paper | terms
        super().__init__(assets=1, **terms)

    def _intrinsic(self, prices: np.ndarray) -> np.ndarray:
        return self.strike - prices[..., 0]


class BermudanMaxCall(BermudanOption):
    """``torchvfa/BermudanMaxCall-v0`` (Broadie & Glasserman, 1997): a call on the maximum of several assets.

    It is worth 13.90 on 2 assets and 26.15 on 5. Arguments override the paper's.
    """

    def __init__(self, assets: int = 2, **terms: Any) -> None:
        paper = {"dates": 9, "spot": 100, "strike": 100, "rate": 0.05, "dividend": 0.1, "volatility": 0.2, "years": 3}
        terms = paper | terms
        super().__init__(assets=assets, **terms)

    def _intrinsic(self, prices: np.ndarray) -> np.ndarray:
        return prices.max(-1) - self.strike
