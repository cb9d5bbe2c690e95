"""Multinomial logistic regression, with a share of choices made at random."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_NEWTON_STEPS = 25  # on separable data each step doubles the margin, until the ridge stops it
_CONJUGATE_STEPS = 12  # with each action's own curvature as the preconditioner
_HALVINGS = 8
_ENOUGH = 0.5  # nats over all the data: far below what one more parameter gains by chance


class Choices(NamedTuple):
    """Distinct states, and the actions chosen in them. Actions run along the first axis, which is faster.

    Attributes:
        phi: ``(n, k)`` features.
        counts: ``(n_actions, n)``, how often each action was chosen.
        barred: ``(n_actions, n)``, added to the logits: zero, or very negative where an action is not legal.
    """

    phi: Tensor
    counts: Tensor
    barred: Tensor

    def shares(self, weights: Tensor) -> Tensor:
        """The ``(n_actions, n)`` probabilities of a softmax with ``(n_actions, k)`` weights."""
        return self._log_shares(weights).exp_()

    def loss(self, weights: Tensor, epsilon: float = 0.0) -> float:
        """Minus the log-likelihood, if a share ``epsilon`` of the choices is uniformly random."""
        logs = self._log_shares(weights)
        if epsilon:
            logs = logs.exp_().lerp_(self.barred.softmax(0), epsilon).log_()
        return -float((self.counts * logs).sum(dtype=torch.float64))

    def deliberate(self, weights: Tensor, epsilon: float) -> "Choices":
        """The choices, each weighted by the probability that it was not a random one."""
        own = (1 - epsilon) * self.shares(weights)
        return self._replace(counts=self.counts * own / (own + epsilon * self.barred.softmax(0)))

    def _log_shares(self, weights: Tensor) -> Tensor:
        return self.barred.addmm(weights, self.phi.T).log_softmax(0).clamp_min_(-40)  # subnormal numbers are slow


def fit_softmax(choices: Choices, weights: Tensor, ridge: Tensor) -> Tensor:
    """The ``(n_actions, k)`` weights of greatest likelihood under a ``(k,)`` ridge, starting from ``weights``."""
    for _ in range(_NEWTON_STEPS):
        weights, gain = _newton_step(choices, weights, ridge)
        if gain < _ENOUGH:
            break
    return weights


def fit_mixture(choices: Choices, weights: Tensor, ridge: Tensor) -> tuple[Tensor, float]:
    """The weights and the share ε of random choices, by expectation maximisation from a plain softmax."""
    chosen, total = choices.counts, float(choices.counts.sum())
    epsilon = max(float(1 - chosen.gather(0, choices.shares(weights).argmax(0)[None]).sum() / total), 1e-3)
    epsilon, loss = min(epsilon, 0.9), torch.inf
    for _ in range(_NEWTON_STEPS):
        weights = _newton_step(choices.deliberate(weights, epsilon), weights, ridge)[0]
        epsilon = min(max(1 - float(choices.deliberate(weights, epsilon).counts.sum()) / total, 1e-6), 0.99)
        previous, loss = loss, choices.loss(weights, epsilon)
        if previous - loss < max(_ENOUGH, 5e-4 * loss):
            break
    return weights, epsilon


def _newton_step(choices: Choices, weights: Tensor, ridge: Tensor) -> tuple[Tensor, float]:
    """The weights after one damped Newton step, and the fall in the loss."""
    phi, shares = choices.phi, choices.shares(weights)
    expected = shares * choices.counts.sum(0)

    def curvature(direction: Tensor) -> Tensor:
        change = direction @ phi.T
        return (change.sub_((shares * change).sum(0)).mul_(expected) @ phi).addcmul_(ridge, direction)

    def cost(trial: Tensor) -> float:
        return choices.loss(trial) + float((ridge * trial.square()).sum()) / 2

    blocks = torch.stack([(phi.T * variance) @ phi for variance in expected * (1 - shares)]).double()
    blocks.diagonal(0, 1, 2).mul_(1 + 1e-4).add_(ridge)  # more than float32's rounding of the sums
    inverses = torch.cholesky_inverse(torch.linalg.cholesky(blocks)).float()
    slope = (choices.counts - expected) @ phi - ridge * weights
    step, before = _conjugate_gradients(curvature, inverses, slope), cost(weights)
    for _ in range(_HALVINGS):
        if (after := cost(weights + step)) < before:
            return weights + step, before - after
        step /= 2
    return weights, 0.0


def _conjugate_gradients(product: Callable[[Tensor], Tensor], inverses: Tensor, target: Tensor) -> Tensor:
    """An approximate x with product(x) = target, preconditioned by a block of ``inverses`` for each row of x."""
    solution, direction, residual, size = torch.zeros_like(target), torch.zeros_like(target), target.clone(), 1.0
    for step in range(_CONJUGATE_STEPS):
        guess = (inverses @ residual[:, :, None])[:, :, 0]
        previous, size = size, float((residual * guess).sum())
        if not step:
            enough = 1e-2 * size
        direction = guess + size / previous * direction
        if size <= enough or (bend := float((direction * (image := product(direction))).sum())) <= 0:
            break
        solution += size / bend * direction
        residual -= size / bend * image
    return solution
