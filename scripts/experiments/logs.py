"""The figures of docs/logs.md.

python -m scripts.experiments.logs safety [--seeds 10] [--logs tank]
python -m scripts.experiments.logs coverage [--seeds 25]
python -m scripts.experiments.logs flattery [--seeds 20]
python -m scripts.experiments.logs million
"""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scripts.experiments.logged_tasks import LOGS, car, inventory, tank
from torchvfa import Transitions, export
from torchvfa.methods import AdaptiveQ, estimate_return
from torchvfa.methods.offline import CannotEstimateError, report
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


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def cloned(data: Transitions) -> Callable[[torch.Tensor], torch.Tensor]:
    copy = LoggedPolicy()
    copy.fit(data, torch.Generator().manual_seed(0))
    return lambda state: copy(copy.basis.points(state)).argmax(1)


def learned(data: Transitions, **options: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    agent = AdaptiveQ(**options)
    agent.fit(data)
    return agent.policy


def safety(options: argparse.Namespace) -> None:
    """The score of each learner's policy, on 200 episodes that are the same for all."""
    for name, (task, logged) in LOGS.items():
        if not any(part in name for part in options.logs):
            continue
        print(f"{name}: logged {task.score(logged, 200):.2f}")
        for label, learn in ("cloning", cloned), ("AdaptiveQ", learned):
            runs = [timed(learn, task.logs(logged, seed)) for seed in range(options.seeds or 10)]
            scores, seconds = [task.score(policy, 200) for policy, _ in runs], [run[1] for run in runs]
            print(
                f"  {label}: median {statistics.median(scores):.2f}, worst {min(scores):.2f}, "
                f"{statistics.median(seconds):.1f} s",
                np.round(scores, 2),
                flush=True,
            )


def coverage(options: argparse.Namespace) -> None:
    """Intervals against the true returns, which 2,000 simulated episodes give."""
    for name, steps, label, policy in TARGETS:
        task, logged = LOGS[name]
        truth, runs = task.value(policy), []
        gain = truth - task.value(logged)
        for seed in range(options.seeds or 25):
            try:
                runs.append(timed(estimate_return, AdaptiveQ(), task.logs(logged, seed, steps), policy))
            except CannotEstimateError:
                continue
        estimates = [run[0] for run in runs]
        print(
            f"{name}, {steps} -> {label}: truth {truth:.2f}, gain {gain:.2f}, {len(runs)} answered, "
            f"{sum(one.low <= truth <= one.high for one in estimates)} cover, "
            f"{sum(one.gain_low <= gain <= one.gain_high for one in estimates)} cover the gain, "
            f"{sum(one.gain_low > 0 for one in estimates)} claim one, "
            f"width {statistics.median((one.high - one.low) / abs(truth) for one in estimates):.1%}, "
            f"{statistics.median(run[1] for run in runs):.2f} s",
            flush=True,
        )


def flattery(options: argparse.Namespace) -> None:
    """Agents judged by the logs that they learned from, where no action is better than another."""
    claims = {"cross-fitted": 0, "judged as a plain function": 0}
    for seed in range(options.seeds or 20):
        rng = np.random.default_rng(seed)
        state, ones = rng.normal(size=(1000, 2)), np.ones(1000)
        columns = {"action": rng.integers(3, size=1000), "reward": rng.normal(size=1000), "episode": np.arange(1000)}
        data = Transitions(state=state, next_state=state, terminated=ones, **columns)
        policy = learned(data)
        for way, judged in zip(claims, (policy, lambda state, policy=policy: policy(state)), strict=True):
            claims[way] += estimate_return(AdaptiveQ(), data, judged).gain_low > 0
    print(f"Gains claimed in {options.seeds or 20} runs:", claims)


def million(options: argparse.Namespace) -> None:
    """From a shuffled CSV file of 1,000,000 rows to a policy, its report and an ONNX file."""
    logs = tank.logs(LOGS["tank, proportional, 20% moved"][1], seed=0, steps=1_000_000)
    table = torch.column_stack([logs.episode, torch.arange(len(logs)), logs.state, logs.action / 2 - 1, logs.reward])
    with tempfile.TemporaryDirectory() as folder:
        path, header = Path(folder, "tank.csv"), "run,step,level,flow,valve,margin"
        np.savetxt(path, table[torch.randperm(len(table))], "%.8g", ",", header=header, comments="")
        del logs, table
        columns = {"state": ["level", "flow"], "action": "valve", "reward": "margin", "episode": "run", "time": "step"}
        data, reading = timed(lambda: Transitions.load(path, **columns))
        policy, learning = timed(learned, data)
        verdict, judging = timed(report, policy.method, data)
        print(data.origin, verdict, sep="\n")
        print(f"CPU seconds: read {reading:.0f}, fit {learning:.0f}, report {judging:.0f}")
        print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
        print(f"Score {tank.score(policy):.2f}, true return {tank.value(policy):.2f}", flush=True)
        export(policy.method, path.with_suffix(".onnx"))
        print(f"ONNX file: {path.with_suffix('.onnx').stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    experiments = {run.__name__: run for run in (safety, coverage, flattery, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--logs", nargs="+", default=[""], help="words from the names of the logs to use")
    arguments = parser.parse_args()
    experiments[arguments.experiment](arguments)
