"""The time and memory of the generating and averaging methods, on one thread.

python -m scripts.benchmarks.generated {scale,baseline,update,rivals,tenfold}
"""

import argparse
import functools
import math
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from scripts.benchmarks.timing import print_table, race
from torchvfa import Transitions
from torchvfa.envs import collect_uniform
from torchvfa.methods import (
    BEBF,
    CBEBF,
    GPSARSA,
    GTD2,
    KBRL,
    LSTD,
    SARSA,
    TD,
    TDC,
    AdaptiveQ,
    EquiGradientTD,
    InterpolatedQ,
    Method,
    SparseRBFRegressor,
    ValuePursuit,
)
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


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def scale_rows() -> Iterator[list]:
    data = torus_walk()
    for side in (38, 124):
        method = CBEBF(tiles(side), gamma=GAMMA)
        figures, rounds = min(measure(method, data) for _ in range(3)), method.fit(data)["solver/steps"]
        used = method.weights.ne(0).double().mean()
        yield [f"{len(method.weights):,}", f"{used:.0%}", rounds, *figures, peak_megabytes()]


def baseline_rows() -> Iterator[list]:
    data = torus_walk()
    yield ["CBEBF", *measure(CBEBF(tiles(124), gamma=GAMMA), data)]
    yield ["CBEBF, guided=False", *measure(CBEBF(tiles(124), gamma=GAMMA, guided=False), data)]
    for size in (100, 500, 1500):
        yield [f"LSTD on {size:,} projections", *measure(LSTD(RandomProjection(tiles(124), size), gamma=GAMMA), data)]


def per_sample(data: Transitions, stencil: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], k: int) -> None:
    """The paper's per-sample rule as a NumPy loop. It makes no correction for maximisation bias."""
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


def lars_regression(x: np.ndarray, y: np.ndarray, ours: SparseRBFRegressor, units: tuple[Tensor, Tensor]) -> None:
    """scikit-learn's path on the same dictionary, down to the same penalty."""
    from sklearn.linear_model import lars_path  # not at the top, where it would count in every peak of memory

    centers, inverse = (part.numpy() for part in units)
    lifted = np.hstack([x * x, x]) @ np.hstack([inverse**2, -2 * centers * inverse**2]).T
    phi = np.exp(-0.5 * (lifted + ((centers * inverse) ** 2).sum(1)))
    phi -= phi.mean(0)
    lars_path(phi, y - y.mean(), Gram="auto", method="lasso", alpha_min=float(ours.penalties[-1]), max_iter=5000)


def dense_kbrl(data: Transitions, ours: KBRL) -> None:
    """Value iteration on the same kernel in NumPy, to a looser tolerance."""
    from scipy.spatial.distance import cdist
    from scipy.special import softmax

    state, next_state = ((side * ours.inverse_widths).numpy() for side in (data.state, data.next_state))
    groups = [(data.action == action).numpy() for action in range(3)]
    kernels = [softmax(-0.5 * cdist(next_state, state[rows], "sqeuclidean"), 1) for rows in groups]
    reward, discount = data.reward.numpy(), data.discount(ours.gamma).numpy()
    old, targets = 0 * reward, reward
    while np.abs(targets - old).max() > 1e-6:
        values = np.max([kernel @ targets[rows] for kernel, rows in zip(kernels, groups, strict=True)], 0)
        old, targets = targets, reward + discount * values


def products(*shapes: tuple[int, int, int, int]) -> Callable[[], object]:
    """For each (count, m, k, n), that many products of an m × k and a k × n matrix."""
    factors = [(count, torch.rand(m, k).double(), torch.rand(k, n).double()) for count, m, k, n in shapes]
    return lambda: [(left @ right).shape for count, left, right in factors for _ in range(count)]


def rival_rows() -> Iterator[list]:
    def row(name: str, n: int, fit: Callable[[], object], rival: str, theirs: Callable[[], object]) -> list:
        ours, other = race({"ours": fit, "theirs": theirs}, rounds=3, budget=0.5).values()
        return [name, f"{n:,}", 1e3 * ours, rival, 1e3 * other, ours / other]

    for n in (500, 10_000):
        data = collect_uniform("torchvfa/SwingUp-v0", steps=n, seed=0)
        x, y = data.state, data.reward * data.state[:, 1].sin() + 0.1 * torch.randn(n)
        regressor = SparseRBFRegressor().fit(x, y)
        lars = functools.partial(lars_regression, x.numpy(), y.numpy(), regressor, regressor.dictionary(x))
        yield row("SparseRBFRegressor", n, functools.partial(regressor.fit, x, y), "scikit-learn", lars)
        kbrl, few = KBRL(gamma=0.95), data[:3000]
        yield row("KBRL", len(few), functools.partial(kbrl.fit, few), "NumPy", functools.partial(dense_kbrl, few, kbrl))
        bebf, m = BEBF(gamma=0.95), min(n // 6, 450)
        bare = products((1, 890, n, 890), (1, m, n, m))
        yield row("BEBF", n, functools.partial(bebf.fit, data), "bare products", bare)
        pursuit = ValuePursuit(gamma=0.95)
        report = pursuit.fit(data)
        sweeps, atoms = 21 * int(report["solver/steps"]), int(report["basis/n_active"])
        bare = products((1, 600, n, 600), (sweeps, 3, atoms, n), (sweeps, atoms, n, 1))
        yield row("ValuePursuit", n, functools.partial(pursuit.fit, data), "bare products", bare)


TENFOLD: dict[str, Callable[[Transitions], object]] = {
    "SparseRBFRegressor": lambda data: SparseRBFRegressor().fit(data.state, data.reward),
    "BEBF": lambda data: BEBF(gamma=GAMMA).fit(data),
    "CBEBF, 97,344 tiles": lambda data: CBEBF(tiles(38), gamma=GAMMA).fit(data),
    "ValuePursuit": lambda data: ValuePursuit(gamma=GAMMA).fit(data),
    "ValuePursuit, 32 atoms": lambda data: ValuePursuit(gamma=GAMMA, max_atoms=32).fit(data),
    "InterpolatedQ": lambda data: InterpolatedQ(gamma=GAMMA).fit(data),
    "InterpolatedQ.update, streamed": lambda data: InterpolatedQ(gamma=GAMMA).update(in_batches(data)),
    "KBRL": lambda data: KBRL(gamma=GAMMA).fit(data),
    "TD, 97,344 tiles, streamed": lambda data: TD(tiles(38), gamma=GAMMA).fit(in_batches(data)),
    "SARSA, streamed": lambda data: SARSA(tiles(4), gamma=GAMMA).fit(in_batches(data)),
    "TDC, streamed": lambda data: TDC(tiles(4), gamma=GAMMA).update(in_batches(data)),
    "GTD2, streamed": lambda data: GTD2(tiles(4), gamma=GAMMA).update(in_batches(data)),
    "GPSARSA, streamed": lambda data: GPSARSA(gamma=GAMMA).update(in_batches(data)),
    "EquiGradientTD, streamed": lambda data: EquiGradientTD(gamma=GAMMA).update(in_batches(data)),
    "EquiGradientTD, 32 units": lambda data: EquiGradientTD(gamma=GAMMA, capacity=32).update(in_batches(data)),
    "AdaptiveQ": lambda data: AdaptiveQ(gamma=GAMMA).fit(data),
}


def in_batches(data: Transitions) -> list[Transitions]:
    return [data[start : start + 5000] for start in range(0, len(data), 5000)]


def cost(name: str, n: int) -> list[float]:
    """One fit's seconds, and the megabytes that it adds to the peak of a new process."""
    data = Transitions(**torus_walk(n).columns() | {"action": torch.randint(3, (n,))})
    before, start = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    TENFOLD[name](data)
    return [time.perf_counter() - start, peak_megabytes() - before]


def tenfold_rows() -> Iterator[list]:
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in TENFOLD:
            yield [name, *pool.apply(cost, (name, 10_000)), *pool.apply(cost, (name, 100_000))]


SECTIONS = {
    "scale": (["features", "in use", "iterations", "seconds", "error", "peak MB of the process"], scale_rows),
    "baseline": (["method", "seconds", "error"], baseline_rows),
    "update": (["interpolator", "update, ms", "NumPy loop, ms", "speed-up"], update_rows),
    "rivals": (["fit", "transitions", "ms", "rival", "its ms", "ratio"], rival_rows),
    "tenfold": (["fit", "10,000 transitions: seconds", "MB", "100,000: seconds", "MB"], tenfold_rows),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    header, rows = SECTIONS[parser.parse_args().section]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with threadpool_limits(1):
        print_table(header, rows())
