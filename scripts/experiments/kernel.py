"""The kernel methods' experiments: error maps and tuning on two rooms, and control.

python -m scripts.experiments.kernel maps | tuning | gprl | klspi | pendulum | prediction | control
"""

import argparse
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from scripts.benchmarks.timing import print_table
from torchvfa import Transitions, collect
from torchvfa.data import Policy, evaluate
from torchvfa.envs import collect_uniform, two_rooms_model, two_rooms_policy, two_rooms_values
from torchvfa.functional import discounted_sums
from torchvfa.linalg import root_mean_square
from torchvfa.methods import GPRL, GPTD, KLSPI, KLSTD, KernelModel
from torchvfa.nn import GaussianKernel

ROOMS, GAMMA, SEEDS = "torchvfa/TwoRooms-v0", 0.9, range(5)
WIDTHS, REWARD_NOISES, TRANSITION_NOISES = (0.1, 0.2, 0.4), (1e-3, 1e-2, 0.1, 1, 10), (1e-4, 1e-3, 1e-2, 0.1, 1)


def random_policy(state: Tensor) -> Tensor:
    return torch.full((len(state), 4), 0.25)


def rooms_data(policy: Policy, seed: int, n: int = 1000) -> Transitions:
    """``n`` steps of the policy, from states spread over both rooms."""
    data = collect_uniform(ROOMS, steps=5 * n, seed=seed)
    return (data if policy is random_policy else data[data.action == policy(data.state)])[:n]


def fitted(data: Transitions, width: float | None, *noises: float | None) -> KernelModel:
    method = KernelModel(GaussianKernel(width), gamma=GAMMA, reward_noise=noises[0], transition_noise=noises[1])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # some settings diverge, on purpose
        method.fit(data)
    return method


def maps(path: Path = Path("docs/images/two_rooms_errors.png")) -> None:
    data, (state, truth) = rooms_data(two_rooms_policy, 0), two_rooms_values(two_rooms_policy, gamma=GAMMA)
    reward_noise, transition_noise = fitted(data, 0.15, None, None).noises.tolist()
    settings = {
        "tuned": (reward_noise, transition_noise),
        "too little Σ_R": (1e-7, transition_noise),
        "too much Σ_R": (30.0, transition_noise),
        "too little Σ_P": (reward_noise, 1e-7),
        "too much Σ_P": (reward_noise, 30.0),
    }
    figure, rows = Figure(figsize=(9, 7), layout="constrained"), []
    for (name, noises), plots in zip(settings.items(), figure.subplots(len(settings), 3), strict=True):
        method = fitted(data, 0.15, *noises)
        errors = method.decompose(state, two_rooms_policy, model=two_rooms_model)
        layers = {
            "reward error": errors.reward,
            "transition error": errors.transition,
            "value error": method(state) - truth,
        }
        for (title, layer), plot, limit in zip(layers.items(), plots, (0.5, 2, 5), strict=True):
            plot.imshow(layer.view(100, 50).T, origin="lower", extent=(0, 2, 0, 1), cmap="RdBu_r", clim=(-limit, limit))
            plot.plot([1, 1], [0, 0.7], "k")
            plot.set(xticks=[], yticks=[], title=f"{title} (±{limit})" if name == "tuned" else None)
        plots[0].set_ylabel(name)
        rows.append([name, *noises, *(root_mean_square(layer) for layer in layers.values())])
    figure.savefig(path, dpi=80)
    Image.open(path).convert("RGB").quantize(48, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
    print_table(["", "Σ_R", "Σ_P", "reward error", "transition error", "value error"], rows)


def tuning() -> None:
    def rows() -> Iterator[list[object]]:
        for name, policy in (("direct", two_rooms_policy), ("random", random_policy)):
            state, truth = (part[::7] for part in two_rooms_values(policy, gamma=GAMMA))
            grid = [*itertools.product(WIDTHS, REWARD_NOISES, TRANSITION_NOISES), (0.2, None, None), (None, None, None)]
            errors = torch.tensor([
                [root_mean_square(fitted(data, *setting)(state) - truth) for setting in grid]
                for data in (rooms_data(policy, seed) for seed in SEEDS)
            ])  # fmt: skip
            one_width = errors[:, :-2].view(len(SEEDS), len(WIDTHS), -1)[:, WIDTHS.index(0.2)]
            for tuned, error, rivals in (
                ("Σ_R, Σ_P", errors[:, -2], one_width),
                ("all", errors[:, -1], errors[:, :-2]),
            ):
                mean, best, each = float(error.mean()), float(rivals.mean(0).min()), float(rivals.amin(1).mean())
                yield [name, tuned, mean, best, mean / best, each, mean / each]

    print_table(["policy", "tuned", "error", "best setting", "ratio", "best for each seed", "ratio"], rows())


def gprl() -> None:
    def row(env: str, steps: int) -> list[object]:
        returns = []
        for seed in SEEDS:
            method = GPRL(gamma=0.99)
            method.fit(collect_uniform(env, steps=steps, seed=seed))
            returns.append(evaluate(method, env, episodes=10 if method.spaces.action_grid is None else 2))
        solved = sum(int((each > (-200 if env == "MountainCar-v0" else 0)).sum()) for each in returns)
        means = ", ".join(f"{each.mean():.0f}" for each in returns)
        return [env, steps, means, f"{solved} of {sum(map(len, returns))}"]

    cases = [("MountainCar-v0", 500), ("MountainCarContinuous-v0", 500)]
    print_table(["task", "transitions", "return of each seed", "reach the goal"], (row(*case) for case in cases))


def klspi() -> None:
    def row(steps: int) -> list[object]:
        falls, centers = [], []
        for seed in SEEDS:
            method = KLSPI(gamma=0.95)
            centers.append(method.fit(collect("torchvfa/Balance-v0", steps=steps, seed=seed))["basis/n_active"])
            falls += evaluate(method, "torchvfa/Balance-v0", episodes=3).tolist()
        return [steps, f"{falls.count(0)} of {len(falls)}", statistics.median(centers)]

    print_table(["random transitions", "balanced for 3,000 steps", "centres"], map(row, (500, 2000)))


def pendulum() -> None:
    """KLSPI's values from logs of random actions, against the returns of its own policy from the same states."""
    gamma, env = 0.99, gym.make("Pendulum-v1").unwrapped

    def discounted_return(method: KLSPI, state: np.ndarray) -> float:
        env.state, total = np.array([np.arctan2(state[1], state[0]), state[2]]), 0.0
        for step in range(300):
            state, reward, *_ = env.step(method.act(state))
            total += gamma**step * reward
        return total

    def row(seed: int) -> list[object]:
        data, method = collect("Pendulum-v1", steps=4000, seed=seed), KLSPI(gamma=gamma)
        centers, states = method.fit(data)["basis/n_active"], data.state[::410]
        returns = [discounted_return(method, state) for state in states.numpy()]
        return [seed, centers, float(method(states).amax(1).mean()), statistics.mean(returns)]

    print_table(["seed", "centres", "mean value", "mean return"], map(row, range(3)))


def prediction() -> None:
    def row(env: str, name: str, policy: Policy | None, gamma: float) -> list[object]:
        data, held = collect(env, policy, steps=1500, seed=0), collect(env, policy, steps=4000, seed=1)
        carry = gamma * held.continues.double()
        whole = (
            discounted_sums((~held.continues & ~held.terminated).double(), carry) < 0.02
        )  # truncation loses under 2% of the return
        state, returns, errors = held.state[whole], discounted_sums(held.reward, carry)[whole], []
        for method in (KernelModel(gamma=gamma), KLSTD(gamma=gamma), GPTD(gamma=gamma)):
            method.fit(data)
            errors.append(root_mean_square((method(state) - returns) / returns.std()))
        return [env, name, gamma, *errors]

    cases = [
        ("MountainCar-v0", "push with the velocity", lambda state: 2 * (state[:, 1] >= 0), 0.99),
        ("Pendulum-v1", "push with the velocity", lambda state: 4 * (state[:, 2] > 0), 0.9),
        ("Acrobot-v1", "push against the velocity", lambda state: 2 * (state[:, 4] < 0), 0.98),
        ("CartPole-v1", "random", None, 0.95),
    ]
    print_table(["task", "policy", "γ", "KernelModel", "KLSTD", "GPTD"], (row(*case) for case in cases))


def control() -> None:
    def row(env: str, gather: Callable[..., Transitions], gamma: float) -> list[object]:
        cells: list[object] = [env, gather.__name__, gamma]
        for kind, steps in ((GPRL, 500), (KLSPI, 2000)):
            returns = []
            for seed in range(3):
                method = kind(gamma=gamma)
                method.fit(gather(env, steps=steps, seed=seed))
                returns.append(evaluate(method, env, episodes=3).mean())
            cells.append(", ".join(f"{each:.0f}" for each in returns))
        return cells

    cases = [
        ("CartPole-v1", collect, 0.95),
        ("Pendulum-v1", collect, 0.95),
        ("torchvfa/PuddleWorld-v0", collect_uniform, 0.98),
    ]
    print_table(["task", "data", "γ", "GPRL from 500", "KLSPI from 2,000"], (row(*case) for case in cases))


if __name__ == "__main__":
    sections = {section.__name__: section for section in (maps, tuning, gprl, klspi, pendulum, prediction, control)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    sections[parser.parse_args().section]()
