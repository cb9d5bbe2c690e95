"""Time and peak memory of the kernel methods on much data.

python -m scripts.benchmarks.kernel_scale million-gptd | million-model | tenfold | ranks
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scripts.benchmarks.kernel_walks import GAMMA, NOISE, episodes
from scripts.benchmarks.timing import print_table, race
from torchvfa import Transitions
from torchvfa.data import Batches
from torchvfa.distributed import Communicator
from torchvfa.methods import GPRL, GPTD, KLSPI, KLSTD, KernelModel
from torchvfa.methods.kernel.base import CHUNK_ROWS, KernelMethod
from torchvfa.nn import GaussianKernel

SHARD_ROWS = 10_000
KERNEL = GaussianKernel(1.5)
METHODS: dict[str, Callable[..., KernelMethod]] = {
    "GPTD": partial(GPTD, KERNEL, gamma=GAMMA, noise=NOISE),
    "KernelModel": partial(KernelModel, KERNEL, gamma=GAMMA, reward_noise=NOISE, transition_noise=NOISE),
    "KLSTD": partial(KLSTD, KERNEL, gamma=GAMMA),
    "KLSPI": partial(KLSPI, KERNEL, gamma=GAMMA, noise=NOISE),
    "GPRL": partial(GPRL, gamma=GAMMA),
}


class Stream:
    """Walks in six dimensions, made a shard at a time. The action is whether the first state variable rose."""

    def __init__(self, n: int) -> None:
        self.n = n

    def __iter__(self) -> Iterator[Transitions]:
        for seed in range(self.n // SHARD_ROWS):
            data = episodes(SHARD_ROWS, 6, seed)[0]
            yield Transitions(**data.columns(), action=data.next_state[:, 0] > data.state[:, 0])


def in_processes(function: Callable[..., Any], *calls: tuple[Any, ...]) -> list[Any]:
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("fork")) as pool:
        return [future.result() for future in [pool.submit(function, *call) for call in calls]]


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def million(name: str, products: int, n: int = 1_000_000) -> None:
    data, start = episodes(n, 6, 0)[0], time.perf_counter()
    centers = int(METHODS[name]().fit(data)["basis/n_active"])
    seconds, peak = time.perf_counter() - start, peak_gigabytes()
    features = torch.rand(CHUNK_ROWS, centers, dtype=torch.float64)
    total, repeats = features.mT @ features, 15
    batch = race({"bare": lambda: [total.addmm_(features.mT, features) for _ in range(repeats)]}, rounds=3)["bare"]
    bare = batch / repeats * products * n / CHUNK_ROWS
    header = ["method", "centres", "seconds", "bare products s", "ratio", "peak GB"]
    print_table(header, [[name, centers, seconds, bare, seconds / bare, peak]])


def streamed(name: str, n: int) -> tuple[float, float]:
    torch.set_num_threads(1)
    METHODS[name](max_centers=200).fit(Stream(n))
    return time.process_time(), peak_gigabytes()


def tenfold() -> None:
    def row(name: str, n: int) -> list[object]:
        small, large = (in_processes(streamed, (name, rows))[0] for rows in (n, 10 * n))
        return [name, n, small[0], large[0], small[1], large[1]]

    cases = [*((name, 40_000) for name in METHODS), ("KLSPI", 200_000)]  # the last outgrows its cache at both sizes
    print_table(["method", "transitions", "CPU s", "at 10×", "GB", "at 10×"], (row(*case) for case in cases))


def shared(name: str, n: int, rank: int, size: int, folder: str) -> tuple[float, list[float]]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/{size}", rank=rank, world_size=size)
    data = episodes(n, 6, 0)[0]
    evaluator = METHODS[name]().prepare(Batches(data, communicator=Communicator.of()))
    seconds = race({"fit": evaluator.evaluate}, rounds=1)["fit"]
    values: Tensor = evaluator.method(data.state[:1000])
    return seconds, values.tolist()


def ranks() -> None:
    def row(name: str, n: int) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            one, two = (
                in_processes(shared, *((name, n, rank, size, folder) for rank in range(size)))[0] for size in (1, 2)
            )
        return [name, n, one[0], two[0], one[0] / two[0], max(abs(a - b) for a, b in zip(one[1], two[1], strict=True))]

    header = ["method", "transitions", "one process s", "two s", "speed-up", "largest gap"]
    print_table(header, (row(*case) for case in [("GPTD", 160_000), ("KernelModel", 100_000)]))


if __name__ == "__main__":
    sections = {
        "million-gptd": partial(million, "GPTD", 1),
        "million-model": partial(million, "KernelModel", 2),
        "tenfold": tenfold,
        "ranks": ranks,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    sections[parser.parse_args().section]()
