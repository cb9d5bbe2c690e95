"""The actor as a policy, with or without exploration noise."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import ActionSpace, MaskedPolicy, Spaces, Transitions
from torchvfa.methods.base import Method

_PERSISTENCE = 0.5  # the correlation of successive noise. A system with inertia averages uncorrelated noise away
_LEVEL_STEPS, _LEVEL_RANGE = 50, 2.0  # every so many steps, the noise's size is redrawn within this factor


def from_unit_box(action: Tensor, actions: ActionSpace) -> Tensor:
    """Convert ``(n, m)`` actions from [−1, 1] to the environment's units, in float64."""
    low, high = (side.to(action.device) for side in actions.bounds)
    return low.lerp(high, (action.double().clamp(-1, 1) + 1) / 2)


def unit_actions(data: Transitions) -> Tensor:
    """The actions taken, in [−1, 1] and in float32. A coordinate whose bounds are equal becomes zero."""
    assert data.action_vector is not None
    low, high = (side.to(data.reward.device) for side in data.spaces.actions.bounds)
    return ((2 * data.action_vector - low - high) / (high - low).where(low < high, math.inf)).float().clamp(-1, 1)


class Noise:
    """Gaussian noise that is correlated in time, with a standard deviation that varies around ``size``."""

    def __init__(self, size: float, rng: np.random.Generator) -> None:
        self.size, self._rng, self._steps = size, rng, 0
        self._level, self._latest = np.empty(0), np.empty(0)

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        """The next step's ``(copies, m)`` noise."""
        fresh, resumes = self._rng.standard_normal(shape), self._latest.shape == shape
        if self._steps % _LEVEL_STEPS == 0 or not resumes:
            self._level = self.size * _LEVEL_RANGE ** self._rng.uniform(-1, 1, (shape[0], 1))
        self._latest = _PERSISTENCE * self._latest + math.sqrt(1 - _PERSISTENCE**2) * fresh if resumes else fresh
        self._steps += 1
        return self._level * self._latest


class ActorPolicy(MaskedPolicy):
    """A policy from ``(n, d)`` states to ``(n, m)`` real actions, which always uses the method's current weights.

    Args:
        method: The method, which gives the spaces and the device.
        actor: A function from checked states on the method's device to actions in [−1, 1].
        actor_at: The same function for one state in NumPy, which is several times faster on the CPU.
        noise: Exploration noise, added before the actions are scaled to their bounds.
    """

    def __init__(
        self,
        method: Method,
        actor: Callable[[Tensor], Tensor],
        actor_at: Callable[[np.ndarray], np.ndarray],
        noise: Noise | None = None,
    ) -> None:
        self.method, self._actor, self._actor_at, self._noise = method, actor, actor_at, noise

    @property
    def spaces(self) -> Spaces | None:
        return self.method.spaces

    def __call__(self, state: Any, action_mask: Any = None) -> Tensor:
        spaces = self.method.bound_spaces
        if action_mask is not None:
            spaces.actions.read_mask(action_mask)  # raises, since continuous actions have no masks
        states = spaces.as_states(state)
        action = self._act(states.reshape(-1, spaces.state_size)).to(states.device)
        return action.unflatten(0, states.shape[:-1]) if states.ndim > 1 else action[0]

    def choose(self, state: np.ndarray, action_mask: np.ndarray | None = None) -> list[float] | None:
        usual = action_mask is None and state.dtype.kind == "f" and math.isfinite(sum(state.tolist()))
        if not usual or self.method.device.type != "cpu":
            return None
        action = self._actor_at(state)
        if self._noise:
            action = action + self._noise((1, len(action)))[0]
        low, high = (side.numpy() for side in self.method.bound_spaces.actions.bounds)
        return np.minimum(np.maximum(low + (high - low) * (action + 1) / 2, low), high).tolist()

    def _act(self, state: Tensor) -> Tensor:
        action = self._actor(state.to(self.method.device))
        if self._noise:
            action = action + torch.from_numpy(self._noise(tuple(action.shape))).to(action.device)
        return from_unit_box(action, self.method.bound_spaces.actions)
