"""Policy iteration in the learned model, by least-squares updates of the critic and the actor."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.adapt.directional import Examples, nudge, refit
from torchvfa.functional import Bounds
from torchvfa.methods.actor_critic.imagination import Rollouts, imagine
from torchvfa.methods.actor_critic.model import Experience, Simulator
from torchvfa.nn.directional import DirectionalNetwork

_SWEEP_STARTS, _SHAPING_STARTS = 320, 640  # rollouts: two for each weight, and twice that to fit the directions too
_SHAPING_STEPS = 60  # of Adam in a round
_CRITIC_SHARE, _ACTOR_SHARE = 0.8, 0.6  # of the capacity: they have fewer outputs than the model
_CRITIC_RIDGE, _ACTOR_RIDGE = 1e-4, 1e-4  # larger than the model's, because the actor exploits a rough critic
_DAMPING = 2e-4  # the weight of about one simulated step: outputs at unvisited states stay as they were
_STEP = 0.1  # the typical change of a logit in a sweep
_NEWTON_SHARE = 0.2  # the largest step, as a share of Newton's: the curvature is only an average over states
_LOOKAHEAD = 2.0  # the actor's units are chosen to fit a change of this many such steps
_BLEND = 0.35  # of the latest actor in the average: the errors of about five rounds cancel, at a lag of two
_REACH = 5.0  # the largest logit: it saturates an action, and can come back within a few rounds
_SATURATED = 0.99  # a logged action at its bound has an infinite logit
_LEAST_NOISE, _MOST_NOISE = 0.05, 0.3  # in half-ranges: enough to tell an action's effect, and little enough to steer
_NOISE_EFFECT = 0.02  # noise should move a return by about this share of the values' spread


class Tether(NamedTuple):
    """A quadratic penalty on the distance of the actor's logits from those of ``anchor``, or from zero.

    At a distance of ``reach``, its gradient cancels a typical value gradient.
    """

    anchor: DirectionalNetwork | None = None
    reach: Tensor | float = _REACH

    @classmethod
    def to_logged(
        cls, anchor: DirectionalNetwork, data: Experience, capacity: int, generator: torch.Generator
    ) -> "Tether":
        """Refit ``anchor`` to the logged actions, and set the reach to the root mean square error of that fit."""
        logits = data.action.clamp(-_SATURATED, _SATURATED).atanh()
        examples, capacity = Examples(data.points, logits, data.weights), math.ceil(_ACTOR_SHARE * capacity)
        refit(anchor, examples, generator, capacity=capacity, ridge=_ACTOR_RIDGE, steps=_SHAPING_STEPS)
        return cls(anchor, (logits - anchor.in_chunks(data.points)).square().mean(0).sqrt())

    def changes(self, rollouts: Rollouts, direction: Tensor) -> Tensor:
        """How the logits should move, given a ``direction`` of ascent of about unit size."""
        offsets = rollouts.logits - (0 if self.anchor is None else self.anchor.in_chunks(rollouts.points))
        rate = (_STEP / torch.as_tensor(self.reach).to(offsets)).clamp_max(1 / _LOOKAHEAD)
        return rate * (self.reach * direction - offsets)


@dataclass
class Improvement:
    """One round's updates of ``actor`` and ``critic``, from rollouts that start at the states of ``data``."""

    actor: DirectionalNetwork
    critic: DirectionalNetwork
    simulator: Simulator
    data: Experience
    tether: Tether
    generator: torch.Generator
    gamma: float
    lam: float
    horizon: int
    bounds: Bounds
    noise: float

    def reshape(self, capacity: int) -> None:
        """A sweep that also fits the directions of both networks, and grows and prunes their units."""
        rollouts = self._imagine(_SHAPING_STARTS)
        changes = self.tether.changes(rollouts, ascent_direction(rollouts))
        refit(
            self.critic,
            Examples(rollouts.points, rollouts.returns[:, None], rollouts.survival),
            self.generator,
            capacity=math.ceil(_CRITIC_SHARE * capacity),
            ridge=_CRITIC_RIDGE,
            steps=_SHAPING_STEPS,
        )
        refit(
            self.actor,
            Examples(rollouts.points, rollouts.logits + _LOOKAHEAD * changes, rollouts.survival),
            self.generator,
            capacity=math.ceil(_ACTOR_SHARE * capacity),
            ridge=_ACTOR_RIDGE,
            steps=_SHAPING_STEPS,
            final_targets=rollouts.logits + changes,
        )

    def sweep(self) -> Rollouts:
        """Fit the critic to the λ-returns of new rollouts, and move the actor up their gradients."""
        rollouts = self._imagine(_SWEEP_STARTS)
        errors = Examples(rollouts.points, (rollouts.returns - rollouts.values)[:, None], rollouts.survival)
        changes = errors._replace(targets=self.tether.changes(rollouts, ascent_direction(rollouts)))
        nudge(self.critic, rollouts.critic_activations, errors, damping=_DAMPING)
        nudge(self.actor, rollouts.actor_activations, changes, damping=_DAMPING)
        return rollouts

    def blend_into(self, average: DirectionalNetwork, rollouts: Rollouts) -> None:
        """Move ``average`` part of the way to the actor, and give it the actor's units."""
        behind = (1 - _BLEND) * (average(rollouts.points) - self.actor(rollouts.points))
        average.load_state_dict(self.actor.state_dict())
        nudge(
            average, rollouts.actor_activations, Examples(rollouts.points, behind, rollouts.survival), damping=_DAMPING
        )

    def affordable_noise(self, rollouts: Rollouts) -> float:
        """The size of exploration noise for this task: large if actions have little effect on returns, else small.

        It is at least the share of the rewards' variance that the model misses, so that reward noise cannot hide it.
        """
        spread = rollouts.values.chunk(self.horizon)[0].double().std(correction=0)
        size = _NOISE_EFFECT * spread / _typical_ascent(rollouts)
        return min(max(float(size.nan_to_num(_MOST_NOISE)), self.simulator.reward_error, _LEAST_NOISE), _MOST_NOISE)

    def _imagine(self, n: int) -> Rollouts:
        points, action = self.data[:2]
        rows = torch.multinomial(self.data.weights.cpu(), n, replacement=True, generator=self.generator).to(
            points.device
        )
        noise = self.noise * torch.randn(self.horizon, n, action.shape[1], generator=self.generator).to(points)
        backup = {"gamma": self.gamma, "lam": self.lam}
        return imagine(self.simulator, self.actor, self.critic, points[rows], rows, noise, bounds=self.bounds, **backup)


def _typical_ascent(rollouts: Rollouts) -> Tensor:
    """A robust mean of the gradients' sizes. The few huge ones, just before a termination, do not dominate it."""
    roots, shares = rollouts.ascent.double().square().mean(1).pow(0.25), rollouts.survival / rollouts.survival.sum()
    return (roots * shares).sum().square()


def ascent_direction(rollouts: Rollouts) -> Tensor:
    """The gradients, scaled so that a typical one has size 1 and none exceeds √2, or smaller near an optimum.

    A step of fixed size would jump back and forth across an optimum. The regression of the gradients on the action
    noise estimates the return's curvature along each action coordinate, and the step is limited by Newton's.
    """
    ascent, noise, weights = rollouts.ascent.double(), rollouts.noise.double(), rollouts.survival.double()
    sizes = ((ascent.square().mean(1, keepdim=True) + _typical_ascent(rollouts).square()) / 2).sqrt()
    direction = (ascent / sizes).nan_to_num(0)
    curvature = -(weights @ (direction * noise)) / (weights @ noise.square())
    return (direction / (_STEP * curvature / _NEWTON_SHARE).clamp_min(1)).float()
