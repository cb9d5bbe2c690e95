"""Experiments with least-squares and sparse methods: ``python -m scripts.experiments.linear SECTION [--seeds N]``."""

import argparse
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import torch
from torch import Tensor, nn

from scripts.benchmarks.timing import print_table
from scripts.experiments.true_values import puddle_values
from torchvfa import Exploration, SolverError, Transitions, collect, evaluate
from torchvfa.envs import BalanceFeatures, ChainWalk, collect_uniform
from torchvfa.methods import (
    BRM,
    LARSTD,
    LCTD,
    LSTD,
    OMPBRM,
    OMPTD,
    ConvergenceWarning,
    FittedQ,
    Method,
    lc_mpi,
    policy_iteration,
)
from torchvfa.nn import Concat, Constant, RawState, RBFGrid

BALANCE, CAR, NOISY_CHAIN = "torchvfa/Balance-v0", "MountainCar-v0", "torchvfa/ChainWalk20-Noise1000-v0"
CAR_BOUNDS = [-1.2, -0.07], [0.6, 0.07]
CHAIN = ChainWalk(20).model


def random_episodes(env: str, episodes: int, seed: int) -> Transitions:
    data = collect(env, steps=12 * episodes, seed=seed)
    assert data.episode.max() >= episodes
    return data[data.episode < episodes]


def steps_balanced(method: Method, episodes: int, limit: int) -> list[int]:
    with gym.wrappers.RecordEpisodeStatistics(gym.make(BALANCE)) as env:
        lengths = []
        for seed in range(episodes):
            fell = evaluate(method, env, episodes=1, seed=seed, max_steps=limit) < 0
            lengths.append(env.length_queue[-1] if fell else limit)
    return lengths


def balance(seeds: int = 10) -> None:
    """LSPI from 1,000 random episodes, then three episodes of up to 3,000 steps."""

    def row(seed: int) -> list[object]:
        method = LSTD(BalanceFeatures(), gamma=0.95, n_actions=3)
        history = policy_iteration(method, random_episodes(BALANCE, 1000, seed))
        return [seed, len(history), steps_balanced(method, 3, 3000)]

    print_table(["seed", "iterations", "steps balanced"], map(row, range(seeds)))


def chain_features() -> nn.Module:
    return Concat([Concat([Constant(1), RBFGrid([0], [19], 5)]), RawState(1000)], split=True)


def noisy_states(repeats: int = 20) -> Tensor:
    noise = torch.randn(20 * repeats, 1000, generator=torch.Generator().manual_seed(0))
    return torch.cat([CHAIN.states.repeat(repeats, 1), noise], 1)


def noise(seeds: int = 10) -> None:
    """RMS value errors from 800 steps of the chain, with 6 useful features and 1,000 of noise."""
    states, policies = noisy_states(), {"random": None, "optimal": lambda state: state[:, 0] > 9.5}

    def errors(policy: Callable | None, seed: int) -> list[float]:
        data = collect(gym.make(NOISY_CHAIN, max_episode_steps=20), policy, steps=800, seed=seed)

        def error(kind: Callable) -> float:
            method = kind(chain_features(), gamma=0.9)
            method.fit(data)
            return float((method(states).view(-1, 20) - CHAIN.values(policy, gamma=0.9)).square().mean().sqrt())

        best = min(error(partial(LSTD, ridge=10 ** (power / 2))) for power in range(-5, 1))
        return [best, *(error(kind) for kind in (LARSTD, LCTD, OMPTD))]

    def row(name: str) -> list[object]:
        table = torch.tensor([errors(policies[name], seed) for seed in range(seeds)])
        means, worst = table.mean(0), (table / table[:, :1]).amax(0)
        cells = (f"{means[i]:.2f} ({means[i] / means[0]:.2f}, worst {worst[i]:.2f})" for i in (1, 2, 3))
        return [name, float(means[0]), *cells]

    print_table(["policy", "LSTD, best ridge", "LARSTD", "LCTD", "OMPTD"], map(row, policies))


def corridor(cells: int, slip: float, seed: int) -> Transitions:
    """1,000 random transitions between a wall and a goal, at a cost of 1. A move is reversed with chance ``slip``."""
    generator = torch.Generator().manual_seed(seed)
    state, action = (torch.randint(count, (1000,), generator=generator) for count in (cells, 2))
    right = action.bool() ^ (torch.rand(1000, generator=generator) < slip)
    after = (state + 2 * right - 1).clamp_min(0)
    return Transitions(
        state=state, action=action, reward=-torch.ones(1000), next_state=after, terminated=after == cells
    )


def corridors(seeds: int = 4) -> None:
    """How often the final policy walks away from the goal in some cell, on a few RBFs and no constant."""

    def cell(kind: Callable, cells: int, points: int, slip: float) -> str:
        wrong = silent = 0
        for gamma, seed in itertools.product((0.99, 1), range(seeds)):
            method = kind(RBFGrid([0], [cells], points), gamma=gamma, n_actions=2)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                converged = policy_iteration(method, corridor(cells, slip, seed))[-1]["policy/converged"]
            if not method.policy(torch.arange(cells)).all():
                wrong, silent = wrong + 1, silent + int(converged)
        return f"{wrong} ({silent})"

    tasks = [(9, 4, 0), (20, 4, 0), (40, 4, 0), (30, 6, 0.1), (60, 8, 0)]
    header = ["cells", "RBFs", "slip", *(f"{name}: wrong of {2 * seeds} (unwarned)" for name in ("LSPI", "FittedQ"))]
    print_table(header, ([*task, cell(LSTD, *task), cell(FittedQ, *task)] for task in tasks))


def residual(seeds: int = 5) -> None:
    """Relative RMS errors in V of the uniform policy, from 5,000 steps of puddle world and 341 features."""
    truth = puddle_values(0.95, uniform=True)
    datasets = [collect("torchvfa/PuddleWorld-v0", steps=5000, seed=seed) for seed in range(seeds)]

    def error(kind: Callable, data: Transitions) -> float:
        method = kind(Concat([Constant(2), RBFGrid([0, 0], [1, 1], [2, 4, 8, 16])]), gamma=0.95)
        method.fit(data)
        values = torch.from_numpy(truth(data.state))
        return float((method(data.state) - values).norm() / values.norm())

    kinds: dict[str, Callable] = {kind.__name__: kind for kind in (LSTD, BRM, OMPTD, OMPBRM)}
    kinds["BRM(doubled=False)"] = partial(BRM, doubled=False)
    print_table(list(kinds), [[statistics.mean(error(kind, data) for data in datasets) for kind in kinds.values()]])


def ridge(seeds: int = 8) -> None:
    """Greedy returns on mountain car from 20,000 random steps, with the default ridge and with fixed ones."""
    play = Exploration(1.0, max_hold=100)
    datasets = [collect(CAR, steps=20_000, seed=seed, exploration=play) for seed in range(20, 20 + seeds)]

    def row(kind: Callable, ridge: float | None) -> list[object]:
        returns = []
        for data in datasets:
            method = kind(RBFGrid(*CAR_BOUNDS, 8), gamma=0.99, n_actions=3, ridge=ridge)
            policy_iteration(method, data)
            returns.append(round(float(evaluate(method, CAR, episodes=3).mean())))
        return [kind.__name__, "default" if ridge is None else ridge, returns]

    settings = [(LSTD, None), (LSTD, 1e-8), (LSTD, 1e-6), (LSTD, 1e-4), (FittedQ, None)]
    print_table(["method", "ridge", "return for each seed"], (row(*setting) for setting in settings))


@dataclass
class Task:
    features: Callable[[], nn.Module]
    data: Callable[[int], Transitions]
    gamma: float
    penalties: tuple[float, float]  # the first and last of eleven, evenly spaced in their logarithm
    quality: Callable[[Method], float]


def chain_quality(method: Method) -> float:
    """The policy's exact mean value as a share of the optimum's. Noise makes it a random policy over the 20 states."""
    right = method.policy(noisy_states()).view(-1, 20).double().mean(0)
    values = CHAIN.values(torch.stack([1 - right, right], 1), gamma=0.9)
    return float(values.mean() / CHAIN.optimal_values(gamma=0.9).mean())


TASKS = {
    "car": Task(
        lambda: Concat([Constant(2), RBFGrid(*CAR_BOUNDS, [2, 4, 8, 16])]),
        lambda seed: collect_uniform(CAR, steps=2000, seed=seed),
        0.99,
        (0.08, 0.02),
        lambda method: float(evaluate(method, CAR, episodes=2).mean()),
    ),
    "chain": Task(
        chain_features,
        lambda seed: collect(gym.make(NOISY_CHAIN, max_episode_steps=20), steps=1000, seed=seed),
        0.9,
        (0.04, 0.012),
        chain_quality,
    ),
    "pendulum": Task(
        lambda: Concat([Constant(2), RBFGrid([-1.6, -6], [1.6, 6], [3, 6, 12])]),
        lambda seed: random_episodes(BALANCE, 200, seed),
        0.95,
        (0.008, 0.004),
        lambda method: statistics.mean(steps_balanced(method, 1, 500)),
    ),
}


def _separately(kind: type, task: Task, data: Transitions, penalties: list[float]) -> tuple[Sequence, Sequence]:
    options = {"gamma": task.gamma, "n_actions": data.spaces.n_actions}
    methods = [kind(task.features(), penalty=penalty, **options) for penalty in penalties]
    return methods, [policy_iteration(method, data, max_iterations=15) for method in methods]


def _together(task: Task, data: Transitions, penalties: list[float]) -> tuple[Sequence, Sequence]:
    path = lc_mpi(task.features(), data, gamma=task.gamma, n_actions=data.spaces.n_actions, penalties=penalties)
    return path, path.histories


def steps(seeds: int = 3, tasks: Sequence[str] = tuple(TASKS)) -> None:
    """Solver steps, CPU time and policy quality over eleven penalties, each with at most 15 policy evaluations."""
    runners = {"LARS-TD": partial(_separately, LARSTD), "LC-TD": partial(_separately, LCTD), "LC-MPI": _together}

    def figures(task: Task, runner: Callable) -> Iterator[list[float]]:
        penalties = torch.linspace(*torch.tensor(task.penalties).log(), 11).exp().tolist()
        for seed in range(seeds):
            data, start = task.data(seed), time.process_time()
            try:
                methods, histories = runner(task, data, penalties)
            except SolverError as error:
                print(f"seed {seed} failed: {error}")
                continue
            seconds, counts = time.process_time() - start, [s["solver/steps"] for h in histories for s in h]
            quality = [task.quality(method) for method in methods]
            yield [statistics.mean(counts), sum(counts) / 11, seconds, statistics.median(quality), max(quality)]

    header = ["task", "method", "steps an evaluation", "steps a penalty", "CPU s", "median policy", "best policy"]
    rows = (
        [task, name, *map(statistics.mean, zip(*figures(TASKS[task], runner), strict=True))]
        for task in tasks
        for name, runner in runners.items()
    )
    print_table(header, rows)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (balance, corridors, noise, residual, ridge, steps)}
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("section", choices=sections)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="for steps")
    options = vars(parser.parse_args())
    torch.set_num_threads(1)
    sections[options.pop("section")](**options)
