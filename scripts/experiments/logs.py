"""Learning from logs and evaluating by them: the figures under "Learning from logs" in docs/results.md.

python -m scripts.experiments.logs safety [--seeds 10] [--logs tank]
python -m scripts.experiments.logs gymnasium [--seeds 3] [--logs Acrobot]
python -m scripts.experiments.logs coverage [--seeds 25]
python -m scripts.experiments.logs cross_fitted [--seeds 10] [--logs tank]
python -m scripts.experiments.logs million
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from tests.methods.offline.tasks import LOGS, car, inventory, tank
from torchvfa import Transitions, collect, evaluate, load
from torchvfa.data import Exploration, Policy
from torchvfa.methods import AdaptiveQ, TabularQ, estimate_return
from torchvfa.methods.offline import CannotEstimateError, Estimate
from torchvfa.methods.offline.behaviour import LoggedPolicy

TARGETS = [  # the logs, how many transitions, and the policy to evaluate
    ("inventory, base-stock 20, 30% moved", 20_000, "base-stock 19", inventory.base_stock(19)),
    ("inventory, base-stock 20, 30% moved", 5000, "base-stock 21", inventory.base_stock(21)),
    ("tank, proportional, 20% moved", 20_000, "a damped controller", tank.controller(0.8, 0.5)),
    ("tank, proportional, 20% moved", 5000, "itself", LOGS["tank, proportional, 20% moved"][1]),
    ("tank, half random", 5000, "the proportional controller", tank.controller(0.5)),
    ("car, rule, 10% random", 3000, "the rule", car.pump),
    ("car, rule, 10% random", 3000, "20% random", car.noisy(car.pump, random=0.2)),
    ("car, expert", 3000, "itself", car.expert),
]
RULES: dict[str, tuple[Policy, float]] = {  # a rule for each task, and the share of random actions in its logs
    "Acrobot-v1": (lambda state: 2 * (state[:, 5] > 0).long(), 0.2),
    "CartPole-v1": (lambda state: (state[:, 2] + 0.1 * state[:, 3] > 0).long(), 0.4),
    "LunarLander-v3": (lambda state: landing_rule(state), 0.15),
}


def landing_rule(state: Tensor) -> Tensor:
    """Gymnasium's own heuristic for the lander."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env = gym.Env()
    env.continuous = False
    return torch.tensor([heuristic(env, row) for row in state.numpy()])


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def cloned(data: Transitions) -> Policy:
    copy = LoggedPolicy()
    copy.fit(data, torch.Generator().manual_seed(0))
    return copy.likeliest


def learned(data: Transitions, kind: type = AdaptiveQ, **options: Any) -> Any:
    agent = kind(**options)
    agent.fit(data)
    return agent.policy


def seeds(options: argparse.Namespace, count: int) -> range:
    return range(options.first_seed, options.first_seed + (options.seeds or count))


def chosen(options: argparse.Namespace, name: str) -> bool:
    return any(part in name for part in options.logs)


def compare(logs: list[Transitions], score: Callable[[Policy], float]) -> None:
    for label, learn in ("cloning", cloned), ("AdaptiveQ", learned):
        runs = [timed(learn, data) for data in logs]
        scores, seconds = [score(policy) for policy, _ in runs], statistics.median(run[1] for run in runs)
        summary = f"median {statistics.median(scores):.2f}, worst {min(scores):.2f}, {seconds:.1f} s"
        print(f"  {label}: {summary}", np.round(scores, 2).tolist(), flush=True)


def safety(options: argparse.Namespace) -> None:
    """The score of each learner's policy, on 200 episodes that are the same for all."""
    for name, (task, logged) in LOGS.items():
        if chosen(options, name):
            print(f"{name}: logged {task.score(logged, 200):.2f}")
            logs = [task.logs(logged, seed) for seed in seeds(options, 10)]
            compare(logs, lambda policy, task=task: task.score(policy, 200))


def gymnasium(options: argparse.Namespace) -> None:
    """The same on 5,000 transitions of Gymnasium's tasks, and 20 episodes. The lander needs the extra `box2d`."""
    for name, (rule, epsilon) in RULES.items():
        if not chosen(options, name):
            continue
        noise = Exploration(epsilon)
        logs = [collect(name, rule, steps=5000, seed=seed, exploration=noise) for seed in seeds(options, 3)]
        whole = [data[data.episode < data.episode.max()] for data in logs]
        returns = torch.cat([data.episode.bincount(data.reward) for data in whole])
        print(f"{name}, {epsilon:.0%} random: logged {returns.mean():.1f} over {len(returns)} episodes")

        def score(policy: Any, name: str = name) -> float:
            agent = getattr(policy, "method", lambda state: int(policy(torch.as_tensor(state)[None].double())))
            return float(evaluate(agent, name, episodes=20, seed=10**6).mean())

        compare(logs, score)


def summarize(label: str, runs: list[tuple[Estimate, float, float, float]], total: int) -> None:
    """Each run is an estimate, its CPU seconds, the true return and the true gain."""
    if not runs:
        print(f"{label}: 0 of {total} answered", flush=True)
        return
    print(
        f"{label}: {len(runs)} of {total} answered, "
        f"{sum(one.low <= truth <= one.high for one, _, truth, _ in runs)} cover, "
        f"{sum(one.gain_low <= gain <= one.gain_high for one, _, _, gain in runs)} cover the gain, "
        f"{sum(one.gain_low > 0 for one, _, _, gain in runs if gain <= 0)} of {sum(run[3] <= 0 for run in runs)} claim "
        f"a gain falsely, {sum(one.gain_low > 0 for one, _, _, gain in runs if gain > 0)} truly, "
        f"width {statistics.median((one.high - one.low) / abs(truth) for one, _, truth, _ in runs):.1%}, "
        f"{statistics.median(run[1] for run in runs):.2f} s",
        flush=True,
    )


def judged(data: Transitions, policy: Policy, gamma: float, *truth: float, **options: Any) -> list[Any]:
    """One run for `summarize`, or none if the logs cannot tell."""
    try:
        return [(*timed(estimate_return, AdaptiveQ(gamma=gamma), data, policy, **options), *truth)]
    except CannotEstimateError:
        return []


def coverage(options: argparse.Namespace) -> None:
    """Intervals of fixed policies against their true returns, which 2,000 simulated episodes give."""
    for name, steps, label, policy in TARGETS:
        if not chosen(options, name):
            continue
        task, logged = LOGS[name]
        truth = task.value(policy)
        gain, logs = truth - task.value(logged), [task.logs(logged, seed, steps) for seed in seeds(options, 25)]
        runs = [run for data in logs for run in judged(data, policy, 0.99, truth, gain)]
        summarize(f"{name}, {steps} -> {label} (return {truth:.2f}, gain {gain:.2f})", runs, len(logs))
        if task is tank and steps == 20_000:  # the other tasks' start states hardly differ in value
            starts = task.start(2000, torch.Generator().manual_seed(10**6))
            runs = [run for data in logs for run in judged(data, policy, 0.99, truth, gain, start_states=starts)]
            summarize("  given the start states", runs, len(logs))


def cross_fitted(options: argparse.Namespace) -> None:
    """Intervals of agents that learned from the very logs that judge them."""
    for name in "tank, proportional, 20% moved", "inventory, base-stock 20, 30% moved":
        if chosen(options, name):
            (task, logged), runs = LOGS[name], []
            baseline = task.value(logged, 0.9)
            for seed in seeds(options, 10):
                policy = learned(data := task.logs(logged, seed, 4000), gamma=0.9, capacity=50)
                truth = task.value(policy, 0.9)
                runs += judged(data, policy, 0.9, truth, truth - baseline)
            summarize(name, runs, len(seeds(options, 10)))
    if chosen(options, "noise"):  # one-step episodes in 50 states, in which no action is better than another
        honest, plain, ones = [], [], np.ones(2000)
        for seed in seeds(options, 100):
            rng = np.random.default_rng(seed)
            state, action, reward = rng.integers(50, size=2000), rng.integers(2, size=2000), rng.normal(1, size=2000)
            columns = {"action": action, "reward": reward, "terminated": ones, "episode": np.arange(2000)}
            policy = learned(data := Transitions(state=state, next_state=state, **columns), TabularQ)
            honest += judged(data, policy, 0.9, 1, 0)
            plain += judged(data, lambda state, policy=policy: policy(state), 0.9, 1, 0)
        summarize("noise", honest, len(seeds(options, 100)))
        summarize("noise, judged as a plain function", plain, len(seeds(options, 100)))


def million(options: argparse.Namespace) -> None:
    """The commands, from a shuffled CSV file of 1,000,000 rows to a policy, its report and an ONNX file."""
    logs = tank.logs(LOGS["tank, proportional, 20% moved"][1], seed=options.first_seed, steps=1_000_000)
    table = torch.column_stack([logs.episode, torch.arange(len(logs)), logs.state, logs.action / 2 - 1, logs.reward])
    with tempfile.TemporaryDirectory() as folder:
        path, header = Path(folder, "tank.csv"), "run,step,level,flow,valve,margin"
        np.savetxt(path, table[torch.randperm(len(table))], "%.8g", ",", header=header, comments="")
        del logs, table
        command, run = [sys.executable, "-m", "torchvfa"], Path(folder, "logs/data_AdaptiveQ/version_0")
        columns = "--state=level,flow", "--action=valve", "--reward=margin", "--episode=run", "--time=step"
        subprocess.run([*command, "fit", f"--data={path}", *columns], cwd=folder, check=True)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"fit took {usage.ru_utime + usage.ru_stime:.0f} CPU seconds and {usage.ru_maxrss / 1e6:.2f} GB")
        policy = load(run).policy
        print(f"Score {tank.score(policy):.2f}, true return {tank.value(policy):.2f}", flush=True)
        subprocess.run([*command, "export", run, path.with_suffix(".onnx")], check=True)
        print(f"ONNX file: {path.with_suffix('.onnx').stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    experiments = {run.__name__: run for run in (safety, gymnasium, coverage, cross_fitted, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--logs", nargs="+", default=[""], help="words from the names of the logs to use")
    arguments = parser.parse_args()
    experiments[arguments.experiment](arguments)
