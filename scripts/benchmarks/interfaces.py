"""What each interface costs beyond the work itself: start-up, acting, collecting, loops and the command line."""

import argparse
import contextlib
import copy
import functools
import io
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from lightning.pytorch import Trainer

from scripts.benchmarks.timing import print_table, race
from scripts.experiments import runs  # noqa: F401  (silences Lightning)
from torchvfa import collect, load, save
from torchvfa.__main__ import main
from torchvfa.catalog import shipped_configs
from torchvfa.command.fit import FitCLI
from torchvfa.data import Collector
from torchvfa.methods import AdaptiveQ, policy_iteration
from torchvfa.training import PolicyIteration, TrajectoryTD

STEPS = 10_000
ON_FIXED_DATA = ("--model=torchvfa.training.PolicyIteration", "--model.grow=false", "--trainer.max_steps=50")


def compare(work: str, ours: Callable[[], object], against: str, bare: Callable[[], object]) -> list:
    seconds = race({"ours": ours, "bare": bare}, rounds=15)
    return [work, 1e3 * seconds["ours"], against, 1e3 * seconds["bare"], seconds["ours"] / seconds["bare"]]


def python(*arguments: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def command(*arguments: object) -> None:
    """Run the command line in this process, so that its imports do not count."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        main(["fit", *map(str, arguments), "--logdir", folder, "--trainer.enable_progress_bar=false"])


def fit_loop(loop: PolicyIteration | TrajectoryTD) -> None:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        Trainer(max_epochs=-1, accelerator="cpu", default_root_dir=folder, **quiet).fit(loop)


def play(env: gym.Env) -> None:
    env.reset(seed=0)
    for action in np.random.default_rng(0).integers(env.action_space.n, size=STEPS).tolist():
        if any(env.step(action)[2:4]):
            env.reset()


def play_vector(env: gym.vector.VectorEnv) -> None:
    env.reset(seed=0)
    for actions in np.random.default_rng(0).integers(2, size=(STEPS // env.num_envs, env.num_envs)):
        env.step(actions)


def start_rows() -> Iterator[list]:
    torch_alone, with_lightning = python("-c", "import torch"), python("-c", "import lightning.pytorch.cli")
    yield compare("`import torchvfa.methods`", python("-c", "import torchvfa.methods"), "`import torch`", torch_alone)
    yield compare("`import torchvfa`", python("-c", "import torchvfa"), "`import torch`", torch_alone)
    yield compare("`torchvfa --help`", python("-m", "torchvfa", "--help"), "`import torch`", torch_alone)
    yield compare(
        "`torchvfa fit --help`", python("-m", "torchvfa", "fit", "--help"), "importing Lightning", with_lightning
    )


def step_rows() -> Iterator[list]:
    for task in ("CartPole-v1", "MountainCar-v0", "FrozenLake-v1"):
        env = gym.make(task)
        gather = functools.partial(collect, env, steps=STEPS, seed=0)
        yield compare(f"`collect`, 10,000 steps of {task}", gather, "the environment", functools.partial(play, env))
    for mode, copies in (("sync", 8), ("vector_entry_point", 64)):
        many = gym.make_vec("CartPole-v1", copies, vectorization_mode=mode)
        gather, name = functools.partial(collect, many, steps=STEPS, seed=0), type(many).__name__
        yield compare(
            f"the same, {copies} CartPoles in a `{name}`", gather, "the environment", lambda env=many: play_vector(env)
        )
    method, env = bare_agent("CartPole-v1", 12_000, capacity=200), gym.make("CartPole-v1")
    observations = list(collect(env, steps=STEPS, seed=0).state.numpy())
    work = f"`act`, 10,000 times, {method.n_active} units"
    yield compare(work, lambda: list(map(method.act, observations)), "CartPole-v1's steps", lambda: play(env))
    with tempfile.TemporaryDirectory() as folder:
        path, state = Path(folder) / "method.pt", method.state_dict()
        yield compare("`save`", lambda: save(method, path), "`torch.save`", lambda: torch.save(state, f"{path}h"))
        yield compare("`load`", lambda: load(path), "`torch.load`", lambda: torch.load(f"{path}h"))


def bare_agent(task: str, steps: int, **options: int) -> AdaptiveQ:
    """The default run with no Lightning, logs or checkpoints."""
    method, collector = AdaptiveQ(**options), Collector(task, seed=0)
    method.bind(collector.spaces)
    while collector.steps < steps:
        share = min(method.round_steps, steps - collector.steps)
        method.update(collector.collect(method.policy, steps=share, exploration=method.exploration))
    return method


def agent_rows() -> Iterator[list]:
    for task in ("MountainCar-v0", "Acrobot-v1"):
        seconds = race(
            {
                "plain": functools.partial(bare_agent, task, 20_000),
                "loop": lambda task=task: fit_loop(TrajectoryTD(AdaptiveQ(), task, steps=20_000, seed=0)),
                "command": functools.partial(command, "--env", task),
            },
            rounds=5,
            budget=20,
        )
        yield [task, *seconds.values(), *(f"{1 - seconds['plain'] / seconds[way]:.0%}" for way in ("loop", "command"))]


def method_rows(sizes: list[int], configs: list[str]) -> Iterator[list]:
    """Each config's method on random play in its own task, to the end of policy iteration where that applies."""
    for config in configs:
        with tempfile.TemporaryDirectory() as folder:
            loop = FitCLI(["--config", config, "--logdir", folder]).model
            for size in sizes:
                data, path = collect(loop.env, steps=size, seed=1, grid_points=loop.grid_points), f"{folder}/data.npz"
                data.save(path)
                yield [config, type(loop.method).__name__, f"{size:,}", *time_method(loop.method, data, config, path)]


def time_method(method, data, config: str, path: str) -> list[float]:  # noqa: ANN001
    def plain() -> None:
        fresh = copy.deepcopy(method)
        policy_iteration(fresh, data) if fresh.n_actions and not fresh.controls else fresh.fit(data)

    return list(
        race(
            {
                "plain": plain,
                "loop": lambda: fit_loop(PolicyIteration(copy.deepcopy(method), data=data)),
                "command": lambda: command("--config", config, *ON_FIXED_DATA, "--data", path),
            },
            rounds=2,
            budget=1,
        ).values()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=["start", "steps", "agent", "methods"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[700, 20_000])
    parser.add_argument("--configs", nargs="+", default=list(shipped_configs()))
    options, versus = parser.parse_args(), ["work", "ms", "against", "ms", "ratio"]
    ways = ["plain Python, s", "Lightning, s", "command line, s"]
    sections = {
        "start": (versus, start_rows),
        "steps": (versus, step_rows),
        "agent": (["default run", *ways, "Lightning's share", "the command line's"], agent_rows),
        "methods": (["config", "method", "rows", *ways], lambda: method_rows(options.sizes, options.configs)),
    }
    warnings.filterwarnings("ignore", "The data hold no terminal")  # random play on mountain car
    for section in options.sections:
        print_table(sections[section][0], sections[section][1]())
