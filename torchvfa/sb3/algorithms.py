"""Access to each Stable-Baselines3 algorithm's networks, TD errors and advantages."""

from typing import Any

import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ContinuousCritic
from torch import Tensor, nn

from torchvfa.adapt.wiring import run
from torchvfa.data import Transitions
from torchvfa.data.states import stack_states
from torchvfa.methods.core import Backup
from torchvfa.sb3.observations import Unflatten


def check_algorithm(model: Any, user: str) -> None:
    """Raise unless the model's algorithm is supported."""
    if not isinstance(model, DQN | SAC | TD3 | OnPolicyAlgorithm):
        raise TypeError(f"{user} works with DQN, PPO, A2C, SAC, TD3 and DDPG, got {type(model).__name__}.")


class _SharedActorCritic(nn.Module):
    """A critic and an actor that share a feature extractor, joined into one module."""

    def __init__(self, critic: nn.Module, actor: nn.Module | None) -> None:
        super().__init__()
        self.critic, self.actor = critic, actor

    def forward(self, observations: Any, actions: Tensor) -> Any:
        return self.critic(observations, actions), self.actor and self.actor(observations)


def networks(model: Any) -> list[tuple[nn.Module, list[torch.optim.Optimizer], nn.Module | None]]:
    """Each network that may hold a layer, with its optimisers and its target."""
    policy = model.policy
    if isinstance(model, OnPolicyAlgorithm):
        return [(policy, [policy.optimizer], None)]
    if isinstance(model, DQN):
        return [(policy.q_net, [policy.optimizer], policy.q_net_target)]
    actor, critic, actor_target = policy.actor, policy.critic, getattr(policy, "actor_target", None)
    if policy.share_features_extractor:
        target = _SharedActorCritic(policy.critic_target, actor_target)
        return [(_SharedActorCritic(critic, actor), [critic.optimizer, actor.optimizer], target)]
    return [(critic, [critic.optimizer], policy.critic_target), (actor, [actor.optimizer], actor_target)]


def network_inputs(network: nn.Module, batch: Any) -> Any:
    """What one of `networks` is called on, from a batch of a buffer."""
    is_critic = isinstance(network, _SharedActorCritic | ContinuousCritic)
    return (batch.observations, batch.actions) if is_critic else batch.observations


def training_errors(model: Any, batch: Any) -> Tensor:
    """The TD errors that the model trains on: a column for each action of a DQN, or for each critic."""
    discount = (1 - batch.dones) * (model.gamma if batch.discounts is None else batch.discounts)
    if isinstance(model, DQN):
        values, next_value = model.q_net(batch.observations), model.q_net_target(batch.next_observations).amax(1, True)
        taken = nn.functional.one_hot(batch.actions.long().flatten(), values.shape[1])
        return taken * (batch.rewards + discount * next_value - values)
    action, bonus = next_actions(model, batch.next_observations)
    next_value = torch.cat(model.critic_target(batch.next_observations, action), 1).amin(1, True) + bonus
    return batch.rewards + discount * next_value - torch.cat(model.critic(batch.observations, batch.actions), 1)


def next_actions(model: Any, observations: Any) -> tuple[Tensor, Tensor | float]:
    """The next actions in the TD targets of SAC or TD3, and their entropy bonus."""
    if isinstance(model, SAC):
        action, log_probability = model.actor.action_log_prob(observations)
        temperature = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
        return action, -temperature * log_probability[:, None]
    action, limit = model.actor_target(observations), model.target_noise_clip
    return (action + (model.target_policy_noise * torch.randn_like(action)).clamp(-limit, limit)).clamp(-1, 1), 0.0


class StateValue(nn.Module):
    """The critic of PPO or A2C, from flat states to ``(n, 1)`` values."""

    def __init__(self, policy: Any, unflatten: Unflatten) -> None:
        super().__init__()
        self.policy, self.unflatten = policy, unflatten

    def forward(self, state: Tensor) -> Tensor:
        if self.policy.share_features_extractor:  # run the actor too, so that a sparse refit does not prune its units
            return self.policy(self.unflatten(state), deterministic=True)[1]
        return self.policy.predict_values(self.unflatten(state))


def advantages(model: Any, critic: StateValue, data: Transitions) -> tuple[Tensor, Tensor]:
    """The critic's present values, and the generalised advantage estimates that follow from them."""
    states, successor = stack_states(data.state, data.next_state, data.continues, ~data.terminated)
    values = run(critic, states).double()
    backup = Backup.of(data, None, gamma=model.gamma, lam=model.gae_lambda, n_actions=None)
    errors = backup.errors(values[: len(data)], values[successor], data.reward)
    return values[: len(data), 0], backup.lambda_errors(errors)
