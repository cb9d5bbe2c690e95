"""Sections of agent.py: the default agent on tasks whose answers are known."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np

from scripts.experiments.agent_runs import SEEDS, remembered
from scripts.experiments.runs import Point, train
from scripts.experiments.true_values import TRUE_VALUES
from torchvfa import collect, envs
from torchvfa.methods import AdaptiveQ

INVENTORIES = [(2, 4), (4, 4), (2, 9), (4, 9)]
OPTIONS = {"put": (envs.BermudanPut, 4.478), "max-call-2": (envs.BermudanMaxCall, 13.90)}
OPTIONS["max-call-5"] = functools.partial(envs.BermudanMaxCall, 5), 26.15
OPTION_STEPS, TEST_PATHS, VALUE_STEPS = 30_000, 100_000, 20_000


def run(name: str, make: Callable[[], gym.Env], score: Callable[[Any], float], *arguments: object) -> list[Point]:
    if name not in gym.registry:
        gym.register(name, make, disable_env_checker=True)
    return train(["--env", name, *arguments], score)


def spread(runs: list[list[Point]], digits: int) -> list[object]:
    """The median score with the least and the greatest, and the median CPU seconds."""
    scores = [points[-1].score for points in runs]
    return [
        *(f"{pick(scores):.{digits}f}" for pick in (median, min, max)),
        median(points[-1].seconds for points in runs),
    ]


@remembered
def inventory(lead: int, penalty: int, steps: int, seed: int) -> list[Point]:
    task = envs.Inventory(lead, penalty)
    make = functools.partial(gym.make, "torchvfa/Inventory-v0", lead=lead, penalty=penalty)
    arguments = "--steps", steps, "--seed", seed
    return run(
        f"Inventory{lead}x{penalty}-v0", make, lambda agent: task.cost(agent.policy, runs=500, periods=400), *arguments
    )


def inventory_rows(steps: int) -> Iterator[list[object]]:
    for lead, penalty in INVENTORIES:
        runs = [inventory(lead, penalty, steps, seed) for seed in SEEDS]
        yield [f"L = {lead}, p = {penalty}", *spread(runs, 2), f"{envs.Inventory(lead, penalty).optimal_cost():.2f}"]


@remembered
def battery(seed: int) -> list[Point]:
    task = envs.Battery()
    arguments = ["--env", "torchvfa/Battery-v0", "--seed", seed]
    return train(arguments, lambda agent: 100 * task.value(agent.policy) / task.optimal_value())


def battery_rows() -> Iterator[list[object]]:
    yield ["battery, % of the optimum", *spread([battery(seed) for seed in SEEDS], 1), 100]


@remembered
def option(name: str, seed: int) -> list[Point]:
    make = OPTIONS[name][0]
    paths = make().paths(TEST_PATHS, seed=100_000)
    arguments = "--model.method.gamma=1", "--steps", OPTION_STEPS, "--seed", seed
    return run(f"{name}x-v0", make, lambda agent: make().value(agent.policy, paths), *arguments)


def option_rows() -> Iterator[list[object]]:
    for name, (_, price) in OPTIONS.items():
        yield [name, *spread([option(name, seed) for seed in SEEDS], 3), str(price)]


@remembered
def deep_sea(seed: int) -> list[Point]:
    arguments = ["--env", "torchvfa/DeepSea-v0", "--seed", seed]
    return train(arguments, lambda agent: float(collect(envs.DeepSea(), agent.policy, steps=14).reward.sum()))


def deep_sea_rows() -> Iterator[list[object]]:
    yield ["deep sea of length 14", *spread([deep_sea(seed) for seed in SEEDS], 2), envs.DeepSea.optimal_return]


def value_error(task: str, agent: Any) -> float:
    """The RMS error of V over the remembered states, as a percentage of the true values' RMS."""
    state = agent.replay_buffer.state
    truth = TRUE_VALUES[task](agent.gamma)(state)
    return float(100 * np.linalg.norm(agent(state).amax(1).numpy() - truth) / np.linalg.norm(truth))


@remembered
def values(task: str, gamma: float, source: str, seed: int) -> list[Point]:
    if source == "online":
        arguments = ["--env", task, f"--model.method.gamma={gamma}", "--steps", VALUE_STEPS, "--seed", seed]
        return train(arguments, functools.partial(value_error, task))
    agent, gather = AdaptiveQ(gamma=gamma, seed=seed), envs.collect_uniform if "Puddle" in task else collect
    data, start = gather(task, steps=VALUE_STEPS, seed=seed), time.process_time()
    agent.fit(data)
    return [Point(0, VALUE_STEPS, time.process_time() - start, agent.n_active, value_error(task, agent))]


def value_rows() -> Iterator[list[object]]:
    for task, source, gamma in itertools.product(TRUE_VALUES, ("logs", "online"), (0.99, 0.999)):
        yield [f"{task}, {source}, γ = {gamma}", *spread([values(task, gamma, source, seed) for seed in SEEDS], 1), 0]


HEADER = ["task", "median", "least", "greatest", "CPU s", "best possible"]
SECTIONS = {
    "inventory": (HEADER, functools.partial(inventory_rows, 20_000)),
    "long_inventory": (HEADER, functools.partial(inventory_rows, 100_000)),
    "battery": (HEADER, battery_rows),
    "options": (HEADER, option_rows),
    "deep_sea": (HEADER, deep_sea_rows),
    "values": (HEADER, value_rows),
}
