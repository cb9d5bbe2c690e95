"""LSTD on features that grow: a policy's value at the start states, and each transition's influence on it.

Only the transitions whose action the policy might take are used, and no logged probabilities are needed. The estimate
is doubly robust: its bias is the product of the features' errors in representing V and the policy's state density.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.data.replay import random_stretches
from torchvfa.data.states import distinct_rows, find_rows, stack_states
from torchvfa.functional import discounted_sums, taken
from torchvfa.linalg import ridge_inverse
from torchvfa.methods.offline.basis import Basis

_ROUNDS, _GROWTH_ROWS = 3, 6000  # sixty transitions for each unit
_LAM = 0.8  # units are chosen to explain the errors of several steps, which are smoother than those of one
_UNITS, _TRANSITIONS_PER_UNIT = 96, 25  # the most units, and the fewest transitions for each
_INDICATORS, _VISITS = 128, 20  # the most states that get a feature of their own, and the visits that this takes
_QUADRATIC = 8  # up to this many state variables, their pairwise products are fewer than half the units
_RIDGE = 1e-3  # in transitions: it matters only for weights that the data do not determine
_FITTED = 2  # the fewest transitions for each feature at which a regression's residuals are informative
_RAREST = 0.02  # a floor under the logged probabilities, whose own errors would otherwise dominate
_MAX_LEVERAGE = 0.9  # a transition that alone fixes a weight has no residual to speak of


class StartValues(NamedTuple):
    """The values at the start states, and what is needed to estimate their error.

    Attributes:
        values: ``(m,)``, V at the start states.
        coarse: Their mean without the newest units, which shows how much it depends on the features.
        occupancy: ``(n,)``, the discounted number of the policy's steps that each transition stands for.
        errors: ``(n,)``, the leave-one-out TD errors.
        spread: The standard deviation of V over the states.
    """

    values: Tensor
    coarse: float
    occupancy: Tensor
    errors: Tensor
    spread: float


def start_values(
    data: Transitions,
    probs: Tensor | None,
    starts: Tensor,
    gamma: float,
    generator: torch.Generator,
    propensities: Callable[[Transitions], Tensor],
) -> StartValues:
    """Evaluate the policy that has ``(n, n_actions)`` probabilities at the states, or the logged policy if None.

    ``propensities`` estimates how likely each logged action was. Weighting by it keeps the states on each side of the
    policy's boundaries in their true proportion, which smooth features cannot do.
    """
    assert data.action is not None
    used = torch.ones_like(data.terminated) if probs is None else taken(probs, data.action) > 0
    rows = data[used]
    features = _Features(rows)
    newest = features.grow(rows, gamma, generator)
    phi, difference = features.system(rows, gamma)
    instruments, noise_of = phi, lambda errors: errors
    if probs is not None and (weight := taken(probs, data.action)).min() < 1:
        weight = weight if features.are_exact else weight / propensities(data).clamp_min(_RAREST)
        if (probs.amax(1) < 1).any():
            instruments, noise_of = _balanced(features(data.state), probs, data.action, weight)
        else:
            instruments = phi * (weight[used] / weight[used].mean())[:, None]
    matrix, vector, at_starts = instruments.T @ difference, rows.reward @ instruments, features(starts)
    inverse, older = _inverse(matrix), len(matrix) - newest
    weights, coarse = inverse @ vector, _inverse(matrix[:older, :older]) @ vector[:older]
    effects = instruments @ inverse.T
    leverage = torch.linalg.vecdot(effects, difference).clamp(0, _MAX_LEVERAGE)
    occupancy, errors = data.reward.new_zeros(2, len(data))
    occupancy[used] = effects @ at_starts.mean(0)
    errors[used] = noise_of(rows.reward - difference @ weights) / (1 - leverage)
    coarse_value = float(at_starts[:, :older].mean(0) @ coarse)
    return StartValues(at_starts @ weights, coarse_value, occupancy, errors, float((phi @ weights).std(correction=0)))


class _Features:
    """A constant and indicators of frequent states. If any state is infrequent, also quadratic terms and a `Basis`."""

    def __init__(self, data: Transitions) -> None:
        first, number = distinct_rows(data.state)
        visits, order = number.bincount().topk(min(len(first), _INDICATORS))
        self._basis = None
        if not data.spaces.one_hot and (visits >= _VISITS).sum() < len(first):
            self._basis = Basis().to(data.state.device)
            self._basis.start(data.state)
            first = first[order[visits >= _VISITS]]
        self._frequent = data.state[first]

    @property
    def are_exact(self) -> bool:
        """Whether every state has its own indicator."""
        return self._basis is None

    def __call__(self, state: Tensor) -> Tensor:
        phi = torch.zeros(len(state), 1 + len(self._frequent), dtype=torch.float64, device=state.device)
        if len(self._frequent):
            phi.scatter_(1, find_rows(state, self._frequent)[:, None] + 1, 1)
        phi[:, 0] = 1
        if self._basis is None:
            return phi
        points, d = self._basis.points(state), state.shape[1]
        left, right = torch.triu_indices(*[d * (d <= _QUADRATIC)] * 2, device=state.device)
        return torch.cat([phi, points[:, left] * points[:, right], self._basis(points)[:, 1:]], 1)

    def system(self, data: Transitions, gamma: float) -> tuple[Tensor, Tensor]:
        """Φ and Φ − γΦ′."""
        states, successor = stack_states(data.state, data.next_state, data.continues, ~data.terminated)
        phi = self(states)
        return phi[: len(data)], phi[successor].mul_(-data.discount(gamma)[:, None]).add_(phi[: len(data)])

    def grow(self, data: Transitions, gamma: float, generator: torch.Generator) -> int:
        """Add the units that best explain the TD errors, in several steps. Returns how many the last step added."""
        count, added = min(len(data) // _TRANSITIONS_PER_UNIT, _UNITS) // _ROUNDS, 0
        if self._basis is None or not count:
            return 0
        sample = data[random_stretches(len(data), _GROWTH_ROWS, generator, length=20)]
        for _ in range(_ROUNDS):
            phi, difference = self.system(sample, gamma)
            weights = _inverse(phi.T @ difference) @ (sample.reward @ phi)
            errors = discounted_sums(sample.reward - difference @ weights, _LAM * gamma * sample.continues)
            added = self._basis.grow(self._basis.points(sample.state), errors[:, None], count, generator)
        return added


def _inverse(matrix: Tensor) -> Tensor:
    """The inverse with a ridge on all but the constant feature, so that a reward offset only shifts the values."""
    ridge = torch.full_like(matrix[0], _RIDGE)
    ridge[0] = 0
    return ridge_inverse(matrix, ridge)(torch.eye(len(matrix)).to(matrix))


def _balanced(phi: Tensor, probs: Tensor, action: Tensor, weight: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Instrumental variables that give the logged actions the proportions in which a stochastic policy takes them.

    They correct φ·π/μ for the errors in μ. The transitions that took the policy's r-th likeliest action are reweighted
    until their sums of φφᵀ equal those of all the states, weighted by that action's probability. Which actions were
    drawn then adds no noise, so the function that is also returned takes their part out of TD errors.
    """
    shares, order = probs.sort(dim=1, descending=True, stable=True)
    used, rank = weight > 0, taken(order.argsort(1), action)
    own, instruments, groups = phi[used], phi[used] * weight[used, None], []
    for place in rank[used].unique().tolist():
        rows = rank[used] == place
        weighted = instruments[rows]
        solver = weighted @ _inverse(weighted.T @ own[rows])
        instruments[rows] = solver @ ((shares[:, place, None] * phi).T @ phi)
        groups.append((rows, solver))

    def without_advantages(errors: Tensor) -> Tensor:
        errors = errors.clone()
        for rows, solver in groups:
            if rows.sum() > _FITTED * phi.shape[1]:
                leverage = torch.linalg.vecdot(solver, own[rows]).clamp(0, _MAX_LEVERAGE)
                errors[rows] = (errors[rows] - own[rows] @ (errors[rows] @ solver)) / (1 - leverage).sqrt()
        return errors

    return instruments, without_advantages
