"""Stable-Baselines3 callbacks that adapt a layer and refit a last layer."""

import copy
from typing import Any

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch import nn

from torchvfa.adapt import Adapter
from torchvfa.data import Transitions
from torchvfa.inputs import check_count
from torchvfa.methods.last_layer import refit_last_layer
from torchvfa.nn import AdaptiveRBF
from torchvfa.sb3.algorithms import network_inputs, networks, training_errors
from torchvfa.sb3.observations import Flatten, Unflatten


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
            for network, optimizers, target in networks(self.model)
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
            errors = training_errors(self.model, batch)
        reports = [adapter.step(network_inputs(adapter.network, batch), errors) for adapter in self.adapters]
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
        batch, flatten = self._replay(), Flatten()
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
            nn.Sequential(Unflatten(batch.observations), q_net) for q_net in (self.model.q_net, self.model.q_net_target)
        )
        report = refit_last_layer(network, data, gamma=gamma, target=target, **self.options)
        return {"value/bellman_error": report["value/bellman_error"]}
