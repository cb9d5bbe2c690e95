"""Stable-Baselines3 callbacks that adapt a layer and refit a last layer."""

import warnings
from typing import Any

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import preprocess_obs

from torchvfa.adapt import Adapter
from torchvfa.inputs import check_count
from torchvfa.nn import AdaptiveRBF
from torchvfa.sb3.algorithms import StateValue, advantages, check_algorithm, network_inputs, networks, training_errors
from torchvfa.sb3.dashboard import Dashboard
from torchvfa.sb3.experience import Replay, Rollouts
from torchvfa.sb3.extractor import RBFExtractor
from torchvfa.sb3.observations import normalization
from torchvfa.sb3.refits import refit_critics, refit_q_network, refit_state_value, shrink_initial_values


class _Periodic(BaseCallback):
    """Acts at the end of a rollout, once in ``every`` environment steps, if it has enough transitions.

    It needs half as many transitions as the model has been trained on, up to ``samples``. A new model always has
    those. A loaded model has an empty buffer, and a fit to its first few episodes would erase the values of all other
    states.
    """

    model: Any
    _name: str  # of its group in the log
    _fewest: int  # transitions, even for a new model

    def __init__(self, every: int, samples: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.every, self.samples, self.options = check_count("every", every), check_count("samples", samples), options
        self._policy: torch.nn.Module | None = None

    def _init_callback(self) -> None:
        if self.model.policy is not self._policy:
            check_algorithm(self.model, type(self).__name__)
            self._attach()
            self._policy = self.model.policy

    def _attach(self) -> None:
        kind = Rollouts if isinstance(self.model, OnPolicyAlgorithm) else Replay
        self._experience: Replay | Rollouts = kind(self.model, self.samples)
        self._extractors = [part for part in self.model.policy.modules() if isinstance(part, RBFExtractor)]
        self._count = 0
        if self._experience.capacity < self._needed():
            name, needed = type(self).__name__, self._needed()
            warnings.warn(f"{name} will never act, as it needs {needed} transitions. Raise buffer_size.", stacklevel=2)

    def _on_training_start(self) -> None:
        self._last = self.model.num_timesteps

    def _on_step(self) -> bool:
        if isinstance(self._experience, Rollouts):
            self._experience.record(self.locals)
        return True

    @torch.no_grad()
    def _on_rollout_end(self) -> None:
        # A replay buffer is normalised anew at each draw, whereas rollouts keep the statistics of their time.
        if isinstance(self._experience, Replay) and (statistics := normalization(self.model)):
            for extractor in self._extractors:
                extractor.follow_normalization(*statistics)
        now = self.model.num_timesteps
        if now // self.every == self._last // self.every:
            return
        count = self._experience.count
        lacking = max(self._needed() - count, 0)
        report: dict[str, Any] = {f"{self._name}/samples": count, f"{self._name}/samples_lacking": lacking}
        if not lacking:
            self._last, self._count = now, self._count + 1
            batch, observations = self._gather()
            report |= self._act(batch)
            Dashboard.of(self.model).show(self.model, observations)
        for key, value in (report | {f"{self._name}/count": self._count}).items():
            self.logger.record(key, value)

    def _on_training_end(self) -> None:
        Dashboard.of(self.model).draw(self.model)

    def _needed(self) -> int:
        experience = self._experience
        return max(min(int(experience.learned_from) // 2, experience.capacity), min(self._fewest, self.samples))

    def _gather(self) -> tuple[Any, Any]:
        """A batch from the replay buffer or the rollouts, and its observations. The first batch also places units."""
        experience = self._experience
        if isinstance(experience, Rollouts):
            batch = experience.transitions()
            observations = experience.unflatten(batch.state)
        else:
            batch = experience.sample()
            observations = batch.observations
        if self._count == 1 and self._extractors:
            seen = preprocess_obs(observations, self.model.observation_space, self.model.policy.normalize_images)
            for extractor in self._extractors:
                extractor.check_space(seen)
        return batch, observations

    def _act(self, batch: Any) -> dict[str, Any]:
        raise NotImplementedError


class AdaptCallback(_Periodic):
    """Grows and prunes the policy's `AdaptiveRBF`s: by TD errors in DQN, SAC and TD3, by advantages in PPO and A2C.

    Args:
        every: Environment steps between adaptations.
        samples: The number of transitions that each adaptation uses.
        options: As for `Adapter`.
    """

    _name = "adapt"
    _fewest = 100  # with fewer, hardly any candidate unit gains more than noise would

    def __init__(self, every: int = 500, samples: int = 2048, **options: Any) -> None:
        super().__init__(every, samples, options)
        self.adapters: list[Adapter] = []

    def _attach(self) -> None:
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
        super()._attach()

    def _on_training_start(self) -> None:
        super()._on_training_start()
        for extractor in self._extractors:
            extractor.fills_gaps = False

    def _on_training_end(self) -> None:
        super()._on_training_end()
        for extractor in self._extractors:
            extractor.fills_gaps = True

    def _act(self, batch: Any) -> dict[str, Any]:
        if isinstance(self._experience, Rollouts):
            unflatten = self._experience.unflatten
            errors = advantages(self.model, StateValue(self.model.policy, unflatten), batch)[1]
            inputs = [unflatten(batch.state)] * len(self.adapters)
        else:
            errors = training_errors(self.model, batch)
            inputs = [network_inputs(adapter.network, batch) for adapter in self.adapters]
        reports = [adapter.step(own, errors) for adapter, own in zip(self.adapters, inputs, strict=True)]
        return {key: sum(report[key] for report in reports) for key in reports[0]}


class RefitCallback(_Periodic):
    """Refits the last layer of a model's critic by least squares, whatever the layers before it.

    For DQN this is fitted Q iteration, and for SAC and TD3 policy evaluation of the actor. The target network then
    becomes a copy of the critic. For PPO and A2C it is LSTD(λ) on the latest rollouts, and the advantages of the next
    update are recomputed from the result.

    Args:
        every: Environment steps between refits.
        samples: The number of transitions that each refit uses.
        options: As for `refit_last_layer`, with defaults to suit the algorithm.
    """

    _name = "refit"
    _fewest = 256  # as many as the usual last layer has inputs

    def __init__(self, every: int = 500, samples: int = 10_000, **options: Any) -> None:
        super().__init__(every, samples, options)

    def _act(self, batch: Any) -> dict[str, Any]:
        if isinstance(self._experience, Rollouts):
            report = refit_state_value(self.model, batch, self._experience, self.options)
        elif isinstance(self.model, DQN):
            if self._count == 1 and not self._experience.learned_from:
                shrink_initial_values(self.model, batch)
            report = refit_q_network(self.model, batch, self.options)
        else:
            report = refit_critics(self.model, batch, self.options)
        return {"value/bellman_error": report["value/bellman_error"]}
