"""Stable-Baselines3 models with the RL Baselines3 Zoo's tuned settings, as rivals for the benchmarks.

The settings are those of dqn.yml, ppo.yml and sac.yml in https://github.com/DLR-RM/rl-baselines3-zoo. On MuJoCo tasks
the Zoo runs SAC with the library's defaults, after 10,000 random steps.
"""

from typing import Any

from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

_TASKS = {
    DQN: ("MountainCar-v0", "CartPole-v1", "Acrobot-v1", "LunarLander-v3"),
    PPO: ("CartPole-v1", "Acrobot-v1", "LunarLander-v3"),
    SAC: ("Pendulum-v1", "Reacher-v5"),
}
_SETTINGS: dict[type, dict[str, tuple]] = {  # a column for each task
    DQN: {
        "budget": (120_000, 50_000, 100_000, 100_000),
        "learning_rate": (4e-3, 2.3e-3, 6.3e-4, 6.3e-4),
        "batch_size": (128, 64, 128, 128),
        "buffer_size": (10_000, 100_000, 50_000, 50_000),
        "learning_starts": (1000, 1000, 0, 0),
        "gamma": (0.98, 0.99, 0.99, 0.99),
        "target_update_interval": (600, 10, 250, 250),
        "train_freq": (16, 256, 4, 4),
        "gradient_steps": (8, 128, -1, -1),
        "exploration_fraction": (0.2, 0.16, 0.12, 0.12),
        "exploration_final_eps": (0.07, 0.04, 0.1, 0.1),
        "policy_kwargs": ({"net_arch": [256, 256]},) * 4,
    },
    PPO: {
        "budget": (100_000, 1_000_000, 1_000_000),
        "n_envs": (8, 16, 16),
        "normalize": (False, True, False),
        "n_steps": (32, 256, 1024),
        "batch_size": (256, 64, 64),
        "n_epochs": (20, 4, 4),
        "gamma": (0.98, 0.99, 0.999),
        "gae_lambda": (0.8, 0.94, 0.98),
        "ent_coef": (0.0, 0.0, 0.01),
        "learning_rate": (LinearSchedule(1e-3, 0, 1), 3e-4, 3e-4),
        "clip_range": (LinearSchedule(0.2, 0, 1), 0.2, 0.2),
    },
    SAC: {"budget": (20_000, 1_000_000), "learning_rate": (1e-3, 3e-4), "learning_starts": (100, 10_000)},
}


def zoo_settings(algorithm: type[BaseAlgorithm], env_id: str) -> dict[str, Any]:
    """The algorithm's arguments, with the step ``budget`` and any ``n_envs`` and ``normalize``."""
    column = _TASKS[algorithm].index(env_id)
    return {name: values[column] for name, values in _SETTINGS[algorithm].items()}


def zoo_model(env_id: str, seed: int, algorithm: type[BaseAlgorithm] | None = None) -> tuple[BaseAlgorithm, int]:
    """The tuned model, by default SAC for continuous actions and else DQN, and its step budget.

    Schedules are shares of the steps asked for, so call ``learn(budget)`` and stop early from a callback.
    """
    algorithm = algorithm or (SAC if env_id in _TASKS[SAC] else DQN)
    settings = zoo_settings(algorithm, env_id)
    budget, env = settings.pop("budget"), make_vec_env(env_id, settings.pop("n_envs", 1))
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings["gamma"])
    return algorithm("MlpPolicy", env, seed=seed, device="cpu", **settings), budget
