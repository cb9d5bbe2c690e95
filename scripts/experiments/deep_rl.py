"""Steps and CPU time that Stable-Baselines3 needs to reach a task's threshold, with our recipes and with the Zoo's.

Each run stops at the threshold and keeps its result in a file, so an interrupted campaign goes on where it stopped.
With no arguments this is the whole campaign, which takes hours.
"""

import argparse
import functools
import io
import json
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from scripts.benchmarks.timing import print_table
from scripts.experiments import catch
from scripts.experiments.zoo import zoo_model, zoo_settings
from torchvfa.sb3 import AdaptCallback, RefitCallback, recipe

EPISODES, FIRST_EPISODES = 20, 4


class Task(NamedTuple):
    """An algorithm on an environment, judged ``every`` so many steps. ``top_reward`` bounds the reward of a step."""

    algorithm: type[BaseAlgorithm]
    env_id: str
    threshold: float
    every: int
    top_reward: float = 0.0
    n_envs: int = 1


# The thresholds are Gymnasium's. It has none for Pendulum, and Reacher's is beyond what SAC reaches.
TASKS = {
    f"{task.algorithm.__name__}:{task.env_id}": task
    for task in [
        Task(DQN, "MountainCar-v0", -110, 2000),
        Task(DQN, "Acrobot-v1", -100, 2000),
        Task(DQN, "LunarLander-v3", 200, 5000, math.inf),
        Task(DQN, "Catch-v0", 0.9, 1000, 1),
        Task(PPO, "CartPole-v1", 475, 1024, 1, n_envs=8),
        Task(PPO, "Acrobot-v1", -100, 2048, n_envs=8),
        Task(PPO, "LunarLander-v3", 200, 8192, math.inf, n_envs=8),
        Task(SAC, "Pendulum-v1", -200, 500),
        Task(SAC, "Reacher-v5", -5, 2000),
        Task(A2C, "CartPole-v1", 475, 1024, 1, n_envs=8),
        Task(TD3, "Pendulum-v1", -200, 500),
    ]
}
ARMS = {
    "rival": "Zoo's MLP",  # on pixels, a convolutional network with the Zoo's settings for LunarLander
    "recipe": "recipe",
    "no_refit": "recipe without the refit",
    "no_layer": "recipe without the layer",
    "neither": "recipe with neither",
    "linear": "recipe with the skip connection and a single unit",
    "fixed": "recipe with a full layer that no callback adapts",
    "normalized": "recipe under VecNormalize",
}
TUNED_AS = {A2C: PPO, TD3: SAC}  # these have no rival here, and take the other's step budget


@functools.cache
def evaluation_envs(env_id: str) -> list[gym.Env]:
    return [gym.make(env_id, disable_env_checker=True) for _ in range(EPISODES)]


def mean_return(model: BaseAlgorithm, task: Task, episodes: int = EPISODES, give_up_below: float = -math.inf) -> float:
    """The mean return of greedy episodes from fixed starts, or −∞ as soon as it must fall short."""
    envs, normalizer = evaluation_envs(task.env_id), model.get_vec_normalize_env()
    playing = {env: env.reset(seed=10_000 + index)[0] for index, env in enumerate(envs[:episodes])}
    total, steps_left = 0.0, gym.spec(task.env_id).max_episode_steps
    while playing:
        observations = np.stack(list(playing.values()))
        actions, _ = model.predict(
            normalizer.normalize_obs(observations) if normalizer else observations, deterministic=True
        )
        for env, action in zip(list(playing), actions, strict=True):
            playing[env], reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                del playing[env]
        steps_left -= 1
        if playing and total + task.top_reward * steps_left * len(playing) < give_up_below * episodes:
            return -math.inf
    return total / episodes


def reaches_threshold(model: BaseAlgorithm, task: Task) -> bool:
    """Where rewards have no bound by which to give up early, a few episodes must first earn half of the threshold."""
    if task.top_reward == math.inf and mean_return(model, task, FIRST_EPISODES) < task.threshold / 2:
        return False
    return mean_return(model, task, give_up_below=task.threshold) >= task.threshold


class StopAtThreshold(BaseCallback):
    """Evaluates the greedy policy at intervals, and ends training at the task's threshold or at a limit.

    Ending a run from a callback leaves the schedules of its full budget as they are.
    """

    def __init__(self, task: Task, max_steps: int, max_seconds: float) -> None:
        super().__init__()
        self.task, self.max_steps, self.max_seconds = task, max_steps, max_seconds
        self.solved, self._start = False, time.process_time()

    @property
    def seconds(self) -> float:
        """The CPU time of training, without that of evaluation."""
        return time.process_time() - self._start

    def _on_step(self) -> bool:
        if self.num_timesteps % self.task.every == 0:
            start = time.process_time()
            self.solved = reaches_threshold(self.model, self.task)
            self._start += time.process_time() - start
        return not self.solved and self.num_timesteps < self.max_steps and self.seconds < self.max_seconds


def rival(task: Task, seed: int) -> tuple[BaseAlgorithm, int]:
    """The tuned plain network, and the step budget of every arm."""
    if task.env_id != "Catch-v0":
        return zoo_model(task.env_id, seed, TUNED_AS.get(task.algorithm, task.algorithm))
    settings = zoo_settings(DQN, "LunarLander-v3") | {"policy_kwargs": plain_policy(task), "budget": 30_000}
    budget = settings.pop("budget")
    return DQN("MlpPolicy", task.env_id, seed=seed, device="cpu", **settings), budget


def plain_policy(task: Task) -> dict[str, Any]:
    if task.env_id == "Catch-v0":
        return {"features_extractor_class": catch.PlainCNN, "net_arch": []}
    return recipe(task.algorithm, layer=False).arguments["policy_kwargs"]


def applies(arm: str, task: Task) -> bool:
    """A2C and TD3 have no tuned rival here, images are not normalised, and only PPO's recipe can do without units."""
    exceptions = {
        "rival": task.algorithm in TUNED_AS,
        "normalized": task.env_id == "Catch-v0",
        "linear": task.algorithm is not PPO,
    }
    return not exceptions.get(arm)


def build(arm: str, task: Task, seed: int) -> tuple[BaseAlgorithm, list[BaseCallback], int]:
    """The model, its callbacks and its step budget."""
    model, budget = rival(task, seed)
    if arm == "rival":
        return model, [], budget
    torch.manual_seed(seed)
    encoder = catch.encoder(8) if task.env_id == "Catch-v0" else None
    arguments, callbacks = recipe(task.algorithm, steps=budget, n_envs=task.n_envs, encoder=encoder)
    if arm in ("no_layer", "neither"):
        arguments["policy_kwargs"] = plain_policy(task)
    if arm == "linear":
        arguments["policy_kwargs"]["features_extractor_kwargs"] |= {"capacity": 1}
    if arm == "fixed":
        arguments["policy_kwargs"]["features_extractor_kwargs"] |= {"capacity": 256, "units": 256}
    if arm in ("no_layer", "neither", "fixed", "linear"):
        callbacks = [callback for callback in callbacks if not isinstance(callback, AdaptCallback)]
    if arm in ("no_refit", "neither"):
        callbacks = [callback for callback in callbacks if not isinstance(callback, RefitCallback)]
    env = make_vec_env(task.env_id, task.n_envs)
    env = VecNormalize(env) if arm == "normalized" else env
    return task.algorithm("MlpPolicy", env, seed=seed, device="cpu", **arguments), callbacks, budget


def returns_after_loading(model: BaseAlgorithm, task: Task, steps: list[int]) -> list[float]:
    """The return of a saved model, and of its copy after each further stretch of training with new callbacks."""
    model.save(file := io.BytesIO())
    model = task.algorithm.load(file, make_vec_env(task.env_id, task.n_envs), device="cpu")
    returns = [mean_return(model, task)]
    for stretch, count in enumerate(steps):
        model.learn(count, callback=recipe(task.algorithm).callbacks, reset_num_timesteps=not stretch)
        returns.append(mean_return(model, task))
    return returns


def run(arm: str, name: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    """Train one model, unless the folder has a run that reached the threshold or went on for as long."""
    task, path = TASKS[name], options.folder / f"{name.replace(':', '_')}_{arm}_{seed}.json"
    model, callbacks, budget = build(arm, task, seed)
    limit, resume = min(budget, options.max_steps), options.resume if arm == "recipe" else []
    if path.exists():
        result = json.loads(path.read_text())
        ended = result["solved"] or result["steps"] >= limit or result["seconds"] >= options.max_seconds
        if ended and (not resume or "resumed" in result):
            return result
    stop = StopAtThreshold(task, limit, options.max_seconds)
    model.learn(budget, callback=[*callbacks, stop])
    result = {"steps": model.num_timesteps, "solved": stop.solved, "seconds": stop.seconds}
    if not stop.solved:
        result["return"] = mean_return(model, task)
    if resume:
        result["resumed"] = returns_after_loading(model, task, resume)
    path.with_suffix(".part").write_text(json.dumps(result))
    path.with_suffix(".part").replace(path)
    return result


def by_seed(results: list[dict[str, Any]]) -> str:
    """Each run's steps in thousands, and the last return of those that fell short."""
    notes = ["" if result["solved"] else f"* ({result['return']:.3g})" for result in results]
    return ", ".join(f"{result['steps'] / 1000:.3g}{note}" for result, note in zip(results, notes, strict=True))


def rows(options: argparse.Namespace) -> Iterator[list[object]]:
    for name in options.tasks:
        for arm in options.arms:
            task = TASKS[name]
            if not applies(arm, task):
                continue
            results = [run(arm, name, seed, options) for seed in options.seeds]
            steps, seconds = (statistics.median(result[key] for result in results) for key in ("steps", "seconds"))
            resumed = (" → ".join(f"{value:.0f}" for value in result.get("resumed", ())) for result in results)
            yield [name, ARMS[arm], by_seed(results), f"{steps:,.0f}", seconds, "; ".join(filter(None, resumed))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--max_steps", type=int, default=10**9, help="give up before the Zoo's budget is spent")
    parser.add_argument("--max_seconds", type=float, default=math.inf, help="give up after this much CPU time")
    parser.add_argument("--resume", nargs="+", type=int, default=[], help="load the recipe's model and train it on")
    parser.add_argument("--folder", type=Path, default=Path("logs/deep_rl"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    header = [
        "task",
        "network",
        "thousands of steps by seed (* not reached, with the last return)",
        "median",
        "median CPU s",
        "after loading",
    ]
    print_table(header, rows(options))
