"""How well the generating and averaging methods learn.

python -m scripts.experiments.generated {bebf,growth,mountain_car}
"""

import argparse
import functools
import math
from collections.abc import Iterator
from statistics import median

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from scripts.benchmarks.timing import print_table
from torchvfa import Transitions, collect
from torchvfa.data import evaluate
from torchvfa.envs import ChainWalk, collect_uniform
from torchvfa.methods import BEBF, KBRL, LSTD, InterpolatedQ, Method, ValuePursuit
from torchvfa.nn import RawState, RBFGrid

GAMMA, SEEDS = 0.95, range(5)
# Each task's environment, its policy for one state, and how many rollouts estimate a true value.
TASKS = {
    "puddle world": ("torchvfa/PuddleWorld-v0", lambda x, y: 1 if x < y else 3, 20),
    "swing-up": ("torchvfa/SwingUp-v0", lambda _, speed: 2 if speed > 0 else 0, 1),
}


def trajectories(task: str, seed: int) -> Transitions:
    """10,000 steps of the task's policy, without the actions."""
    env, act, _ = TASKS[task]
    data = collect(env, lambda states: [act(*state) for state in states.tolist()], steps=10_000, seed=seed)
    return Transitions(**data.columns() | {"action": None, "action_probability": None})


@functools.cache
def true_values(task: str) -> tuple[Tensor, Tensor]:
    """400 states of an independent run, and their mean returns."""
    name, act, rollouts = TASKS[task]
    env, states = gym.make(name).unwrapped, trajectories(task, seed=100).state[::25]
    env.reset(seed=0)

    def play(state: np.ndarray) -> float:
        env.state, total = state.astype(np.float64), 0.0
        for step in range(150):
            state, reward, terminated, *_ = env.step(act(*state))
            total += GAMMA**step * reward
            if terminated:
                break
        return total

    return states, torch.tensor([np.mean([play(state) for _ in range(rollouts)]) for state in states.numpy()])


def error(method: Method, data: Transitions, states: Tensor, values: Tensor) -> float:
    """The root-mean-square error after a fit, as a share of the values' standard deviation."""
    method.fit(data)
    return float((method(states) - values).square().mean().sqrt() / values.std())


def bebf_rows() -> Iterator[list]:
    for task in TASKS:
        results = []
        for seed in SEEDS:
            data, method = trajectories(task, seed), BEBF(gamma=GAMMA, seed=seed)
            own = error(method, data, *true_values(task))
            side = math.ceil(math.sqrt(len(method.weights)))
            grids = [LSTD(RBFGrid.from_data(data, side, overlap=overlap), gamma=GAMMA) for overlap in (0.5, 0.75, 1.0)]
            results.append([len(method.weights), own, *(error(grid, data, *true_values(task)) for grid in grids)])
        units, own, *grid_errors = map(median, zip(*results, strict=True))
        yield [task, units, own, min(grid_errors)]


def growth_rows() -> Iterator[list]:
    chain = ChainWalk(50).model
    cases = {task: (functools.partial(trajectories, task), true_values(task)) for task in TASKS}
    walk = Transitions(**chain.transitions().columns() | {"action": None})
    cases["50-state chain"] = (
        lambda seed: walk[torch.randint(len(walk), (10_000,))],
        (chain.states, chain.values(gamma=GAMMA)),
    )
    for task, (draw, truth) in cases.items():
        samples, dictionary = [draw(seed) for seed in range(3)], RawState(truth[0].shape[1])
        methods = [ValuePursuit(gamma=GAMMA, dictionary=dictionary, grow=grow) for grow in (False, True)]
        yield [task, *(median(error(method, data, *truth) for data in samples) for method in methods)]


def mountain_car_rows() -> Iterator[list]:
    samples = [collect_uniform("MountainCar-v0", steps=20_000, seed=seed) for seed in SEEDS]
    for kind in (ValuePursuit, InterpolatedQ, KBRL):
        returns = []
        for seed, data in zip(SEEDS, samples, strict=True):
            method = kind(gamma=0.99, seed=seed)
            method.fit(data)
            returns.append(float(evaluate(method, "MountainCar-v0", episodes=20).mean()))
        yield [kind.__name__, median(returns), min(returns), max(returns)]


SECTIONS = {
    "bebf": (["task", "units", "BEBF", "LSTD on the best grid"], bebf_rows),
    "growth": (["task", "fixed dictionary", "growing"], growth_rows),
    "mountain_car": (["method", "median return", "worst", "best"], mountain_car_rows),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    header, rows = SECTIONS[parser.parse_args().section]
    torch.manual_seed(0)
    print_table(header, rows())
