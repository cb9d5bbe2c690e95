"""LSTD on features that are generated from its own TD errors: the loop of BEBF and CBEBF."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.inputs import check_memory
from torchvfa.methods.core import DivergenceError
from torchvfa.solvers import System, omp

HELD_OUT = 0.1  # the share of transitions that decide when to stop. They join the others for the final solve

_TOLERANCE = 1e-12  # of the rewards' size: a smaller correlation with the errors is rounding
_PATIENCE = 3  # iterations without a held-out gain, since one or two can fail by chance
_DOUBT = 2.0  # the standard errors by which the first iteration's held-out gain may be negative
_PRICE = 2.0  # the cost of a feature, in units of the sampling variance that it adds, as in Akaike's criterion


class Proposal(NamedTuple):
    """An iteration's ``m`` new features φ and their γφ′, both ``(m, n)``, and their ``(n,)`` fit to the errors."""

    features: Tensor
    next_features: Tensor
    fit: Tensor

    @classmethod
    def single(cls, feature: Tensor, next_feature: Tensor) -> "Proposal":
        """One feature, which is the fit itself."""
        return cls(feature[None], next_feature[None], feature)


class IncrementalLSTD:
    """Features at ``n`` transitions, and the LSTD solution on them.

    `Moments` adds transitions to fixed features. This adds features to fixed transitions, by bordering A.

    Args:
        reward: ``(n,)``.
        weights: ``(n,)``, the weight of each transition.
        held: ``(n,)`` flags of the held-out transitions, if there are any.
        capacity: The most features.
        ridge: Added to the diagonal of A, as a share of each feature's mean square.
        centered: Whether the values also have a free constant, on a continuing task. That is the same as subtracting
            the mean from the rewards and from every feature, and it removes A's small eigenvalue 1 − γ.

    Attributes:
        size: The number of features.
        coefficients: Their LSTD weights.
        errors: The ``(n,)`` TD errors that those leave.
    """

    def __init__(
        self,
        reward: Tensor,
        weights: Tensor,
        held: Tensor,
        capacity: int,
        ridge: float = 0.0,
        *,
        centered: bool = False,
    ) -> None:
        n = len(reward)
        what, entries = f"Holding {capacity:,} features of {n:,} transitions", capacity * (2 * n + capacity)
        check_memory(what, entries, "Lower max_features or max_rounds, or use fewer transitions.", device=reward.device)
        self.held, self.capacity, self.ridge, self.centered = held, capacity, ridge, centered
        self._weights = weights / weights.sum()
        self.reward = self._center(reward)
        self.size, self.coefficients, self.errors = 0, reward.new_zeros(0), self.reward
        self._values = self._training_values = torch.zeros_like(reward)
        self._training = self._weights * ~held
        self._features, self._differences = reward.new_empty(2, capacity, n)
        self._matrix, self._norms = reward.new_empty(capacity, capacity), reward.new_empty(capacity)
        self._vector, self._mean_differences = reward.new_empty(2, capacity)

    @property
    def mean_difference(self) -> Tensor:
        """The mean of V − γV′ over the features alone. If ``centered``, the constant has to make up for it."""
        return self.coefficients @ self._mean_differences[: self.size]

    def add(self, features: Tensor, next_features: Tensor) -> None:
        """Add as many of ``(m, n)`` features as fit, given with their γφ′, and solve on the training data."""
        count = min(len(features), self.capacity - self.size)
        old, new, self.size = slice(self.size), slice(self.size, self.size + count), self.size + count
        self._norms[new] = self._norm(features[:count])
        self._features[new] = self._center(features[:count]) / self._norms[new, None]
        differences = (features - next_features)[:count]
        self._mean_differences[new] = differences @ self._weights
        self._differences[new] = self._center(differences) / self._norms[new, None]
        weighted = self._features[new] * self._training
        self._matrix[new, : self.size] = weighted @ self._differences[: self.size].T
        self._matrix[old, new] = self._features[old] @ (self._differences[new] * self._training).T
        self._matrix.diagonal()[new] += self.ridge
        self._vector[new] = weighted @ self.reward
        self._solve()

    def grow(self, propose: Callable[[Tensor], Proposal]) -> None:
        """Add features while they help on the held-out data, then solve on all of the data with those that did.

        An iteration's gain is the held-out mean of ΔV·(δ before + δ after). On a reversible chain that estimates the
        decrease of eᵀ(I − γP)e, where e is the error in the values. The size of δ would be no guide, because under
        stochastic transitions the true values do not minimise it.

        Args:
            propose: Makes the next features from the ``(n,)`` errors. It must not learn from the held-out data.
        """
        kept, misses, gain, floor = self.size, 0, 0.0, _TOLERANCE * self._norm(self.reward)
        validated = bool(self.held.any())
        while self.size < self.capacity and misses < _PATIENCE:
            features, next_features, fit = propose(self.errors)
            if not (self._training * self._center(fit) @ self.errors).abs() > floor * self._norm(fit):
                break
            values, errors = self._values, self.errors
            self.add(features, next_features)
            gains = self._weights * (self._values - values) * (errors + self.errors)
            # Off-policy, a correct step may have a negative gain. The training data then show the same sign.
            gain += float(gains[self.held].sum() * gains[~self.held].sum().sign())
            misses += 1
            # A tenth of the data often misses a signal that all of it shows, so the first fit need only do no harm.
            doubt = 0 if values.any() else _DOUBT * float(gains[self.held].norm())
            if gain + doubt > 0 or not validated:
                kept, misses, gain, self._training_values = self.size, 0, 0.0, self._values
        self.size, weighted = kept, self._features[:kept, self.held] * self._weights[self.held]
        self._matrix[:kept, :kept] += weighted @ self._differences[:kept, self.held].T
        self._vector[:kept] += weighted @ self.reward[self.held]
        self._solve()

    def essential(self) -> Tensor:
        """The indices of the features that are needed to reproduce the values to within their sampling noise.

        That noise is estimated from how far the held-out data moved the values, at the end of `grow`.
        """
        if not self.size:
            return self.held.new_zeros(0, dtype=torch.int64)
        noise = (self._values - self._training_values).var(correction=0) / HELD_OUT
        features = self._features[: self.size]
        gram = features @ features.T  # over many repeated states, rounding can leave this measurably asymmetric
        system = System((gram + gram.T) / (2 * len(self.reward)), features @ self._values / len(self.reward))
        return omp(system, score="projected", min_gain=_PRICE * float(noise) / self.size).order.sort().values

    def _solve(self) -> None:
        used = slice(self.size)
        solution = torch.linalg.solve_ex(self._matrix[used, used], self._vector[used]).result
        check_solution(solution, self._norm(self.reward))
        self._values, self.errors = solution @ self._features[used], self.reward - solution @ self._differences[used]
        self.coefficients = solution / self._norms[used]

    def _center(self, values: Tensor) -> Tensor:
        return values - (values @ self._weights)[..., None] if self.centered else values

    def _norm(self, values: Tensor) -> Tensor:
        return (values.square() @ self._weights).sqrt()


def check_solution(solution: Tensor, reward_size: Tensor) -> None:
    """Raise if the LSTD weights of features of unit size dwarf the rewards."""
    if not solution.norm() <= 1e12 * reward_size:
        raise DivergenceError(
            "The TD equations have no solution on these data. With gamma = 1 every state must lead to a terminal "
            "one. Otherwise the data lie too far off-policy, where InterpolatedQ and KBRL still converge."
        )


def constant_value(reward: Tensor, discount: Tensor, weights: Tensor) -> Tensor:
    """The LSTD solution on a constant feature alone."""
    lstd = IncrementalLSTD(reward, weights, torch.zeros_like(reward, dtype=torch.bool), 1)
    lstd.add(torch.ones_like(reward)[None], discount[None])
    return lstd.coefficients


def never_ends(discount: Tensor) -> bool:
    """Whether these are the discounts of a continuing task, whose values can share a large constant."""
    return bool(discount.min() == discount.max() < 1)


def check_coverage(ratio: Tensor) -> None:
    """Raise if every importance ratio is zero."""
    if not ratio.any():
        raise ValueError("data must hold an action that the policy would take, but it holds none.")
