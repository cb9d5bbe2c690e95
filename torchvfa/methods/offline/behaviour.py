"""Behaviour cloning: an estimate of the policy that made the logs."""

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.data.sampling import spread_rows
from torchvfa.data.states import distinct_rows
from torchvfa.methods.offline.basis import Basis
from torchvfa.methods.offline.softmax import Choices, fit_mixture, fit_softmax
from torchvfa.serialization import FittedModule

_ENTRIES = 100_000  # distinct states times actions: enough to place a boundary to a thousandth of the data
_FEWEST_SITUATIONS = 4000
_GROWTH, _MAX_ROUNDS = 10, 8  # the units that each growth step adds, and the most steps
_LINEAR_RIDGE, _UNIT_RIDGE = 1e-5, 1e-3  # a rule with many thresholds needs slopes in the hundreds
_BARRED = -1e4  # a logit below any other


class LoggedPolicy(FittedModule):
    """The probability of each logged action: a softmax on a `Basis`, mixed with a share of random actions.

    The linear part reproduces a threshold rule exactly, and extrapolates it beyond the data. Units are added for as
    long as they pass Akaike's information criterion.

    Attributes:
        weights: ``(k, n_actions)``.
        logged: ``(n_actions,)``, true at the actions that were ever taken.
        epsilon: The share of random actions.
    """

    weights: Tensor
    logged: Tensor
    epsilon: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.basis = Basis()
        self.register_fitted("weights", "epsilon")
        self.register_fitted("logged", dtype=torch.bool)

    def forward(self, points: Tensor, mask: Tensor | None = None) -> Tensor:
        """The ``(n, n_actions)`` probabilities at the basis's ``points``, among the actions that ``mask`` allows."""
        barred = (~self.logged).double() * _BARRED
        barred = barred if mask is None else barred.where(mask, -torch.inf)
        deliberate = (self.basis(points) @ self.weights.double() + barred).softmax(-1)
        return deliberate + self.epsilon * (barred.softmax(-1) - deliberate)

    def likeliest(self, state: Tensor, mask: Tensor | None = None) -> Tensor:
        """The ``(n,)`` most probable actions at ``(n, d)`` states. This policy is behaviour cloning."""
        return self(self.basis.points(state), mask).argmax(1)

    def fit(self, data: Transitions, generator: torch.Generator) -> None:
        """Learn from the actions that ``data`` took."""
        assert data.action is not None and data.spaces.n_actions is not None
        self.logged = data.action.bincount(minlength=data.spaces.n_actions) > 0
        self.basis.start(data.state)
        points, choices = self._situations(data)
        weights = fit_softmax(choices, choices.phi.new_zeros(len(choices.counts), choices.phi.shape[1]), self._ridge())
        for _ in range(_MAX_ROUNDS):
            grown = self._grown(points, choices, weights, generator)
            if grown is None:
                break
            choices, weights = grown
        epsilon, loss = 0.0, choices.loss(weights)
        if loss > weights.numel():
            mixture = fit_mixture(choices, weights, self._ridge())
            if choices.loss(*mixture) < loss - weights.numel():
                weights, epsilon = mixture
        self.epsilon = points.new_tensor(epsilon)
        self.weights = points.new_zeros(weights.shape[1], len(self.logged))
        self.weights[:, self.logged] = weights.T.double()

    def _situations(self, data: Transitions) -> tuple[Tensor, Choices]:
        """The distinct states, with their masks, and how often each logged action was taken in each."""
        assert data.action is not None
        mask = data.action_mask
        first, number = distinct_rows(data.state if mask is None else torch.cat([data.state, mask], 1))
        size = int(self.logged.sum())
        counts = torch.zeros(size, len(first), device=first.device)
        counts.index_put_(((self.logged.cumsum(0) - 1)[data.action], number), counts.new_ones(()), accumulate=True)
        kept = spread_rows(len(first), max(_ENTRIES // size, _FEWEST_SITUATIONS), first.device)
        first, counts = first[kept], counts[:, kept]
        barred = 0 * counts if mask is None else (~mask[first][:, self.logged].T * _BARRED).contiguous()
        points = self.basis.points(data.state[first])
        return points, Choices(self._features(points), counts, barred)

    def _grown(
        self, points: Tensor, choices: Choices, weights: Tensor, generator: torch.Generator
    ) -> tuple[Choices, Tensor] | None:
        """The features and weights with more units, or None if those fail Akaike's information criterion."""
        loss, (size, width) = choices.loss(weights), weights.shape
        if loss <= _GROWTH * size / 2:
            return None
        visits = choices.counts.sum(0)
        errors = (choices.counts - visits * choices.shares(weights)) / visits.sqrt()
        self.basis.grow(points, errors.T.double(), _GROWTH, generator)
        choices = choices._replace(phi=self._features(points))
        added = choices.phi.shape[1] - width
        weights = fit_softmax(choices, torch.nn.functional.pad(weights, (0, added)), self._ridge())
        if loss - choices.loss(weights) > added * (size + 1):  # a unit's centre and width count as two parameters
            return choices, weights
        self.basis.truncate(width)
        return None

    def _features(self, points: Tensor) -> Tensor:
        phi = self.basis(points).float()
        return phi.masked_fill_(phi.abs() < 1e-7, 0)  # their products would be subnormal

    def _ridge(self) -> Tensor:
        ridge = [_LINEAR_RIDGE] * (1 + len(self.basis.center)) + [_UNIT_RIDGE] * len(self.basis.centers)
        return torch.tensor(ridge, device=self.logged.device)
