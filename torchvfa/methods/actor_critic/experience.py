"""Sampling from the replay buffer, and statistics of the recorded rewards."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.data import Transitions
from torchvfa.functional import Bounds, discounted_sums, return_bounds
from torchvfa.linalg import least_squares

_STRETCH = 50  # consecutive transitions: longer than a rollout, so that most rollouts have recorded errors to add
_YOUNG = 0.05  # the newest share of the buffer, beyond which a segment's chance falls as one over its age
_SLOWER = 0.75  # a quantile over the state variables: about half are velocities, which change faster than positions
_TRAVEL = 1.3  # standard deviations that such a variable would cover in a rollout, at its usual speed
_SHORTEST_ROLLOUT = 6  # steps. With fewer, the actor depends on the critic's gradient alone
_UNEXPLAINED = 1e-4  # of the largest reward: above float32's rounding and the ridge of the fit
_TRIALS = 201  # values of each coordinate, which places the best within half a percent of the half-range
_WINDOW = 50  # steps over which rewards are averaged, so that a single large one does not widen the bounds much
_HEADROOM = 0.5  # of the range of returns so far, by which a better policy may exceed it


def recent_sample(data: Transitions, size: int, generator: torch.Generator, *, evenly: bool) -> Transitions:
    """At most ``size`` transitions in their order, drawn in segments: ``evenly``, or the newer ones more often."""
    if len(data) <= size:
        return data
    count = math.ceil(len(data) / _STRETCH)
    chances = torch.ones(count) if evenly else 1 / (torch.arange(count) / count + _YOUNG)
    drawn = torch.multinomial(chances, size // _STRETCH, generator=generator)
    rows = len(data) - 1 - (drawn[:, None] * _STRETCH + torch.arange(_STRETCH)).flatten()
    return data[rows[rows >= 0].sort().values.to(data.reward.device)]


def rollout_length(data: Transitions, longest: int) -> int:
    """The steps in which the slower state variables change by a little over a standard deviation, up to ``longest``.

    With a short time step, a few steps show little of an action's effect. With a long one, the model's errors and the
    gradients of unstable dynamics grow quickly.
    """
    spread, change = data.state.std(0, correction=0), (data.next_state - data.state).square().mean(0).sqrt()
    moves = (change > 0) & (spread > 0)
    steps = _TRAVEL * float((spread / change)[moves].quantile(_SLOWER)) if moves.any() else 0
    return min(max(round(min(steps, longest)), _SHORTEST_ROLLOUT), longest)


def best_constant_action(data: Transitions, action: Tensor) -> tuple[Tensor, float] | None:
    """The best ``(m,)`` action and its reward, if no episode has terminated and rewards depend on the action alone.

    This is the case before a sparse reward is first found, when the data show only a quadratic or absolute action
    cost. Otherwise the result is None.
    """
    if data.terminated.any():
        return None
    terms = pad(_cost_terms(action.double()).flatten(1), (0, 1), value=1.0)
    weights = least_squares(terms, data.reward[:, None])[:, 0]
    weights += least_squares(terms, (data.reward - terms @ weights)[:, None])[:, 0]  # removes the ridge's bias
    if (data.reward - terms @ weights).abs().max() > _UNEXPLAINED * data.reward.abs().max():
        return None
    trials = torch.linspace(-1, 1, _TRIALS)[:, None].to(action).clamp(*action.aminmax(dim=0))
    gains, best = (_cost_terms(trials.double()) * weights[:-1].view(action.shape[1], -1)).sum(2).max(0)
    return trials.gather(0, best[None])[0], float(gains.sum() + weights[-1])


def _cost_terms(action: Tensor) -> Tensor:
    return torch.stack([action, action.square(), action.abs()], -1)


def plausible_values(data: Transitions, gamma: float) -> Bounds:
    """Bounds on values: those that the rewards allow, narrowed to a margin around the best and worst recorded returns.

    Without them, errors of the model could predict a rare bonus at every step.
    """
    discount, goes_on = data.discount(gamma), data.continues.double()
    allowed = return_bounds(data.reward, discount)
    carry = discount * goes_on * (1 - 1 / _WINDOW)
    reward, spent = discounted_sums(torch.stack([data.reward, 1 - discount], 1), carry).T
    low, high = return_bounds(reward, 1 - spent)
    room = _HEADROOM * (high - low)
    return Bounds(max(allowed.low, low - room), min(allowed.high, high + room))
