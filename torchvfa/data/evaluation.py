"""Scoring an agent by running it."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from torchvfa.data.environments import make_env
from torchvfa.inputs import check_count

EPISODE_CAP = 10_000


def evaluate(
    agent: Any, env: str | gym.Env, *, episodes: int = 20, seed: int = 0, max_steps: int | None = None
) -> Tensor:
    """The undiscounted return of each of ``episodes`` greedy episodes, of which the i-th is reset with ``seed + i``.

    Args:
        agent: A method, or a function from one observation to an action.
        env: An id or a single environment.
        episodes, seed: How many episodes to run, and from which starts.
        max_steps: Where an episode is cut: by default at the time limit, or after 10,000 steps if there is none.
    """
    episodes, seed = check_count("episodes", episodes), check_count("seed", seed, 0)
    made = make_env(env)
    if not isinstance(made, gym.Env):
        raise TypeError("env must be an id or a single environment, got a vector environment.")
    try:
        if hasattr(agent, "check_env"):
            agent.check_env(made)
        limit = (made.spec and made.spec.max_episode_steps) or EPISODE_CAP
        limit = limit if max_steps is None else check_count("max_steps", max_steps)
        act = getattr(agent, "act", agent)
        return torch.tensor([_play(act, made, seed + i, limit) for i in range(episodes)], dtype=torch.float64)
    finally:
        if made is not env:
            made.close()


def _play(act: Callable[[Any], Any], env: gym.Env, seed: int, limit: int) -> float:
    observation, total = env.reset(seed=seed)[0], 0.0
    for _ in range(limit):
        observation, reward, terminated, truncated, _ = env.step(act(observation))
        total += float(reward)
        if terminated or truncated:
            break
    return total
