"""Hyperparameters and callbacks for each algorithm on an RBF layer."""

from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from torchvfa.inputs import check_choice, check_count
from torchvfa.sb3.callbacks import AdaptCallback, RefitCallback
from torchvfa.sb3.extractor import RBFExtractor


class Recipe(NamedTuple):
    """Keyword ``arguments`` for an algorithm's constructor, and ``callbacks`` for its ``learn``."""

    arguments: dict[str, Any]
    callbacks: list[BaseCallback]


def recipe(
    algorithm: type[BaseAlgorithm] | str,
    *,
    steps: int = 100_000,
    n_envs: int = 1,
    encoder: nn.Module | None = None,
    layer: bool = True,
) -> Recipe:
    """The settings of an algorithm on an `RBFExtractor`, and new callbacks to go with them.

    ``arguments, callbacks = recipe(DQN)``, then ``DQN("MlpPolicy", env, **arguments).learn(steps, callbacks)``.

    Args:
        algorithm: DQN, PPO, A2C, SAC or TD3: the class, a subclass or the name.
        steps: What ``learn`` will be given. DQN's exploration and PPO's learning rate decay over a fraction of that.
        n_envs: The number of environments, among which the steps between two updates are shared.
        encoder: A module to put before the layer, from observations to a few coordinates.
        layer: If false, an MLP of two hidden layers takes the RBF layer's place, and only the refit remains.
    """
    names = [kind.__name__ for kind in algorithm.__mro__] if isinstance(algorithm, type) else [str(algorithm).upper()]
    name = check_choice("algorithm", next((name for name in names if name in _RECIPES), names[0]), tuple(_RECIPES))
    arguments, callbacks = _RECIPES[name](check_count("steps", steps), check_count("n_envs", n_envs))
    if not layer:
        if encoder is not None:
            raise ValueError("encoder goes before the RBF layer, so it needs layer=True, got layer=False.")
        arguments["policy_kwargs"] = {"net_arch": [256, 256] if name == "DQN" else [64, 64]}
        return Recipe(arguments, [callback for callback in callbacks if not isinstance(callback, AdaptCallback)])
    policy = arguments["policy_kwargs"]
    policy["features_extractor_class"] = RBFExtractor
    extractor = policy.setdefault("features_extractor_kwargs", {})
    if encoder is not None:
        extractor |= {"encoder": encoder, "skip": True}  # which passes gradients to the encoder from any state
        if name == "DQN":  # only gradients train an encoder, so it needs more of them
            arguments |= {"learning_rate": 1e-3, "gradient_steps": 16}
    return Recipe(arguments, callbacks)


def _dqn(steps: int, n_envs: int) -> Recipe:
    """Q is linear in the units, and the refits do most of the learning."""
    arguments = {
        "policy_kwargs": {"net_arch": []},
        "learning_rate": 3e-4,
        "batch_size": 128,
        "buffer_size": 50_000,
        "learning_starts": 500,
        "target_update_interval": max(20, n_envs),
        "train_freq": max(16 // n_envs, 1),
        "exploration_fraction": min(1000 / steps, 1),
        "exploration_final_eps": 0.15,
    }
    return Recipe(arguments, [AdaptCallback(), RefitCallback()])


def _ppo(steps: int, n_envs: int) -> Recipe:
    """A linear policy tolerates a large learning rate. The critic is refitted after each short rollout."""
    n_steps = max(256 // n_envs, 1)
    arguments = {
        "policy_kwargs": {"net_arch": [], "features_extractor_kwargs": {"skip": True}},
        "learning_rate": LinearSchedule(0.02, 0.002, min(20_000 / steps, 1)),
        "n_steps": n_steps,
        "batch_size": n_steps * n_envs,
        "n_epochs": 10,
        "gae_lambda": 0.9,
        "max_grad_norm": 1e3,  # or the critic's gradient would scale down the actor's
    }
    return Recipe(arguments, [AdaptCallback(every=1024), RefitCallback(every=n_steps * n_envs, samples=4096)])


def _a2c(steps: int, n_envs: int) -> Recipe:
    """A linear policy and a refitted critic, as for PPO, with one gradient step for each rollout."""
    arguments = {
        "policy_kwargs": {"net_arch": []},
        "learning_rate": 0.01,
        "gae_lambda": 0.8,
        "normalize_advantage": True,
        "n_steps": max(64 // n_envs, 2),
    }
    return Recipe(arguments, [AdaptCallback(every=1024), RefitCallback(every=256, samples=2048)])


def _sac(steps: int, n_envs: int) -> Recipe:
    """A small hidden layer combines the action with the units. There is one gradient step for four transitions."""
    arguments = {
        "policy_kwargs": {"net_arch": [64], "features_extractor_kwargs": {"capacity": 128}},
        "learning_rate": 0.005,
        "batch_size": 128,
        "learning_starts": 500,
        "tau": 0.02,
        "train_freq": max(4 // n_envs, 1),
    }
    return Recipe(arguments, [AdaptCallback(), RefitCallback()])


_RECIPES = {"DQN": _dqn, "PPO": _ppo, "A2C": _a2c, "SAC": _sac, "TD3": _sac}
