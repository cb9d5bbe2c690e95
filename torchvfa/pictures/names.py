"""The names of an environment's state variables and actions."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from torchvfa.data.environments import Environment, make_env
from torchvfa.data.normalizers import wrappers_of
from torchvfa.envs import NoiseCoordinates

Names = list[str] | None

_ANGLE = "angle, angular velocity"
_LANDER = "x, y, x velocity, y velocity, angle, angular velocity, left leg down, right leg down"
# The variables and actions of Gymnasium's tasks and of ours, by class.
_KNOWN = {
    "AcrobotEnv": ("cos θ₁, sin θ₁, cos θ₂, sin θ₂, velocity of θ₁, velocity of θ₂", "torque −1, torque 0, torque 1"),
    "Balance": (_ANGLE, "push −50, none, push 50"),
    "BlackjackEnv": ("player's sum, dealer's card, usable ace", "stick, hit"),
    "CartPoleEnv": ("cart position, cart velocity, pole angle, pole angular velocity", "push left, push right"),
    "ChainWalk": ("position", "left, right"),
    "CliffWalkingEnv": ("cell", "up, right, down, left"),
    "Continuous_MountainCarEnv": ("position, velocity", "force"),
    "FrozenLakeEnv": ("cell", "left, down, right, up"),
    "LunarLander": (_LANDER, "none, left engine, main engine, right engine"),
    "MountainCarEnv": ("position, velocity", "push left, none, push right"),
    "PendulumEnv": ("cos θ, sin θ, angular velocity", "torque"),
    "PuddleWorld": ("x, y", "left, right, down, up"),
    "SwingUp": (_ANGLE, "torque −5, torque 0, torque 5"),
    "TaxiEnv": ("state", "south, north, east, west, pick up, drop off"),
    "TwoRooms": ("x, y", "up, right, down, left"),
}
_KNOWN["CartPoleVectorEnv"] = _KNOWN["CartPoleEnv"]


def names_of(env: Environment) -> tuple[Names, Names]:
    """The names of the state variables and of the actions (or of a Box action's dimensions). Either may be None.

    An environment gives its own as ``metadata["state_names"]`` and ``metadata["action_names"]``.
    """
    if not isinstance(env, gym.Env | VectorEnv):
        made = make_env(env)
        made.close()
        return names_of(made)
    if isinstance(env.unwrapped, SyncVectorEnv):
        return names_of(env.unwrapped.envs[0])
    core = type(env.unwrapped)
    known = _KNOWN.get(core.__name__) if core.__module__.startswith(("gymnasium.", "torchvfa.")) else None
    states, actions = (
        _listed(env.metadata.get(key)) or (known[i].split(", ") if known else None)
        for i, key in enumerate(("state_names", "action_names"))
    )
    noise = sum(one.count for one in wrappers_of(env) if isinstance(one, NoiseCoordinates))
    return states and states + [f"noise {i + 1}" for i in range(noise)], actions


def _listed(names: Any) -> Names:
    return list(map(str, names)) if isinstance(names, Sequence) and not isinstance(names, str) else None
