"""Collecting transitions from uniformly drawn states, for coverage that no single policy would give."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from torchvfa.data import Transitions
from torchvfa.data.environments import env_spaces, make_env
from torchvfa.envs.finite import FiniteEnv
from torchvfa.inputs import as_vector, check_count


def collect_uniform(
    env: str | gym.Env, *, steps: int, seed: int | None = None, low: Any = None, high: Any = None
) -> Transitions:
    """Take one random action from each of ``steps`` states drawn uniformly from a box.

    Args:
        env: An id or a single environment whose observation is its ``state`` attribute, as in MountainCar-v0,
            CartPole-v1 and this library's continuous domains. It may be wrapped.
        steps: The number of transitions. They form no trajectory, so each is truncated unless it terminated.
        seed: Seeds the environment and the draws.
        low, high: The box. By default, the bounds of the unwrapped environment's observations.
    """
    steps, seed = check_count("steps", steps), None if seed is None else check_count("seed", seed, 0)
    made = make_env(env)
    if not isinstance(made, gym.Env):
        raise TypeError("env must be an id or a single environment, got a vector environment.")
    try:
        return _collect(made, steps, seed, low, high)
    finally:
        if made is not env:
            made.close()


def _collect(env: gym.Env, steps: int, seed: int | None, low: Any, high: Any) -> Transitions:
    core: Any = env.unwrapped
    _check_settable(core)
    spaces, observe, box = env_spaces(env), _observer(env), core.observation_space
    low, high = (
        as_vector(f"{name} (by default, env's bound)", default if side is None else side, length=box.low.size).numpy()
        for name, side, default in (("low", low, box.low), ("high", high, box.high))
    )
    rng, n_actions = np.random.default_rng(None if seed is None else [seed, 1]), spaces.n_actions or 1
    states, actions = rng.uniform(low, high, (steps, len(low))).astype(box.dtype), rng.integers(n_actions, size=steps)
    env.reset(seed=seed)
    rows = []
    for state, action in zip(states, actions.tolist(), strict=True):
        core.state, before = state.astype(np.float64), spaces.encode(observe(state))
        after, reward, terminated, truncated, _ = env.step(spaces.decode(action))
        rows.append((before, spaces.encode(after), float(reward), terminated))
        if terminated or truncated:
            env.reset()
    observations, successors, rewards, terminals = map(np.array, zip(*rows, strict=True))
    return Transitions(
        state=observations,
        action=actions,
        reward=rewards,
        next_state=successors,
        terminated=terminals,
        truncated=~terminals.astype(bool),
        action_probability=np.full(steps, 1 / n_actions),
        spaces=spaces,
    )


def _check_settable(core: Any) -> None:
    if isinstance(core, FiniteEnv):
        raise ValueError("env must have continuous states. For a finite one, call env.unwrapped.model.transitions().")
    observation, state = core.reset()[0], np.asarray(getattr(core, "state", np.nan))
    settable = isinstance(core.observation_space, gym.spaces.Box) and state.shape == np.shape(observation)
    if not (settable and np.allclose(observation, state)):
        raise ValueError(f"env must observe its state attribute, and {type(core).__name__} does not. Use collect.")


def _observer(env: gym.Env) -> Callable[[Any], Any]:
    """A function that applies ``env``'s observation wrappers to an observation of the unwrapped environment."""
    if not isinstance(env, gym.Wrapper):
        return lambda state: state
    inner = _observer(env.env)
    if isinstance(env, gym.ObservationWrapper):
        return lambda state: env.observation(inner(state))
    if env.observation_space != env.env.observation_space:
        raise ValueError(f"env's {type(env).__name__} wrapper makes observations depend on the past. Use collect.")
    return inner
