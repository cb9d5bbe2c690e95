"""Scoring an agent by running it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from torch import Tensor

from torchvfa.data.environments import make_env
from torchvfa.inputs import check_count

EPISODE_CAP = 10_000
_MOST_COPIES = 25
_CHEAP_TO_COPY = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "gymnasium.envs.box2d", "torchvfa.")


def evaluate(
    agent: Any, env: str | EnvSpec | gym.Env, *, episodes: int = 20, seed: int = 0, max_steps: int | None = None
) -> Tensor:
    """The undiscounted return of each of ``episodes`` greedy episodes, of which the i-th is reset with ``seed + i``.

    Args:
        agent: A method, or a function from one observation to an action.
        env: An id, a spec or a single environment. A method plays several episodes at once, which is faster, when given
            the id or spec of one of torchvfa's or Gymnasium's small tasks.
        episodes, seed: How many episodes to run, and from which starts.
        max_steps: Where an episode is cut: by default at the time limit, or after 10,000 steps if there is none.
    """
    episodes, seed = check_count("episodes", episodes), check_count("seed", seed, 0)
    made = make_env(env)
    if not isinstance(made, gym.Env):
        raise TypeError("env must be an id or a single environment, got a vector environment.")
    with ExitStack() as stack:
        copies, spec, is_method = [made], made.spec, hasattr(agent, "check_env")
        if made is not env:
            stack.enter_context(made)
        if is_method:
            agent.check_env(made)
        limit = (spec and spec.max_episode_steps) or EPISODE_CAP
        limit = limit if max_steps is None else check_count("max_steps", max_steps)
        if is_method and made is not env and spec and not made.render_mode and _is_cheap(spec):
            copies += [stack.enter_context(gym.make(spec)) for _ in range(min(episodes, _MOST_COPIES) - 1)]
        act = agent.act_on_each if is_method else lambda seen: list(map(getattr(agent, "act", agent), seen))
        seeds = range(seed, seed + episodes)
        groups = (seeds[first : first + len(copies)] for first in range(0, episodes, len(copies)))
        returns = [total for group in groups for total in _play(act, copies, group, limit)]
    return torch.tensor(returns, dtype=torch.float64)


def _is_cheap(spec: EnvSpec) -> bool:
    return isinstance(spec.entry_point, str) and spec.entry_point.startswith(_CHEAP_TO_COPY)


def _play(
    act: Callable[[list[Any]], list[Any]], copies: list[gym.Env], seeds: Sequence[int], limit: int
) -> list[float]:
    """The return of an episode from each seed, played side by side."""
    playing, totals = {i: copies[i].reset(seed=seed)[0] for i, seed in enumerate(seeds)}, [0.0] * len(seeds)
    for _ in range(limit):
        for i, action in zip(list(playing), act(list(playing.values())), strict=True):
            playing[i], reward, terminated, truncated, _ = copies[i].step(action)
            totals[i] += float(reward)
            if terminated or truncated:
                del playing[i]
        if not playing:
            break
    return totals
