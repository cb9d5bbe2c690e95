"""The time and memory of CBEBF, and the speed of InterpolatedQ's update, on one thread.

python scripts/benchmark_generated.py {scale,baseline,update}
"""

import argparse
import functools
import math
import resource
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from timing import print_table, race
from torch import Tensor

from torchvfa import Transitions
from torchvfa.envs import collect_uniform
from torchvfa.methods import CBEBF, LSTD, InterpolatedQ, Method
from torchvfa.nn import Multilinear, RandomProjection, TileCoding

GAMMA, STEP = 0.9, 0.05
WAVES = torch.tensor([[1.0, 0], [2, 3], [-7, 5]], dtype=torch.float64) * math.tau


def true_value(state: Tensor) -> Tensor:
    return (state @ WAVES.T).sin().sum(1)


def torus_walk(n: int = 100_000) -> Transitions:
    """Gaussian steps on the unit torus, with the noisy reward that makes `true_value` the value."""
    state = torch.rand(n, 2, dtype=torch.float64)
    expected = (state @ WAVES.T).sin() @ torch.exp(-0.5 * (STEP * WAVES).square().sum(1))
    reward = true_value(state) - GAMMA * expected + 0.1 * torch.randn(n)
    next_state = (state + STEP * torch.randn(n, 2)) % 1
    return Transitions(state=state, reward=reward, next_state=next_state, terminated=torch.zeros(n))


def tiles(side: int) -> TileCoding:
    return TileCoding([0, 0], [1, 1], side, 64)


def measure(method: Method, data: Transitions) -> list[float]:
    """A fit's seconds, and its root-mean-square error as a share of the values' standard deviation."""
    start = time.perf_counter()
    method.fit(data)
    seconds, state = time.perf_counter() - start, torch.rand(5000, 2, dtype=torch.float64)
    return [seconds, float((method(state) - true_value(state)).square().mean().sqrt() / true_value(state).std())]


def scale_rows() -> Iterator[list]:
    data = torus_walk()
    for side in (38, 124):
        method = CBEBF(tiles(side), gamma=GAMMA)
        figures, peak = measure(method, data), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        yield [f"{len(method.weights):,}", f"{method.weights.ne(0).double().mean():.0%}", *figures, peak]


def baseline_rows() -> Iterator[list]:
    data = torus_walk()
    yield ["CBEBF", *measure(CBEBF(tiles(124), gamma=GAMMA), data)]
    yield ["CBEBF, guided=False", *measure(CBEBF(tiles(124), gamma=GAMMA, guided=False), data)]
    for size in (500, 1500):
        yield [f"LSTD on {size:,} projections", *measure(LSTD(RandomProjection(tiles(124), size), gamma=GAMMA), data)]


def per_sample(data: Transitions, stencil: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], k: int) -> None:
    """The same rule as a plain NumPy loop."""
    theta, visits = np.zeros((k, 3)), np.zeros((k, 3))
    columns = data.state.double(), data.action, data.reward, data.next_state.double(), data.discount(0.99)
    for state, action, reward, next_state, discount in zip(*(column.numpy() for column in columns), strict=True):
        index, weights = stencil(next_state)
        target = reward + discount * (weights @ theta[index]).max()
        index, weights = stencil(state)
        steps = weights / (weights + 0.01 * visits[index, action] + 1e-300)
        theta[index, action] += steps * (target - theta[index, action])
        visits[index, action] += weights


def update_rows() -> Iterator[list]:
    data, low, high = (
        collect_uniform("MountainCar-v0", steps=20_000, seed=0),
        np.array([-1.2, -0.07]),
        np.array([0.6, 0.07]),
    )
    default = InterpolatedQ(gamma=0.99)
    default.update(data)
    spread = default.interpolator.basis.numpy().std(0)
    xs, ys = np.ascontiguousarray((default.interpolator.basis.numpy() / spread).T)

    def shepard(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y = state / spread
        squares = (xs - x) ** 2 + (ys - y) ** 2
        index = squares.argpartition(8)[:9]
        closeness = (squares[index] + 1e-100) ** -0.5
        weights = (closeness[:8] - closeness[8]) ** 2
        return index[:8], weights / weights.sum()

    def bilinear(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y = np.clip((state - low) / (high - low), 0, 1 - 1e-12) * 29
        corner, u, v = 30 * int(x) + int(y), x % 1, y % 1
        return corner + np.array([0, 1, 30, 31]), np.array([(1 - u) * (1 - v), (1 - u) * v, u * (1 - v), u * v])

    for name, grid, stencil, k in [
        (f"Shepard, {len(xs):,} points (the default)", None, shepard, len(xs)),
        ("Multilinear, 30 × 30", Multilinear(low, high, 30), bilinear, 900),
    ]:
        rivals = {
            "ours": lambda grid=grid: InterpolatedQ(gamma=0.99, interpolator=grid).update(data),
            "loop": functools.partial(per_sample, data, stencil, k),
        }
        ours, loop = race(rivals, rounds=3).values()
        yield [name, 1e3 * ours, 1e3 * loop, loop / ours]


SECTIONS = {
    "scale": (["features", "in use", "seconds", "error", "peak MB of the process"], scale_rows),
    "baseline": (["method", "seconds", "error"], baseline_rows),
    "update": (["interpolator", "update, ms", "NumPy loop, ms", "speed-up"], update_rows),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    header, rows = SECTIONS[parser.parse_args().section]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_table(header, rows())
