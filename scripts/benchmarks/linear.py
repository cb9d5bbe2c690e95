"""Time least-squares methods: ``python -m scripts.benchmarks.linear SECTION [--threads N]``."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from scripts.benchmarks.timing import print_table, race
from torchvfa import Exploration, Transitions, collect
from torchvfa.methods import BRM, LARSTD, LCTD, LSPE, LSTD, OMPBRM, OMPTD, FittedQ, estimate_return, policy_iteration
from torchvfa.nn import RBF, Concat, Constant, Fourier, OneHot, Polynomial, RandomFourier, RBFGrid, TileCoding

ITERATIONS = 10


def mushroom_lspi(data: Transitions, grid: RBF, vectorised: bool) -> Callable[[], list[float]]:
    """A function that runs `ITERATIONS` of MushroomRL's LSPI, and returns the times at which they began."""
    from mushroom_rl.algorithms.value import LSPI
    from mushroom_rl.core import MDPInfo
    from mushroom_rl.features import Features
    from mushroom_rl.features.basis import GaussianRBF
    from mushroom_rl.policy import EpsGreedy
    from mushroom_rl.utils import spaces

    centers, scales = grid.centers.numpy(), 2 * grid.widths.numpy() ** 2
    if vectorised:
        features = Features(n_outputs=len(centers), function=lambda x: np.exp(-((x - centers) ** 2 / scales).sum(1)))
    else:
        features = Features(basis_list=list(map(GaussianRBF, centers, scales)))
    columns = data.state, data.action[:, None], data.reward, data.next_state, data.terminated, data.truncated
    dataset = list(zip(*(column.numpy() for column in columns), strict=True))
    info = MDPInfo(spaces.Box(centers.min(0), centers.max(0)), spaces.Discrete(3), 0.99, 200)
    shapes = {"input_shape": (len(centers),), "output_shape": (3,), "n_actions": 3}

    def run() -> list[float]:
        agent, starts = LSPI(info, EpsGreedy(0.0), approximator_params=dict(shapes), features=features), []

        def tolerance() -> float:  # it has no cap of its own
            starts.append(time.perf_counter())
            return -1 if len(starts) <= ITERATIONS else np.inf

        agent._epsilon = tolerance
        agent.fit(dataset)
        return starts

    return run


def lspi(sides: tuple[int, ...] = (4, 8, 16)) -> None:
    """Milliseconds for each iteration on 20,000 steps of mountain car, with the features' time shared among them."""
    data = collect("MountainCar-v0", steps=20_000, seed=0, exploration=Exploration(1.0, max_hold=100))

    def row(side: int) -> list[object]:
        grid, counts, loops = RBFGrid([-1.2, -0.07], [0.6, 0.07], side), {}, []

        def ours(ridge: float | None) -> None:
            method = LSTD(grid, gamma=0.99, n_actions=3, ridge=ridge)
            counts[ridge] = len(policy_iteration(method, data, max_iterations=ITERATIONS))

        vectorised = mushroom_lspi(data, grid, True)
        rivals = {"default": partial(ours, None), "fixed": partial(ours, 1e-6)}
        rivals["vectorised"] = lambda: loops.append(np.diff(vectorised()).mean())
        rivals["stock"] = mushroom_lspi(data, grid, False)
        seconds = race(rivals, rounds=3, budget=2)
        mine = [seconds["default"] / counts[None], seconds["fixed"] / counts[1e-6]]
        theirs = [seconds["stock"] / ITERATIONS, seconds["vectorised"] / ITERATIONS, min(loops)]
        return [side**2, *(1e3 * t for t in mine), *(f"{1e3 * t:,.0f} ({t / mine[0]:.0f}×)" for t in theirs)]

    header = ["features", "torchvfa", "with ridge=1e-6", "MushroomRL", "with vectorised features", "its loop alone"]
    print_table(header, map(row, sides))


def wander(n: int, seed: int) -> Transitions:
    """One trajectory of ``n`` steps, along which a point wanders round the unit square."""
    path = (0.05 * torch.randn(n + 1, 2, generator=torch.Generator().manual_seed(seed)).double()).cumsum(0) % 1
    return Transitions(state=path[:-1], reward=path[:-1].sum(1).sin(), next_state=path[1:], terminated=torch.zeros(n))


def lstd(n: int = 1_000_000) -> None:
    """``fit`` against the product Φᵀ(Φ − γΦ′) alone, in the block size that suits that best."""
    data, grid = wander(n, 0), RBFGrid([0, 0], [1, 1], [[20, 25]])
    left, right, total = torch.rand(4000, 500).double(), torch.rand(4000, 500).double(), torch.zeros(500, 500).double()
    shuffled = data[torch.randperm(n)]
    rivals = {
        "bare products": lambda: [total.addmm_(left.T, right) for _ in range(n // len(left))],
        "LSTD.fit": partial(LSTD(grid, gamma=0.9).fit, data),
        "shuffled transitions": partial(LSTD(grid, gamma=0.9).fit, shuffled),
        "lam=0.9": partial(LSTD(grid, gamma=0.9, lam=0.9).fit, data),
    }
    seconds = race(rivals, rounds=1)
    print_table(["", "seconds", "ratio"], ([name, t, t / seconds["bare products"]] for name, t in seconds.items()))


BASES = {
    "RBFGrid": lambda: RBFGrid([0, 0], [1, 1], 20),
    "Fourier": lambda: Fourier([0, 0], [1, 1], 19),
    "RandomFourier": lambda: RandomFourier(2, 400),
    "Polynomial": lambda: Polynomial([0] * 6, [1] * 6, 5),
    "OneHot": lambda: OneHot(400),
    "TileCoding": lambda: TileCoding([0, 0], [1, 1], 6, 8),
    "Concat": lambda: Concat([Constant(2), RBFGrid([0, 0], [1, 1], [4, 8, 18])]),
}


def bases() -> None:
    """Microseconds for about 400 features, against one product of that shape and its ``cos`` or ``exp2``."""

    def cell(basis: torch.nn.Module, n: int) -> str:
        state, matrix = torch.rand(n, basis.in_features).double(), torch.rand(basis.in_features, basis.out_features)
        function = torch.cos_ if isinstance(basis, Fourier | RandomFourier) else torch.exp2_
        bare = partial(lambda weights: function(state @ weights), matrix.double())
        seconds = race({"basis": partial(basis, state), "bare": bare}, rounds=200, budget=0.2)
        return f"{1e6 * seconds['basis']:,.0f} ({seconds['basis'] / seconds['bare']:.1f}×)"

    sizes = 1, 1000, 20_000
    rows = ([name, *(cell(make(), n) for n in sizes)] for name, make in BASES.items())
    print_table(["basis", *(f"{n:,} states" for n in sizes)], rows)


def _products(n: int, k: int, columns: int) -> Callable[[], object]:
    left, right = torch.rand(n, k).double(), torch.rand(n, columns).double()
    return lambda: left.T @ right


def dense() -> None:
    """Milliseconds for action values on puddle world, against the one product Φᵀ(Φ − γΦ′) that state values need."""

    def right(state: torch.Tensor) -> torch.Tensor:
        return torch.where(state[:, 0] < state[:, 1], 1, 3)

    def column(n: int, side: int) -> dict[str, str]:
        data, grid = collect("torchvfa/PuddleWorld-v0", steps=n, seed=0), RBFGrid([0, 0], [1, 1], side)
        options = {"gamma": 0.95, "n_actions": 4}
        tiles = TileCoding([0, 0], [1, 1], side // 2 - 1, 4)
        rivals = {
            "bare product": _products(n, side**2, side**2),
            "LSTD, state values": partial(LSTD(grid, gamma=0.95).fit, data),
            "LSTD": partial(LSTD(grid, **options).fit, data, right),
            "LSTD, lam=0.9": partial(LSTD(grid, lam=0.9, **options).fit, data, right),
            "LSTD on tiles": partial(LSTD(tiles, **options).fit, data, right),
            "LSPE on tiles": partial(LSPE(tiles, **options).fit, data, right),
            "BRM": partial(BRM(grid, **options).fit, data, right),
            "FittedQ": partial(FittedQ(grid, **options).fit, data),
            "estimate_return": partial(estimate_return, LSTD(grid, **options), data, right),
        }
        return _cells(race(rivals, rounds=5, budget=0.3))

    _print_columns({f"{n:,} × {side**2}": column(n, side) for n, side in [(2000, 6), (50_000, 14)]})


def sparse() -> None:
    """Milliseconds for state values on puddle world, against the product that gives A's columns at LARSTD's choice."""

    def column(n: int, sides: list[int]) -> dict[str, str]:
        data = collect("torchvfa/PuddleWorld-v0", steps=n, seed=0)
        features = Concat([Constant(2), RBFGrid([0, 0], [1, 1], sides)])
        chosen = LARSTD(features, gamma=0.95).fit(data)
        penalty, size = chosen["solver/penalty"], int(chosen["basis/n_active"])
        methods = {
            "LARSTD, given penalty": LARSTD(features, gamma=0.95, penalty=penalty),
            "LCTD, given penalty": LCTD(features, gamma=0.95, penalty=penalty),
            "OMPTD, given size": OMPTD(features, gamma=0.95, max_features=size),
            "OMPBRM, given size": OMPBRM(features, gamma=0.95, max_features=size),
            **{kind.__name__: kind(features, gamma=0.95) for kind in (LARSTD, LCTD, OMPTD, OMPBRM)},
        }
        rivals = {name: partial(method.fit, data) for name, method in methods.items()}
        seconds = race({"bare product": _products(n, features.out_features, size)} | rivals, budget=0.3)
        return {"features chosen": str(size)} | _cells(seconds)

    sizes = [(500, [2, 4, 8]), (5000, [2, 4, 8, 16, 32])]
    _print_columns({f"{n:,} × {1 + sum(side**2 for side in sides):,}": column(n, sides) for n, sides in sizes})


def _cells(seconds: dict[str, float]) -> dict[str, str]:
    return {name: f"{1e3 * t:,.{2 * (t < 0.01)}f} ({t / seconds['bare product']:,.1f}×)" for name, t in seconds.items()}


def _print_columns(columns: dict[str, dict[str, str]]) -> None:
    names = next(iter(columns.values()))
    print_table(["", *columns], ([name, *(column[name] for column in columns.values())] for name in names))


if __name__ == "__main__":
    sections = {section.__name__: section for section in (lspi, lstd, bases, dense, sparse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with threadpool_limits(options.threads):
        sections[options.section]()
