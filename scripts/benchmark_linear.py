"""Time least-squares methods: ``python scripts/benchmark_linear.py {lspi,lstd,stream,ranks} [--threads N]``."""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from timing import print_table, race

from torchvfa import Exploration, Transitions, collect
from torchvfa.methods import LSTD, policy_iteration
from torchvfa.nn import RBF, RBFGrid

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
        if side <= 8:
            rivals["stock"] = mushroom_lspi(data, grid, False)
        seconds = race(rivals, rounds=3, budget=2)
        mine = [seconds["default"] / counts[None], seconds["fixed"] / counts[1e-6]]
        theirs = [seconds.get("stock", np.nan) / ITERATIONS, seconds["vectorised"] / ITERATIONS, min(loops)]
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
        "shuffled rows": partial(LSTD(grid, gamma=0.9).fit, shuffled),
        "lam=0.9": partial(LSTD(grid, gamma=0.9, lam=0.9).fit, data),
    }
    seconds = race(rivals, rounds=1)
    print_table(["", "seconds", "ratio"], ([name, t, t / seconds["bare products"]] for name, t in seconds.items()))


class Stream:
    """Batches of 100,000 rows, made as they are asked for."""

    def __init__(self, batches: int) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Transitions]:
        return (wander(100_000, seed) for seed in range(self.batches))


def stream() -> None:
    """Peak memory over 10,000,000 streamed rows, then the differences from a fit on the same rows in memory."""
    grid = RBFGrid([0, 0], [1, 1], 8)
    streamed, whole = LSTD(grid, gamma=0.9), LSTD(grid, gamma=0.9)
    seconds = race({"fit": partial(streamed.fit, Stream(100))}, rounds=1)["fit"]
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    whole.fit(Transitions.cat(Stream(100)))
    pairs = [(method.moments.matrix, method.moments.vector, method(grid.centers)) for method in (streamed, whole)]
    gaps = [float((first - second).abs().max()) for first, second in zip(*pairs, strict=True)]
    print_table(["seconds", "peak MB", "gap in A", "in b", "in values"], [[seconds, megabytes, *gaps]])


def _train(rank: int, world: int, port: int, results: torch.Tensor) -> None:
    import os

    from lightning.pytorch import Trainer

    from torchvfa.training import PolicyIteration

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    loop = PolicyIteration(LSTD(RBFGrid([0, 0], [1, 1], [[20, 25]]), gamma=0.9), data=wander(500_000, 0))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(max_steps=1, accelerator="cpu", devices=world, strategy="ddp" if world > 1 else "auto", **quiet)
    seconds = race({"fit": partial(trainer.fit, loop)}, rounds=1)["fit"]
    results[0], results[1:] = seconds, loop.method(loop.method.features.centers)


def ranks() -> None:
    """One single-threaded process against two, on 500,000 rows of 500 features."""
    from lightning.pytorch.plugins.environments import LightningEnvironment

    results = torch.zeros(2, 501).double().share_memory_()
    for world in (1, 2):
        arguments = world, LightningEnvironment().main_port, results[world - 1]
        torch.multiprocessing.start_processes(_train, arguments, nprocs=world, start_method="fork")
    (one, two), gap = results[:, 0].tolist(), float(results[:, 1:].diff(dim=0).abs().max())
    print_table(["one process, s", "two, s", "speed-up", "gap in values"], [[one, two, one / two, gap]])


if __name__ == "__main__":
    sections = {section.__name__: section for section in (lspi, lstd, stream, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if options.section == "ranks":
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        ranks()
    else:
        from threadpoolctl import threadpool_limits

        torch.set_num_threads(options.threads)
        with threadpool_limits(options.threads):
            sections[options.section]()
