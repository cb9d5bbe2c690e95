"""Short rollouts of the policy in the learned model, with their λ-returns and value gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvfa.functional import Bounds, lambda_returns
from torchvfa.methods.actor_critic.model import Simulator
from torchvfa.nn.directional import DirectionalNetwork, Linearization


class Rollouts(NamedTuple):
    """The ``horizon·n`` imagined steps from ``n`` starts, with all the first steps first.

    Attributes:
        points: Where each step begins.
        survival: The chance that the episode has lasted until then. It is never quite zero.
        logits, actor_activations: The actor's outputs and features at the points. The action is tanh(logits).
        values, critic_activations: The critic's outputs and features at the points.
        returns: The λ-returns.
        ascent: The gradient of each return with respect to the step's own action.
        noise: The noise that was added to each action.
    """

    points: Tensor
    survival: Tensor
    logits: Tensor
    actor_activations: Tensor
    values: Tensor
    critic_activations: Tensor
    returns: Tensor
    ascent: Tensor
    noise: Tensor


def imagine(
    simulator: Simulator,
    actor: DirectionalNetwork,
    critic: DirectionalNetwork,
    starts: Tensor,
    rows: Tensor,
    noise: Tensor,
    *,
    gamma: float,
    lam: float,
    bounds: Bounds,
) -> Rollouts:
    """Follow the actor from the ``starts`` of recorded transitions ``rows``, with ``(horizon, n, m)`` action noise.

    The gradient runs back through the model, the actor and the critic, as in stochastic value gradients (Heess et al.,
    2015). It ignores all clipping, so that an action at its bound can leave it again.
    """
    (horizon, n, _), visited = noise.shape, [starts]
    choices: list[Linearization] = []
    rewards, derivatives = [], []
    for shake in noise:
        choices.append(actor.linearize(visited[-1]))
        points, reward, gradients = simulator.step(
            visited[-1], (choices[-1].outputs.tanh() + shake).clamp_(-1, 1), rows
        )
        rows = simulator.following[rows]
        visited.append(points)
        rewards.append(reward)
        derivatives.append(gradients)

    points = torch.cat(visited)
    values, critic_activations, pull_back = critic.linearize(points)
    next_value = values.view(-1, n)[1:].clamp(*bounds)
    next_slope = pull_back(torch.ones_like(values)).view(horizon + 1, n, -1)[1:]
    ending, ending_slope, final_reward = (part.unflatten(0, (horizon, n)) for part in simulator.endings(points[n:]))
    reward, lasting = torch.stack(rewards), 1 - ending
    trace = torch.full_like(reward, lam)
    trace[-1] = 0
    steps = {"reward": reward.lerp(final_reward, ending), "discount": gamma * lasting, "next_value": next_value}
    returns = lambda_returns(trace=trace.T.flatten(), **{name: part.T.flatten() for name, part in steps.items()})
    returns = returns.view(n, horizon).T

    gain_by_ending = final_reward - reward - gamma * next_value.lerp(returns.roll(-1, 0), trace)
    ascents, slope = [], next_slope[-1]  # `slope` is the gradient of the next step's return at its point
    for t in reversed(range(horizon)):
        goes_on = lasting[t, :, None]
        onward = gamma * next_slope[t].lerp(slope, lam) * goes_on + gain_by_ending[t, :, None] * ending_slope[t]
        slope, ascent = derivatives[t](onward, goes_on)
        slope += choices[t].pull_back(ascent * (1 - choices[t].outputs.tanh().square()))
        ascents.append(ascent)

    return Rollouts(
        points=points[:-n],
        survival=torch.cat([torch.ones_like(lasting[:1]), lasting[:-1].cumprod(0)]).flatten().clamp_min(1e-6),
        logits=torch.cat([choice.outputs for choice in choices]),
        actor_activations=torch.cat([choice.activations for choice in choices]),
        values=values[:-n, 0],
        critic_activations=critic_activations[:-n],
        returns=returns.flatten(),
        ascent=torch.cat(ascents[::-1]),
        noise=noise.flatten(0, 1),
    )
