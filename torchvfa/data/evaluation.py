"""Evaluating an agent by running episodes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from torch import Tensor

from torchvfa.data.environments import (
    as_reward,
    check_unmasked,
    checked_reset,
    checked_step,
    env_spaces,
    make_env,
    mask_reader,
)
from torchvfa.data.masks import check_legal
from torchvfa.data.policies import MaskedPolicy
from torchvfa.inputs import check_callable, check_count

Act = Callable[[list[Any], list[Any] | None], list[Any]]  # from observations and their masks to actions
SingleEnvironment = str | EnvSpec | gym.Env | Callable[[], gym.Env]

EPISODE_CAP = 10_000
_MOST_COPIES = 25
_CHEAP_TO_COPY = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "gymnasium.envs.box2d", "torchvfa.")


class Episodes(NamedTuple):
    """The undiscounted return of each episode, and the total number of steps."""

    returns: Tensor
    steps: int


def evaluate(
    agent: Any, env: SingleEnvironment, *, episodes: int = 20, seed: int = 0, max_steps: int | None = None
) -> Tensor:
    """The undiscounted return of each of ``episodes`` greedy episodes, of which the i-th is reset with ``seed + i``.

    Args:
        agent: A method, which obeys the environment's action masks, or a function from one observation to an action.
        env: An id, a spec, a single environment, or a function that makes one. Given the id of one of torchvfa's or
            Gymnasium's small tasks, a method runs several episodes at once, which is faster.
        episodes: The number of episodes.
        seed: The seed of the first episode.
        max_steps: Where an episode is cut: by default at the time limit, or after 10,000 steps if there is none.
    """
    return play(agent, env, episodes=episodes, seed=seed, max_steps=max_steps).returns


def play(
    agent: Any,
    env: SingleEnvironment,
    *,
    episodes: int,
    seed: int = 0,
    max_steps: int | None = None,
    cap: int = EPISODE_CAP,
) -> Episodes:
    """Like `evaluate`, but it also counts the steps. ``cap`` is the time limit of an environment that has none."""
    episodes, seed = check_count("episodes", episodes), check_count("seed", seed, 0)
    agent = getattr(agent, "method", agent) if isinstance(agent, MaskedPolicy) else agent  # for `method.policy`
    check_callable("agent", getattr(agent, "act", agent))
    made = make_env(env)
    if not isinstance(made, gym.Env):
        raise TypeError("env must be an id or a single environment, got a vector environment.")
    with ExitStack() as stack:
        copies, spec, is_method = [made], made.spec, hasattr(agent, "check_env")
        if made is not env:
            stack.enter_context(made)
        if is_method:
            agent.check_env(made)
        limit = (spec and spec.max_episode_steps) or _time_limit(made) or cap
        limit = limit if max_steps is None else check_count("max_steps", max_steps)
        if is_method and made is not env and spec and not made.render_mode and _is_cheap(spec):
            others: list[Any] = [make_env(env) for _ in range(min(episodes, _MOST_COPIES) - 1)]
            copies += [stack.enter_context(other) for other in others if other is not made]
        act = agent.act_on_each if is_method else _one_by_one(getattr(agent, "act", agent), made)
        seeds = range(seed, seed + episodes)
        groups = (seeds[first : first + len(copies)] for first in range(0, episodes, len(copies)))
        played = [_side_by_side(act, copies, group, limit) for group in groups]
    return Episodes(torch.cat([group.returns for group in played]), sum(group.steps for group in played))


def _time_limit(env: gym.Env) -> int | None:
    """The limit of a ``TimeLimit`` wrapper around an environment that has no spec."""
    return env.get_wrapper_attr("_max_episode_steps") if env.has_wrapper_attr("_max_episode_steps") else None


def _is_cheap(spec: EnvSpec) -> bool:
    return isinstance(spec.entry_point, str) and spec.entry_point.startswith(_CHEAP_TO_COPY)


def _one_by_one(act: Callable[[Any], Any], env: gym.Env) -> Act:
    """Wrap a user's function, which takes one observation and no mask. An illegal action raises an error."""

    def act_on_each(observations: list[Any], masks: list[Any] | None) -> list[Any]:
        chosen = list(map(act, observations))
        if masks is not None:
            actions = env_spaces(env).actions
            legal = torch.from_numpy(np.array(list(map(actions.read_mask, masks))))
            check_legal("agent", actions.encode(np.array(chosen))["action"], legal)
        return chosen

    return act_on_each


def _side_by_side(act: Act, copies: list[gym.Env], seeds: Sequence[int], limit: int) -> Episodes:
    """Run one episode for each seed, in lockstep, each in its own copy of the environment."""
    playing = {i: checked_reset(copies[i], seed) for i, seed in enumerate(seeds)}
    totals, steps = [0.0] * len(seeds), 0
    readers = [mask_reader(copies[i], info) for i, (_, info) in playing.items()]
    for _ in range(limit):
        masks = [read(info) for i, (_, info) in playing.items() if (read := readers[i])]
        actions = act([observation for observation, _ in playing.values()], masks or None)
        steps += len(actions)
        for i, action in zip(list(playing), actions, strict=True):
            observation, reward, terminated, truncated, info = checked_step(copies[i], action)
            totals[i] += as_reward(reward)
            playing[i] = observation, info
            if terminated or truncated:
                del playing[i]
            elif info and not masks:
                check_unmasked(info)
        if not playing:
            break
    return Episodes(torch.tensor(totals, dtype=torch.float64), steps)
