"""The calls of `refit_last_layer` for the critic of each Stable-Baselines3 algorithm."""

from typing import Any

import torch
from torch import Tensor, nn

from torchvfa.data import Transitions
from torchvfa.linalg import root_mean_square
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.last_layer import refit_last_layer
from torchvfa.sb3.algorithms import StateValue, advantages, next_actions
from torchvfa.sb3.experience import Rollouts
from torchvfa.sb3.observations import Flatten, Unflatten

# Twenty iterations propagate a reward twenty steps back. The strong prior limits maximisation bias, and sharing keeps
# the value of a rarely taken action from lagging behind the others.
_Q_OPTIONS: dict[str, Any] = {"sweeps": 20, "prior": 0.3, "shared": 100}
# Evaluating one policy takes no maximum, so these priors are weak.
_CRITIC_OPTIONS: dict[str, Any] = {"sweeps": 20, "prior": 0.01}
_VALUE_OPTIONS: dict[str, Any] = {"method": "lstd", "prior": 0.01}


def refit_q_network(model: Any, batch: Any, options: dict[str, Any]) -> Diagnostics:
    """Fitted Q iteration for a DQN, whose target becomes a copy of it."""
    flatten, unflatten = Flatten(), Unflatten(batch.observations)
    columns = {"state": flatten(batch.observations), "next_state": flatten(batch.next_observations)}
    data, gamma = _transitions(model, batch, action=batch.actions, reward=batch.rewards, **columns)
    network, target = nn.Sequential(unflatten, model.q_net), nn.Sequential(unflatten, model.q_net_target)
    return refit_last_layer(network, data, gamma=gamma, target=target, **_Q_OPTIONS | options)


def shrink_initial_values(model: Any, batch: Any) -> None:
    """Scale an untrained DQN's values to rewards that are smaller than 1, as ``VecNormalize`` makes them.

    A refit changes the gaps between action values slowly, so initial gaps far larger than the rewards would persist.
    """
    if 0 < (size := root_mean_square(batch.rewards)) < 1:
        for parameter in model.q_net.q_net[-1].parameters():
            parameter.mul_(size)


def refit_critics(model: Any, batch: Any, options: dict[str, Any]) -> Diagnostics:
    """Evaluate the actor of SAC or TD3 in each critic, as V on state-action pairs, and copy it to the target.

    The entropy bonus is added to the reward, and so is the difference between the critics' minimum and their mean.
    """
    flatten, unflatten = Flatten(), Unflatten(batch.observations)
    next_action, bonus = next_actions(model, batch.next_observations)
    next_values = torch.cat(model.critic_target(batch.next_observations, next_action), 1)
    bonus = bonus + next_values.amin(1, True) - next_values.mean(1, True)
    data, gamma = _transitions(
        model,
        batch,
        state=torch.cat([flatten(batch.observations), batch.actions], 1),
        next_state=torch.cat([flatten(batch.next_observations), next_action], 1),
        reward=batch.rewards
        + (1 - batch.dones) * (model.gamma if batch.discounts is None else batch.discounts) * bonus,
    )
    reports = []
    for index in range(model.critic.n_critics):
        network, target = (_PairValue(critic, index, unflatten) for critic in (model.critic, model.critic_target))
        reports.append(refit_last_layer(network, data, gamma=gamma, target=target, **_CRITIC_OPTIONS | options))
    return max(reports, key=lambda report: report["value/bellman_error"])


def refit_state_value(model: Any, data: Transitions, rollouts: Rollouts, options: dict[str, Any]) -> Diagnostics:
    """LSTD(λ) for PPO or A2C. The coming update then takes its advantages from the new critic."""
    critic = StateValue(model.policy, rollouts.unflatten)
    options = _VALUE_OPTIONS | options
    options.setdefault("lam", model.gae_lambda if options["method"] == "lstd" else 0)
    report = refit_last_layer(critic, data, gamma=model.gamma, **options)
    rollouts.rewrite(*advantages(model, critic, data))
    return report


def _transitions(model: Any, batch: Any, **columns: Any) -> tuple[Transitions, float]:
    """A replayed batch and its discount. Of n-step returns, those that a time limit cut short are left out."""
    data = Transitions(terminated=batch.dones, **columns)
    if batch.discounts is None:
        return data, model.gamma
    gamma = float(batch.discounts.min())
    return data[data.terminated | (batch.discounts[:, 0] == gamma)], gamma


class _PairValue(nn.Module):
    """One of the critics of SAC or TD3, from a flat state joined to an action to its ``(n, 1)`` value."""

    def __init__(self, critic: Any, index: int, unflatten: Unflatten) -> None:
        super().__init__()
        self.critic, self.index, self.unflatten = critic, index, unflatten

    def forward(self, pairs: Tensor) -> Tensor:
        critic, size = self.critic, self.critic.action_space.low.size
        features = critic.extract_features(self.unflatten(pairs[:, :-size]), critic.features_extractor)
        return critic.q_networks[self.index](torch.cat([features, pairs[:, -size:]], 1))
