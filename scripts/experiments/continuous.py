"""AdaptiveActorCritic beside Stable-Baselines3's SAC, on one thread. It needs the extras `mujoco` and `box2d`.

`returns` scores the agent, and `speed` times a step of both. `curves` trains SAC too, for hours, and draws both against
steps and CPU time. Each run's result is kept in a file, so an interrupted benchmark resumes, and a larger `--seeds`
runs only the missing seeds.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gymnasium as gym
import torch

from scripts.benchmarks.timing import print_table
from torchvfa import evaluate
from torchvfa.data import Collector
from torchvfa.methods import AdaptiveActorCritic

FOLDER = Path("logs/benchmark_continuous")
REGULATOR = "torchvfa/LinearQuadratic-v0"
CURVE_SHARES = (0.1, 0.25, 0.5, 1.0)  # of a task's steps, at which a run is scored


class Task(NamedTuple):
    steps: int
    episodes: int


TASKS = {
    "Pendulum-v1": Task(20_000, 100),
    "InvertedPendulum-v5": Task(20_000, 5),
    "InvertedDoublePendulum-v5": Task(10_000, 5),
    "Reacher-v5": Task(20_000, 100),
    "MountainCarContinuous-v0": Task(20_000, 20),
    REGULATOR: Task(20_000, 50),
    "LunarLanderContinuous-v3": Task(40_000, 20),
    "Pusher-v5": Task(50_000, 30),
    "HalfCheetah-v5": Task(100_000, 5),
    "Hopper-v5": Task(100_000, 5),
    "Walker2d-v5": Task(100_000, 5),
    "Swimmer-v5": Task(20_000, 3),
}


class Point(NamedTuple):
    """A moment of a run. ``seconds`` is the CPU time of training alone, the simulator included."""

    steps: int
    seconds: float
    score: float


Learner = tuple[Callable[[int], object], Any]  # a function that trains for so many more steps, and what acts


def actor_critic(task: str, seed: int) -> Learner:
    """The rounds of `TrajectoryTD`, without its logs and pictures."""
    agent, collector = AdaptiveActorCritic(seed=seed), Collector(task, seed=seed, grid_points=0)
    agent.bind(collector.spaces)

    def learn(steps: int) -> None:
        end = collector.steps + steps
        while collector.steps < end:
            agent.update(collector.collect(agent.exploring_policy, steps=min(agent.round_steps, end - collector.steps)))

    return learn, agent


def sac(task: str, seed: int) -> Learner:
    """The library's defaults, with the RL Zoo's learning rate on Pendulum."""
    from stable_baselines3 import SAC

    model = SAC("MlpPolicy", task, learning_rate=1e-3 if task == "Pendulum-v1" else 3e-4, seed=seed, device="cpu")
    return (
        lambda steps: model.learn(steps, reset_num_timesteps=False),
        lambda observation: model.predict(observation, deterministic=True)[0],
    )


def score(agent: Any, task: str) -> float:
    """Every agent is scored from the same starts, which no training run uses."""
    return float(evaluate(agent, task, episodes=TASKS[task].episodes, seed=100_000).mean())


def cpu_seconds(learn: Callable[[int], object], steps: int) -> float:
    start = time.process_time()
    learn(steps)
    return time.process_time() - start


def run(make: Callable[[str, int], Learner], task: str, seed: int) -> list[Point]:
    path = FOLDER / f"{make.__name__}_{task.replace('/', '_')}_{TASKS[task].steps}_{seed}.json"
    if not path.exists():
        (learn, agent), points = make(task, seed), [Point(0, 0.0, 0.0)]
        for share in CURVE_SHARES:
            steps = round(share * TASKS[task].steps)
            seconds = points[-1].seconds + cpu_seconds(learn, steps - points[-1].steps)
            points.append(Point(steps, seconds, score(agent, task)))
        path.write_text(json.dumps(points[1:]))
    return [Point(*point) for point in json.loads(path.read_text())]


def return_rows(tasks: Sequence[str], seeds: range) -> Iterator[list[object]]:
    for task in tasks:
        runs = [run(actor_critic, task, seed) for seed in seeds]
        medians = [f"{median(point.score for point in points):.5g}" for points in zip(*runs, strict=True)]
        finals = ", ".join(f"{points[-1].score:.5g}" for points in runs)
        yield [task, f"{TASKS[task].steps:,}", *medians, finals, median(points[-1].seconds for points in runs)]
        if task == REGULATOR:
            gain = gym.make(task).unwrapped.best_gain()
            yield ["Riccati's solution", *[""] * 4, f"{score(lambda state, k=gain: -k @ state, task):.5g}", "", ""]


def speed_rows(tasks: Sequence[str], _: range) -> Iterator[list[object]]:
    """A step of SAC costs the same throughout, once it has begun to learn. Ours is averaged over a whole run."""
    for task in tasks:
        learn, steps = sac(task, 0)[0], TASKS[task].steps
        learn(150)
        theirs, ours = cpu_seconds(learn, 200) / 200, run(actor_critic, task, 0)[-1].seconds / steps
        yield [task, 1000 * theirs, 1000 * ours, theirs / ours]


def curve_rows(tasks: Sequence[str], seeds: range) -> Iterator[list[object]]:
    from matplotlib.figure import Figure

    from scripts.experiments.runs import plot_median

    figure = Figure(figsize=(3.2 * len(tasks), 5.6), dpi=80, layout="constrained")
    for task, plots in zip(tasks, figure.subplots(2, len(tasks), squeeze=False).T, strict=True):
        makers = {"AdaptiveActorCritic": actor_critic, "SAC": sac}
        agents: dict[str, Any] = {name: [run(make, task, seed) for seed in seeds] for name, make in makers.items()}
        for plot, x, label in zip(plots, ("steps", "seconds"), ("environment steps", "CPU seconds"), strict=True):
            for name, runs in agents.items():
                plot_median(plot, runs, x, "score", name)
            plot.set(title=task, xlabel=label, ylabel="greedy return", xscale="log" if x == "seconds" else "linear")
        finals = [[points[-1] for points in runs] for runs in agents.values()]
        yield [task, *(median(getattr(p, field) for p in last) for field in ("score", "seconds") for last in finals)]
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(FOLDER / "curves.png")


SECTIONS = {
    "returns": (["task", "steps", "at 10%", "at 25%", "at 50%", "at the end", "by seed", "CPU s"], return_rows),
    "speed": (["task", "SAC's ms a step", "ours", "ratio"], speed_rows),
    "curves": (["task", "our return", "SAC's", "our CPU s", "SAC's"], curve_rows),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="ID")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="the length of a run, instead of each task's own")
    arguments = parser.parse_args()
    if arguments.steps:
        TASKS.update({name: task._replace(steps=arguments.steps) for name, task in TASKS.items()})
    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for section in arguments.sections:
        print_table(SECTIONS[section][0], SECTIONS[section][1](arguments.tasks, range(arguments.seeds)))
