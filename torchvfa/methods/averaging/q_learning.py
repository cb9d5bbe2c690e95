"""Q-learning steps on values held at basis points: the plain rule, and one without maximisation bias.

The step size is s/(Σs + m·visits), for a transition's similarity s to a point and its sum Σs over the mini-batch. The
plain rule has m = 1 − γ, because with the usual m = 1 the initial values would fade only as visits^(γ − 1). Such long
steps leave much noise in the values. The maximum of noisy values is too high, and bootstrapping adds up that excess.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchvfa.functional import Bounds, effective_horizon, return_bounds
from torchvfa.methods.core import TDTargets
from torchvfa.nn.interpolators.base import Stencil

_LONGEST_HORIZON = 100  # with a longer one, the step size would fall too slowly to average any noise
_LONGEST_MEMORY = 0.5  # m for gaps that are pure noise. Its variance is within a third of the sample mean's
_REFRESH = 8  # mini-batches between estimates of the noise, each of which reads the whole table


@dataclass(frozen=True)
class Batch:
    """``n`` transitions, in terms of the basis points.

    Attributes:
        pairs: Each transition's similarity to the entries of the flattened ``(k, n_actions)`` table.
        successors: The interpolation weights at the next states.
        targets: The rewards, the discounts, and the policy or the masks at the next states.
    """

    pairs: Stencil
    successors: Stencil
    targets: TDTargets

    def split(self, size: int) -> list["Batch"]:
        """The same transitions, ``size`` at a time."""
        parts = self.pairs.split(size), self.successors.split(size), self.targets.split(size)
        return [Batch(*part) for part in zip(*parts, strict=True)]


def q_learning(weights: Tensor, visits: Tensor, data: Batch, *, gamma: float, batch_size: int) -> None:
    """Update the ``(k, n_actions)`` ``weights`` and ``visits`` in place, with new targets for each mini-batch."""
    memory = 1 / effective_horizon(gamma, _LONGEST_HORIZON)
    for batch in data.split(batch_size):
        (index, similarity), target = batch.pairs, batch.targets(batch.successors.read_fast(weights))
        before, added = _count(visits, index, similarity)
        steps = similarity / added.add_(before, alpha=memory)
        weights.put_(index, (target[:, None] - weights.take(index)).mul_(steps), accumulate=True)


def denoised_q_learning(
    weights: Tensor, noise: Tensor, visits: Tensor, data: Batch, signs: Tensor, *, gamma: float, batch_size: int
) -> None:
    """`q_learning` for the greedy policy, with two changes that vanish where the targets have no noise.

    A table ε takes the same steps as θ, on the same TD errors with random signs. It has the variance of θ's noise and
    is uncorrelated with it, so θ + ε and θ − ε are uncorrelated estimates. As in double Q-learning, each values the
    other's greedy action. Unlike there, θ learns from all of the data.

    And the more the gaps between actions consist of noise, the shorter the step on the action taken. The rest of the
    step goes to all actions of the point alike, so that values propagate as fast as before.

    Args:
        weights, noise, visits: θ, ε and the summed similarities, each ``(k, n_actions)``. All are updated in place.
        signs: ``(n,)``, independent draws of ±1.
    """
    n_actions, memory = weights.shape[1], 1 / effective_horizon(gamma, _LONGEST_HORIZON)
    bounds = Bounds.of(weights).union(return_bounds(data.targets.reward, data.targets.discount))  # so it cannot diverge
    # One tensor holds θ, ε and the shift common to all actions, so that a mini-batch reads it once and writes it once.
    # `counts` has the same layout: an entry's visits are in θ's column, and the point's in the last.
    table = torch.cat([weights, noise, torch.zeros_like(weights[:, :1])], 1)
    counts = torch.cat([visits, torch.zeros_like(visits), visits.sum(1, keepdim=True)], 1)
    one = torch.eye(n_actions).to(table)
    to_estimates = torch.cat([one.repeat(1, 2), torch.cat([one, -one], 1), torch.ones_like(one[:1]).repeat(1, 2)])
    point = data.pairs.index.div(n_actions, rounding_mode="trunc")
    own = torch.add(data.pairs.index, point, alpha=n_actions + 1)
    places = torch.stack([own, own + n_actions, point * table.shape[1] + 2 * n_actions])
    batches = zip(data.split(batch_size), places.split(batch_size, 1), signs[:, None].split(batch_size), strict=True)
    for number, (batch, index, sign) in enumerate(batches):
        if number % _REFRESH == 0:
            gap_memory = memory + (1 - memory) * _LONGEST_MEMORY * _noise_share(*table[:, :-1].chunk(2, 1))
        similarity, targets = batch.pairs.weights, batch.targets
        estimates = (batch.successors.read_fast(table) @ to_estimates).view(-1, 2, n_actions)
        value = _double_estimate(estimates, targets.next_mask).clamp_(*bounds)
        target = torch.addcmul(targets.reward, targets.discount, value)

        before, added = _count(counts, index[::2], similarity.expand(2, -1, -1))
        fast, slow = added.add(before, alpha=memory), added[0].add(before[0], alpha=gap_memory)
        theta, epsilon, shift = table.take(index)
        errors = (target[:, None] - theta).sub_(shift)
        # After steps of size α, an error has 1/(1 − α/2) times the variance of the target, because θ is noisy too.
        signed = (added[0] / slow).mul_(-0.5).add_(1).sqrt_().mul_(errors).mul_(sign)
        changes = torch.stack([errors, signed.sub_(epsilon), (slow - fast[0]).div_(fast[1]).mul_(errors)])
        table.put_(index, changes.mul_(similarity / slow), accumulate=True)
    weights.copy_(table[:, :n_actions] + table[:, -1:])
    noise.copy_(table[:, n_actions:-1])
    visits.copy_(counts[:, :n_actions])


def _double_estimate(estimates: Tensor, mask: Tensor | None) -> Tensor:
    """V from ``(n, 2, n_actions)`` estimates of Q: the mean of each one's value for the other's best legal action."""
    legal = estimates if mask is None else estimates.where(mask[:, None], -math.inf)
    return estimates.gather(2, legal.max(2, keepdim=True).indices.flip(1)).mean((1, 2))


def _noise_share(weights: Tensor, noise: Tensor) -> float:
    """The size of the noise in the gaps between actions, as a share of the size of those gaps."""
    noise_size, size = (float((table - table.mean(1, keepdim=True)).norm()) for table in (noise, weights))
    return min(noise_size / size, 1) if size else 0.0


def _count(visits: Tensor, index: Tensor, similarity: Tensor) -> tuple[Tensor, Tensor]:
    """Add a mini-batch to ``visits``. Return, at each index, the visits before it and its own, which are positive."""
    before = visits.take(index)
    visits.put_(index, similarity, accumulate=True)
    return before, visits.take(index).sub_(before).clamp_min_(1e-300)
