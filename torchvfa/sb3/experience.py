"""The transitions that a callback learns from: a model's replay buffer, or its latest rollouts."""

import math
from collections import deque
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.sb3.observations import Flatten, Unflatten


class Replay:
    """Draws up to ``samples`` transitions from an off-policy model's buffer, normalised as the model gets them."""

    def __init__(self, model: Any, samples: int) -> None:
        self._model, self._samples = model, samples

    @property
    def capacity(self) -> int:
        """The largest possible `count`."""
        buffer = self._model.replay_buffer
        room = buffer.buffer_size * buffer.n_envs
        if isinstance(buffer, HerReplayBuffer):  # which drops whole episodes
            room //= 2
        return min(self._samples, room)

    @property
    def count(self) -> int:
        """The number of transitions that `sample` would give now."""
        model, buffer = self._model, self._model.replay_buffer
        if model.num_timesteps <= model.learning_starts:
            return 0
        if isinstance(buffer, HerReplayBuffer):  # which samples finished episodes only
            return min(self._samples, int(np.count_nonzero(buffer.ep_length)))
        return min(self._samples, buffer.size() * buffer.n_envs)

    @property
    def learned_from(self) -> float:
        """About how many transitions the model has been trained on, including those before it was saved and loaded."""
        model, updates = self._model, self._model._n_updates  # noqa: SLF001  (the one count that `learn` never resets)
        if model.gradient_steps < 0:
            return updates
        steps = model.train_freq.frequency * model.n_envs
        if model.train_freq.unit == TrainFrequencyUnit.EPISODE and model.ep_info_buffer:
            steps *= np.mean([episode["l"] for episode in model.ep_info_buffer])
        return updates * steps / max(model.gradient_steps, 1)

    def sample(self) -> Any:
        """A batch, as the buffer gives it."""
        return self._model.replay_buffer.sample(self.count, env=self._model.get_vec_normalize_env())


class Rollouts:
    """An on-policy model's latest ``samples`` transitions, or its whole last rollout if that is longer.

    The model's own buffer is not enough: it holds one rollout, which is five steps in A2C, and no next states.

    Attributes:
        unflatten: The map from the states of `transitions` to observations.
    """

    unflatten: Unflatten

    def __init__(self, model: Any, samples: int) -> None:
        self._model, length = model, max(math.ceil(samples / model.n_envs), model.n_steps)
        self._steps: deque[tuple[Tensor, ...]] = deque(maxlen=length)
        self.capacity = length * model.n_envs

    @property
    def count(self) -> int:
        """How many transitions it holds."""
        return len(self._steps) * self._model.n_envs

    @property
    def learned_from(self) -> float:
        """About how many transitions the model has been trained on, including those before it was saved and loaded."""
        model, updates = self._model, self._model._n_updates  # noqa: SLF001  (the one count that `learn` never resets)
        return updates / getattr(model, "n_epochs", 1) * model.n_steps * model.n_envs

    def record(self, step: dict[str, Any]) -> None:
        """Add a step of all environments, from the local variables that a callback is given."""
        flatten, cpu = Flatten(), torch.device("cpu")
        next_state, truncated = flatten(obs_as_tensor(step["new_obs"], cpu)), np.zeros_like(step["dones"])
        for env in np.flatnonzero(step["dones"]):
            info = step["infos"][env]
            if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                next_state[env] = flatten(self._model.policy.obs_to_tensor(info["terminal_observation"])[0])[0]
                truncated[env] = True
        columns = (step["rewards"], step["dones"] & ~truncated, truncated)
        self._steps.append((flatten(step["obs_tensor"]).cpu(), next_state, *map(torch.tensor, columns)))
        if len(self._steps) == 1:
            self.unflatten = Unflatten(step["obs_tensor"])

    def transitions(self) -> Transitions:
        """All of them, in order, one environment after another."""
        names, steps = ("state", "next_state", "reward", "terminated", "truncated"), zip(*self._steps, strict=True)
        columns: dict[str, Any] = {
            name: torch.stack(step, 1).flatten(0, 1) for name, step in zip(names, steps, strict=True)
        }
        env = torch.arange(self._model.n_envs).repeat_interleave(len(self._steps))
        return Transitions(**columns, episode=env).to(self._model.device)

    def rewrite(self, values: Tensor, advantages: Tensor) -> None:
        """Put new values and advantages of `transitions` into the model's buffer, for its next update."""
        buffer = self._model.rollout_buffer
        for column, new in (
            (buffer.values, values),
            (buffer.advantages, advantages),
            (buffer.returns, values + advantages),
        ):
            column[:] = new.view(buffer.n_envs, -1).T[-buffer.buffer_size :].cpu().numpy()
