"""Steps that DQN needs to reach Gymnasium's reward threshold, with and without an adaptive RBF layer.

Each run's result is kept in a file, so an interrupted comparison goes on where it stopped.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from example_sb3 import RBF_POLICY, dqn
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from timing import print_table
from zoo import zoo_model

from torchvfa.sb3 import AdaptCallback, RefitCallback

TASKS = ("Acrobot-v1", "MountainCar-v0")
EVERY, EPISODES, SEEDS = 2000, 20, range(1, 6)
AGENTS = {
    "mlp": "Zoo's MLP",
    "adaptive": "adaptive RBF, refitted",
    "fixed": "fixed RBF, refitted",
    "mlp_refit": "MLP, refitted",
    "gradients": "adaptive RBF, no refit",
}
ABLATIONS, ABLATION_STEPS = ("mlp_refit", "gradients"), 30_000
GRADIENT_SETTINGS = {"learning_rate": 0.03, "train_freq": 4, "n_steps": 5}


def reaches_threshold(model: BaseAlgorithm, env_id: str) -> bool:
    """Whether greedy episodes from fixed starts, played side by side, have a high enough mean return."""
    envs = gym.make_vec(env_id, EPISODES, vectorization_mode="sync")
    observation, _ = envs.reset(seed=10_000)
    total, playing = np.zeros(EPISODES), np.ones(EPISODES, dtype=bool)
    while playing.any():
        observation, reward, terminated, truncated, _ = envs.step(model.predict(observation, deterministic=True)[0])
        total += reward * playing
        playing &= ~(terminated | truncated)
        if total.mean() < gym.spec(env_id).reward_threshold:  # for good, since these tasks have no positive reward
            return False
    return True


class StopAtThreshold(BaseCallback):
    """Evaluates the greedy policy at intervals, and ends training once it reaches the task's threshold."""

    def __init__(self, env_id: str) -> None:
        super().__init__()
        self.env_id, self.solved, self.seconds = env_id, False, 0.0

    def _on_step(self) -> bool:
        if self.num_timesteps % EVERY == 0:
            start = time.process_time()
            self.solved = reaches_threshold(self.model, self.env_id)
            self.seconds += time.process_time() - start
        return not self.solved


def build(agent: str, env_id: str, seed: int) -> tuple[BaseAlgorithm, list[BaseCallback], int]:
    """The model, its callbacks and its step budget, which is the Zoo's but for the ablations."""
    model, budget = zoo_model(env_id, seed)
    if agent == "mlp":
        return model, [], budget
    budget = ABLATION_STEPS if agent in ABLATIONS else budget
    policy, callbacks, settings = {
        "adaptive": (RBF_POLICY, [AdaptCallback(), RefitCallback()], {}),
        "fixed": (RBF_POLICY | {"features_extractor_kwargs": {"units": 256}}, [RefitCallback()], {}),
        "mlp_refit": ({"net_arch": [256, 256]}, [RefitCallback()], {}),
        "gradients": (RBF_POLICY, [AdaptCallback()], GRADIENT_SETTINGS),
    }[agent]
    return dqn(env_id, budget, seed, policy, **settings), callbacks, budget


def run(agent: str, env_id: str, seed: int, folder: Path) -> dict:
    """Train one agent, unless ``folder`` has its result already."""
    path = folder / f"{agent}_{env_id}_{seed}.json"
    if not path.exists():
        model, callbacks, budget = build(agent, env_id, seed)
        judge, start = StopAtThreshold(env_id), time.process_time()
        model.learn(budget, callback=[*callbacks, judge])
        result = {
            "steps": model.num_timesteps if judge.solved else budget,
            "solved": judge.solved,
            "seconds": time.process_time() - start - judge.seconds,
        }
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def summary(agent: str, env_id: str, folder: Path) -> list[object]:
    results = [run(agent, env_id, seed, folder) for seed in SEEDS]
    each = ", ".join(f"{result['steps'] // 1000}{'' if result['solved'] else '*'}" for result in results)
    steps, seconds = ([result[key] for result in results] for key in ("steps", "seconds"))
    middle = (statistics.median(steps), statistics.mean(steps))
    return [env_id, AGENTS[agent], each, *(f"{value:,.0f}" for value in middle), f"{statistics.median(seconds):.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--folder", type=Path, default=Path("logs/deep_rl"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    print_table(
        ["task", "network", "thousands of steps by seed (* not reached)", "median", "mean", "median CPU s"],
        (summary(agent, task, arguments.folder) for task in arguments.tasks for agent in arguments.agents),
    )
