"""Stable-Baselines3 models with the RL Baselines3 Zoo's tuned settings, as rivals for the benchmarks.

The settings are those of hyperparams/dqn.yml and hyperparams/sac.yml in https://github.com/DLR-RM/rl-baselines3-zoo.
"""

from stable_baselines3 import DQN, SAC
from stable_baselines3.common.base_class import BaseAlgorithm

_BUDGETS = {"MountainCar-v0": 120_000, "CartPole-v1": 50_000, "Acrobot-v1": 100_000, "Pendulum-v1": 20_000}
_DQN_TASKS = ("MountainCar-v0", "CartPole-v1", "Acrobot-v1")
_DQN_SETTINGS = {
    "learning_rate": (4e-3, 2.3e-3, 6.3e-4),
    "batch_size": (128, 64, 128),
    "buffer_size": (10_000, 100_000, 50_000),
    "learning_starts": (1000, 1000, 0),
    "gamma": (0.98, 0.99, 0.99),
    "target_update_interval": (600, 10, 250),
    "train_freq": (16, 256, 4),
    "gradient_steps": (8, 128, -1),
    "exploration_fraction": (0.2, 0.16, 0.12),
    "exploration_final_eps": (0.07, 0.04, 0.1),
}


def zoo_model(env_id: str, seed: int) -> tuple[BaseAlgorithm, int]:
    """The tuned model (SAC for Pendulum-v1, else DQN) and its step budget.

    DQN's exploration is a share of the steps asked for, so call ``learn(budget)`` and stop early from a callback.
    """
    budget = _BUDGETS[env_id]
    if env_id == "Pendulum-v1":
        return SAC("MlpPolicy", env_id, learning_rate=1e-3, seed=seed, device="cpu"), budget
    settings = {name: values[_DQN_TASKS.index(env_id)] for name, values in _DQN_SETTINGS.items()}
    return DQN("MlpPolicy", env_id, policy_kwargs={"net_arch": [256, 256]}, seed=seed, device="cpu", **settings), budget
