"""Choosing the default agent for an environment or a data set."""

from typing import Any

import gymnasium as gym

from torchvfa.data import Batches, Data, Spaces
from torchvfa.data.actions import NO_GRID, GridPoints
from torchvfa.data.environments import Environment, env_spaces, make_env
from torchvfa.methods.actor_critic.agent import MAX_COORDINATES, AdaptiveActorCritic
from torchvfa.methods.adaptive import AdaptiveQ
from torchvfa.methods.base import Method
from torchvfa.methods.tabular import TabularQ


def default_agent(env_or_data: Environment | Data, *, grid_points: GridPoints = None, **options: Any) -> Method:
    """A new agent of the kind that ``torchvfa fit`` runs.

    It is `AdaptiveActorCritic` for an environment with a Box of real actions, and for any real actions without a grid.
    Otherwise it is `TabularQ` for Discrete observations, and `AdaptiveQ` for all others.

    Args:
        env_or_data: An environment or its id, or transitions.
        grid_points: The grid on which the environment's actions will be discretised, if any. It only affects the
            choice, and is not passed to the agent.
        options: Arguments for the agent, such as ``gamma``.
    """
    spaces = _spaces_of(env_or_data, grid_points)
    if spaces.actions.is_real:
        can_model = not spaces.one_hot and spaces.state_size <= MAX_COORDINATES
        if spaces.actions.grid_points == NO_GRID or (
            _is_environment(env_or_data) and can_model and grid_points is None
        ):
            return AdaptiveActorCritic(**options)
    return (TabularQ if spaces.one_hot else AdaptiveQ)(**options)


def _is_environment(source: Any) -> bool:
    return isinstance(source, str | gym.Env | gym.vector.VectorEnv) or callable(source)


def _spaces_of(source: Any, grid_points: GridPoints) -> Spaces:
    if isinstance(source, gym.Env | gym.vector.VectorEnv):
        return env_spaces(source, grid_points)
    if not _is_environment(source):
        return next(iter(Batches(source))).spaces
    env = make_env(source)
    try:
        return env_spaces(env, grid_points)
    finally:
        env.close()
