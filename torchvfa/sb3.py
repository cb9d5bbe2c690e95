"""Stable-Baselines3 adapters: an RBF feature extractor, and callbacks that adapt it and refit a last layer."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from torchvfa.adapt import Adapter
from torchvfa.adapt.placement import cover
from torchvfa.adapt.wiring import run
from torchvfa.data import Transitions
from torchvfa.inputs import check_count
from torchvfa.methods.last_layer import refit_last_layer
from torchvfa.nn import AdaptiveRBF

try:
    from stable_baselines3 import DQN, SAC
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
    from stable_baselines3.common.policies import ContinuousCritic
    from stable_baselines3.common.preprocessing import preprocess_obs
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.utils import obs_as_tensor
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('torchvfa.sb3 needs Stable-Baselines3: pip install "torchvfa[sb3]"') from error

__all__ = ["AdaptCallback", "RBFExtractor", "RefitCallback"]

_SPACE_SAMPLES = 1024
_UNBOUNDED = 1e9  # spaces often write "no bound" as the largest float


class RBFExtractor(BaseFeaturesExtractor):
    """An `AdaptiveRBF` on the observations. Its first units cover the observation space, so it also works unadapted.

    Args:
        observation_space: Any space that Stable-Baselines3 supports. An unbounded coordinate is taken to be of size 1.
        capacity: The number of slots, and so of features.
        units: How many slots start with a unit. By default a quarter.
        encoder: A module to put before the layer. Each network gets its own copy.
        train_units: Whether gradients move centres and widths, which are in standard deviations of the space.
        normalize: Whether the features sum to one.
    """

    shift: Tensor
    scale: Tensor

    def __init__(
        self,
        observation_space: gym.Space,
        capacity: int = 256,
        units: int | None = None,
        encoder: nn.Module | None = None,
        train_units: bool = False,
        normalize: bool = False,
    ) -> None:
        super().__init__(observation_space, check_count("capacity", capacity))
        units = max(capacity // 4, 1) if units is None else check_count("units", units)
        if units > capacity:
            raise ValueError(f"units must be at most the capacity of {capacity}, got {units}.")
        self.encoder = _Flatten() if encoder is None else copy.deepcopy(encoder)
        samples = obs_as_tensor(_sample(observation_space, max(_SPACE_SAMPLES, units)), torch.device("cpu"))
        points = run(self.encoder, preprocess_obs(samples, observation_space))
        spread = points.std(0)
        self.register_buffer("shift", points.mean(0))
        self.register_buffer("scale", spread.where(spread > 0, 1))
        self.layer = AdaptiveRBF(points.shape[1], capacity, normalize=normalize).requires_grad_(train_units)
        self.layer.grow(*cover(((points - self.shift) / self.scale).double(), units, torch.default_generator))

    def forward(self, observations: Tensor | dict[str, Tensor]) -> Tensor:
        return self.layer((self.encoder(observations) - self.shift) / self.scale)


class _Periodic(BaseCallback):
    """Acts at the end of a rollout, once in ``every`` environment steps, and logs the figures that it returns."""

    model: Any

    def __init__(self, every: int, samples: int) -> None:
        super().__init__()
        self.every, self.samples = check_count("every", every), check_count("samples", samples)

    def _on_training_start(self) -> None:
        self._last = self.model.num_timesteps

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        now = self.model.num_timesteps
        if now // self.every > self._last // self.every:
            self._last = now
            with torch.no_grad():
                for key, value in self._act().items():
                    self.logger.record(key, value)

    def _act(self) -> dict[str, float]:
        raise NotImplementedError

    def _replay(self) -> Any:
        buffer = self.model.replay_buffer
        size = min(self.samples, buffer.size() * buffer.n_envs)
        return buffer.sample(size, env=self.model.get_vec_normalize_env())


class AdaptCallback(_Periodic):
    """Grows and prunes the policy's `AdaptiveRBF`s: by TD errors in DQN, SAC and TD3, by advantages in PPO and A2C.

    Args:
        every: Environment steps between adaptations.
        samples: The rows of the buffer that each looks at.
        options: As for `Adapter`.
    """

    def __init__(self, every: int = 500, samples: int = 2048, **options: Any) -> None:
        super().__init__(every, samples)
        self.options = options
        self.adapters: list[Adapter] = []
        self._policy: nn.Module | None = None

    def _init_callback(self) -> None:
        if self.model.policy is self._policy:
            return
        options = {"seed": self.model.seed or 0} | self.options
        self.adapters = [
            Adapter(network, optimizers, target=target, layer=layer, **options)
            for network, optimizers, target in _networks(self.model)
            for layer in network.modules()
            if isinstance(layer, AdaptiveRBF)
        ]
        if not self.adapters:
            raise ValueError(
                "AdaptCallback needs a policy with an AdaptiveRBF, and found none. "
                'Pass policy_kwargs={"features_extractor_class": RBFExtractor}.'
            )
        self._policy = self.model.policy

    def _act(self) -> dict[str, float]:
        if isinstance(self.model, OnPolicyAlgorithm):
            # Reading a rollout buffer reshapes it, which other callbacks do not expect yet.
            batch = next(copy.deepcopy(self.model.rollout_buffer).get(self.samples))
            errors = batch.advantages
        else:
            batch = self._replay()
            errors = _td_errors(self.model, batch)
        reports = [adapter.step(_inputs(adapter.network, batch), errors) for adapter in self.adapters]
        return {key: sum(report[key] for report in reports) for key in reports[0]}


class RefitCallback(_Periodic):
    """Refits the last layer of any DQN from its replay buffer, and copies the network to its target.

    Args:
        every: Environment steps between refits.
        samples: The rows of the buffer that each uses.
        options: As for `refit_last_layer`, but by default with ``sweeps=20``, ``prior=0.3`` and ``shared=100``.
    """

    def __init__(self, every: int = 500, samples: int = 10_000, **options: Any) -> None:
        super().__init__(every, samples)
        self.options: dict[str, Any] = {"sweeps": 20, "prior": 0.3, "shared": 100} | options

    def _init_callback(self) -> None:
        if not isinstance(self.model, DQN):
            raise TypeError(f"RefitCallback works with DQN, got {type(self.model).__name__}.")

    def _act(self) -> dict[str, float]:
        batch, flatten = self._replay(), _Flatten()
        data = Transitions(
            state=flatten(batch.observations),
            action=batch.actions,
            reward=batch.rewards,
            next_state=flatten(batch.next_observations),
            terminated=batch.dones,
        )
        gamma = self.model.gamma
        if batch.discounts is not None:  # of n-step returns, those that a time limit cut short are left out
            gamma = float(batch.discounts.min())
            data = data[data.terminated | (batch.discounts[:, 0] == gamma)]
        network, target = (
            nn.Sequential(_Unflatten(batch.observations), q_net)
            for q_net in (self.model.q_net, self.model.q_net_target)
        )
        report = refit_last_layer(network, data, gamma=gamma, target=target, **self.options)
        return {"value/bellman_error": report["value/bellman_error"]}


class _Flatten(nn.Module):
    """A batch of observations as one matrix."""

    def forward(self, observations: Tensor | dict[str, Tensor]) -> Tensor:
        parts = (
            [observations[key] for key in sorted(observations)] if isinstance(observations, dict) else [observations]
        )
        return torch.cat([part.flatten(1).float() for part in parts], 1)


class _Unflatten(nn.Module):
    """The inverse of `_Flatten`, for batches like ``example``."""

    def __init__(self, example: Tensor | dict[str, Tensor]) -> None:
        super().__init__()
        self.example = example

    def forward(self, rows: Tensor) -> Tensor | dict[str, Tensor]:
        if isinstance(self.example, Tensor):
            return rows.reshape(-1, *self.example.shape[1:])
        shapes = {key: self.example[key].shape[1:] for key in sorted(self.example)}
        parts = rows.split([shape.numel() for shape in shapes.values()], 1)
        return {key: part.reshape(-1, *shape) for (key, shape), part in zip(shapes.items(), parts, strict=True)}


class _SharedActorCritic(nn.Module):
    """A critic and an actor that share an extractor, as the one network that they then are."""

    def __init__(self, critic: nn.Module, actor: nn.Module | None) -> None:
        super().__init__()
        self.critic, self.actor = critic, actor

    def forward(self, observations: Any, actions: Tensor) -> Any:
        return self.critic(observations, actions), self.actor and self.actor(observations)


def _networks(model: Any) -> list[tuple[nn.Module, list[torch.optim.Optimizer], nn.Module | None]]:
    """Each network that may hold a layer, with its optimisers and its target."""
    policy = model.policy
    if isinstance(model, OnPolicyAlgorithm):
        return [(policy, [policy.optimizer], None)]
    if isinstance(model, DQN):
        return [(policy.q_net, [policy.optimizer], policy.q_net_target)]
    if not hasattr(policy, "critic_target"):
        raise TypeError(f"AdaptCallback works with DQN, PPO, A2C, SAC, TD3 and DDPG, got {type(model).__name__}.")
    actor, critic, actor_target = policy.actor, policy.critic, getattr(policy, "actor_target", None)
    if policy.share_features_extractor:
        target = _SharedActorCritic(policy.critic_target, actor_target)
        return [(_SharedActorCritic(critic, actor), [critic.optimizer, actor.optimizer], target)]
    return [(critic, [critic.optimizer], policy.critic_target), (actor, [actor.optimizer], actor_target)]


def _inputs(network: nn.Module, batch: Any) -> Any:
    is_critic = isinstance(network, _SharedActorCritic | ContinuousCritic)
    return (batch.observations, batch.actions) if is_critic else batch.observations


def _td_errors(model: Any, batch: Any) -> Tensor:
    """The errors that the model trains on: a column for each action of a DQN, or for each critic."""
    discount = (1 - batch.dones) * (model.gamma if batch.discounts is None else batch.discounts)
    if isinstance(model, DQN):
        values, next_value = model.q_net(batch.observations), model.q_net_target(batch.next_observations).amax(1, True)
        taken = nn.functional.one_hot(batch.actions.long().flatten(), values.shape[1])
        return taken * (batch.rewards + discount * next_value - values)
    if isinstance(model, SAC):
        action, log_probability = model.actor.action_log_prob(batch.next_observations)
        temperature = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
        bonus = -temperature * log_probability[:, None]
    else:
        action, bonus = model.actor_target(batch.next_observations), torch.zeros_like(batch.rewards)
    next_value = torch.cat(model.critic_target(batch.next_observations, action), 1).amin(1, True) + bonus
    return batch.rewards + discount * next_value - torch.cat(model.critic(batch.observations, batch.actions), 1)


def _sample(space: gym.Space, count: int) -> Any:
    """Random observations, drawn with a seed from torch, as a network's other initial weights are."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _sample(part, count) for key, part in space.items()}
    if isinstance(space, gym.spaces.Box):
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        low, high = np.where(low < -_UNBOUNDED, -np.inf, low), np.where(high > _UNBOUNDED, np.inf, high)
        space = gym.spaces.Box(low, high, dtype=np.float64)
    spaces = gym.vector.utils.batch_space(space, count)
    spaces.seed(int(torch.randint(2**31, ())))
    return spaces.sample()
