"""The default agent on tasks with known answers, and on classic control beside tuned deep RL and SARSA(λ). One thread.

Each run's result is kept in a file, so an interrupted benchmark goes on where it stopped.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback

from scripts.benchmarks.timing import print_table
from scripts.experiments import agent_operations
from scripts.experiments.agent_runs import FOLDER, SEEDS, remembered
from scripts.experiments.runs import Point, plot_median, train
from scripts.experiments.zoo import zoo_model
from torchvfa import evaluate
from torchvfa.envs import register_noisy

EPISODES, CURVE_EPISODES = 100, 10
AGENT = ["--model.method=torchvfa.methods.AdaptiveQ"]  # also for Box actions, which it cuts into a grid
REWARD_UNIT = 1000.0
SARSA_BOUNDS = {
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "CartPole-v1": ([-2.4, -3, -0.21, -3.5], [2.4, 3, 0.21, 3.5]),
    "Acrobot-v1": ([-1, -1, -1, -1, -12.6, -28.3], [1, 1, 1, 1, 12.6, 28.3]),
    "Pendulum-v1": ([-1, -1, -8], [1, 1, 8]),
}
TASKS = list(SARSA_BOUNDS)


def scorer(task: str, episodes: int) -> Callable[[Any], float]:
    """Every agent is scored from the same starts, which no training run uses."""
    return lambda agent: float(evaluate(agent, task, episodes=episodes, seed=100_000).mean())


@remembered
def default_agent(task: str, steps: int, seed: int) -> list[Point]:
    return train([*AGENT, "--env", task, "--steps", steps, "--seed", seed], scorer(task, EPISODES))


@remembered
def default_curve(task: str, seed: int) -> list[Point]:
    return train([*AGENT, "--env", task, "--seed", seed], scorer(task, CURVE_EPISODES), every=2)


@remembered
def sarsa_curve(task: str, seed: int) -> list[Point]:
    low, high = SARSA_BOUNDS[task]
    features = [f"--model.method.features.{name}={value}" for name, value in (("low", low), ("high", high))]
    settings = ["--model.method.gamma=0.99", "--model.exploration.epsilon=0.01", "--model.method.features.tiles=6"]
    common = ["--config", "sarsa_mountain_car", "--env", task, "--steps", 50_000, "--trainer.logger=false"]
    return train([*common, *features, *settings, "--seed", seed], scorer(task, CURVE_EPISODES), every=200)


class ZooScorer(BaseCallback):
    """Scores a Stable-Baselines3 model at intervals, off the clock."""

    def __init__(self, task: str, every: int) -> None:
        super().__init__()
        self.task, self.every, self.points, self.start = task, every, [], time.process_time()

    def record(self, episodes: int) -> None:
        now = time.process_time()
        score = scorer(self.task, episodes)(lambda observation: self.model.predict(observation, deterministic=True)[0])
        self.points.append(Point(0, self.num_timesteps, now - self.start, 0, score))
        self.start += time.process_time() - now

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every == 0:
            self.record(CURVE_EPISODES)
        return True


@remembered
def zoo_curve(task: str) -> list[Point]:
    model, budget = zoo_model(task, seed=0)
    callback = ZooScorer(task, budget // 10)
    model.learn(budget, callback=callback)
    callback.record(EPISODES)
    return callback.points


def in_other_units(task: str) -> str:
    """Register the task with each coordinate rescaled by up to 1,000 either way and shifted, and larger rewards."""

    def make() -> gym.Env:
        env = gym.make(task)
        scale = np.logspace(-3, 3, env.observation_space.shape[0])
        space = gym.spaces.Box(-np.inf, np.inf, scale.shape, np.float64)
        env = gym.wrappers.TransformObservation(env, lambda observation: scale * (observation + 50.0), space)
        return gym.wrappers.TransformReward(env, lambda reward: REWARD_UNIT * reward)

    gym.register(f"Units{task}", make, disable_env_checker=True)
    return f"Units{task}"


def finals(task: str, steps: int = 20_000, field: str = "score") -> list[float]:
    return [getattr(default_agent(task, steps, seed)[-1], field) for seed in SEEDS]


def return_rows() -> Iterator[list[object]]:
    for task in TASKS:
        figures = median(finals(task, 10_000)), median(finals(task)), min(finals(task))
        yield [task, *(f"{figure:.1f}" for figure in figures), round(median(finals(task, field="units")))]


def seed_rows() -> Iterator[list[object]]:
    for task in TASKS:
        scores = [default_agent(task, 20_000, seed)[-1].score for seed in range(100, 120)]
        yield [task, *(f"{figure:.1f}" for figure in np.percentile(scores, [50, 10, 0]))]


def rival_rows() -> Iterator[list[object]]:
    for task in TASKS:
        zoo, seconds = zoo_curve(task)[-1], median(finals(task, field="seconds"))
        yield [task, f"{zoo.score:.1f}", f"{zoo.steps:,}", zoo.seconds, seconds, zoo.seconds / seconds]


def curve_rows() -> Iterator[list[object]]:
    figure = Figure(figsize=(13, 5.6), dpi=80, layout="constrained")
    for task, plots in zip(TASKS, figure.subplots(2, 4).T, strict=True):
        agents = {
            "AdaptiveQ": [default_curve(task, seed) for seed in SEEDS],
            "Zoo's DQN or SAC": [zoo_curve(task)[:-1]],
            "SARSA(λ) on tiles": [sarsa_curve(task, seed) for seed in SEEDS[:3]],
        }
        for plot, (x, label) in zip(
            plots, {"steps": "environment steps", "seconds": "CPU seconds"}.items(), strict=True
        ):
            for name, runs in agents.items():
                plot_median(plot, runs, x, "score", name)
            plot.set(title=task, xlabel=label, ylabel="greedy return", xscale="log")
        yield [task, median(run[-1].score for run in agents["SARSA(λ) on tiles"])]
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig("docs/images/default_agent.png")


def robustness_rows() -> Iterator[list[object]]:
    for task in TASKS:
        noisy, scaled = median(finals(register_noisy(task, 4))), median(finals(in_other_units(task))) / REWARD_UNIT
        yield [task, *(f"{figure:.1f}" for figure in (median(finals(task)), noisy, scaled))]


def other_rows(tasks: dict[str, int]) -> Iterator[list[object]]:
    for task, steps in tasks.items():
        scores = finals(task, steps)
        yield [task, f"{steps:,}", median(scores), min(scores), max(scores), median(finals(task, steps, "seconds"))]


def scaling_rows() -> Iterator[list[object]]:
    for capacity in (200, 400):
        arguments = ["--env", "MountainCar-v0", f"--model.method.capacity={capacity}", "--steps"]
        short, long = (train([*arguments, steps], scorer("MountainCar-v0", 20))[-1] for steps in (20_000, 200_000))
        yield [capacity, short.seconds, long.seconds, long.seconds / short.seconds, long.score]


OTHER_TASKS = dict.fromkeys(
    ("MountainCarContinuous-v0", "FrozenLake-v1", "CliffWalking-v1", "Taxi-v4", "torchvfa/PuddleWorld-v0"), 20_000
)
SPREAD = ["task", "steps", "median", "worst", "best", "CPU s"]
SECTIONS = {
    "returns": (["task", "at 10,000 steps", "at 20,000", "worst seed at 20,000", "units"], return_rows),
    "seeds": (["task, over 20 more seeds", "median", "tenth percentile", "worst"], seed_rows),
    "rivals": (["task", "Zoo's return", "its steps", "its CPU s", "our CPU s", "ratio"], rival_rows),
    "curves": (["task", "SARSA(λ) at 50,000 steps"], curve_rows),
    "robustness": (["task", "plain", "4 noise coordinates", "other units"], robustness_rows),
    "other": (SPREAD, functools.partial(other_rows, OTHER_TASKS)),
    "lander": (SPREAD, functools.partial(other_rows, {"LunarLander-v3": 100_000})),
    "short_lander": (SPREAD, functools.partial(other_rows, {"LunarLander-v3": 50_000})),
    "scaling": (["capacity", "CPU s at 20,000 steps", "at 200,000", "ratio", "return at 200,000"], scaling_rows),
} | agent_operations.SECTIONS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="how many seeds each median takes")
    options = parser.parse_args()
    SEEDS[:] = range(options.seeds)
    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for section in options.sections:
        print_table(SECTIONS[section][0], SECTIONS[section][1]())
