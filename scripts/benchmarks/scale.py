"""Least-squares and sparse methods at scale: ``python -m scripts.benchmarks.scale {stream,growth,ranks}``.

It needs Linux, and each process uses one thread.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from scripts.benchmarks.linear import wander
from scripts.benchmarks.timing import print_table, race
from torchvfa import Transitions
from torchvfa.data import Shards
from torchvfa.methods import BRM, LARSTD, LCTD, LSPE, LSTD, OMPBRM, OMPTD, FittedQ, lc_mpi, policy_iteration
from torchvfa.nn import RBFGrid


def forked(*jobs: Callable[[], Any]) -> list[Any]:
    """Run the jobs at the same time, each in a new process."""
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("fork")) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


class Stream:
    """``n`` transitions with two random actions, in batches that are generated on demand."""

    def __init__(self, n: int, batch: int) -> None:
        self.batches, self.batch = n // batch, batch

    def __iter__(self) -> Iterator[Transitions]:
        for seed in range(self.batches):
            action = torch.randint(2, (self.batch,), generator=torch.Generator().manual_seed(seed + 2**32))
            yield Transitions(**wander(self.batch, seed).columns(), action=action)


def stream() -> None:
    """LSTD on 10,000,000 transitions in a hundred files, against a fit on the same data in memory."""
    grid = RBFGrid([0, 0], [1, 1], 8)
    streamed, whole = LSTD(grid, gamma=0.9), LSTD(grid, gamma=0.9)
    with tempfile.TemporaryDirectory() as folder:
        for number, batch in enumerate(Stream(10_000_000, 100_000)):
            batch.save(Path(folder, f"{number}.npz"))
        start = time.process_time()
        streamed.fit(Shards(folder))
        seconds, megabytes = time.process_time() - start, peak_megabytes()
        whole.fit(Transitions.cat(Shards(folder)))
    pairs = [(method.moments.matrix, method.moments.vector, method(grid.centers)) for method in (streamed, whole)]
    gaps = [float((first - second).abs().max()) for first, second in zip(*pairs, strict=True)]
    print_table(["CPU s", "peak MB", "gap in A", "in b", "in values"], [[seconds, megabytes, *gaps]])


def _fit(kind: type, features: RBFGrid, data: Stream, **options: Any) -> None:
    kind(features, gamma=0.9, **options).fit(data)


def _lspi(features: RBFGrid, data: Stream) -> None:
    policy_iteration(LSTD(features, gamma=0.9, n_actions=2), data, max_iterations=3)


WORK = {  # what to run, on how many transitions, with how many units along a side
    "LSTD": (partial(_fit, LSTD), 100_000, 8),
    "LSTD, lam=0.9": (partial(_fit, LSTD, lam=0.9), 100_000, 8),
    "LSPE": (partial(_fit, LSPE), 100_000, 8),
    "BRM": (partial(_fit, BRM), 100_000, 8),
    "LSPI, 3 iterations": (_lspi, 100_000, 8),
    "FittedQ, 5 sweeps": (partial(_fit, FittedQ, max_sweeps=5), 100_000, 8),
    **{kind.__name__: (partial(_fit, kind), 5000, 16) for kind in (LARSTD, LCTD, OMPTD, OMPBRM)},
    "lc_mpi": (partial(lc_mpi, gamma=0.9, n_actions=2, penalties=[0.03, 0.01], max_iterations=3), 5000, 16),
}


def _cost(name: str, times: int) -> tuple[float, float]:
    work, n, side = WORK[name]
    features = RBFGrid([0, 0], [1, 1], side)
    LSTD(features, gamma=0.9).fit(wander(100, 0))  # loads the libraries' code
    before, start = psutil.Process().memory_info().rss / 1e6, time.process_time()
    work(features, Stream(times * n, n // 5))
    return time.process_time() - start, peak_megabytes() - before


def growth() -> None:
    """CPU seconds and added peak memory on streamed transitions, and on ten times as many."""

    def row(name: str) -> list[object]:
        (seconds, megabytes), (more_seconds, more_megabytes) = (forked(partial(_cost, name, x))[0] for x in (1, 10))
        _, n, side = WORK[name]
        return [name, f"{n:,} × {side**2}", seconds, more_seconds, round(megabytes), round(more_megabytes)]

    print_table(["method", "transitions × features", "CPU s", "at 10×", "MB", "at 10×"], map(row, WORK))


def _train(rank: int, world: int, port: int) -> tuple[float, list[list[float]], int]:
    """One process's seconds, its A, b and values, and the bytes that it gave to ``all_reduce``."""
    from lightning.pytorch import Trainer

    from torchvfa.training import PolicyIteration

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    method = LSTD(RBFGrid([0, 0], [1, 1], [[20, 25]]), gamma=0.9)
    loop = PolicyIteration(method, data=wander(600_000, 0))
    silent = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(max_steps=1, accelerator="cpu", devices=world, strategy="ddp" if world > 1 else "auto", **silent)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        seconds = race({"fit": partial(trainer.fit, loop)}, rounds=1)["fit"]
    results = method.moments.matrix, method.moments.vector, method(method.features.centers)
    sent = sum(call.args[0].nbytes for call in all_reduce.call_args_list)
    return seconds, [result.flatten().tolist() for result in results], sent


def ranks() -> None:
    """``Trainer.fit`` of LSTD on 600,000 transitions of 500 features, in one process and in two."""
    from lightning.pytorch.plugins.environments import LightningEnvironment

    port = LightningEnvironment().main_port
    ((alone, expected, _),) = forked(partial(_train, 0, 1, port))
    seconds, results, sent = zip(*forked(*(partial(_train, rank, 2, port) for rank in range(2))), strict=True)
    gaps = [
        float((torch.tensor(found, dtype=torch.float64) - torch.tensor(truth, dtype=torch.float64)).abs().max())
        for truth, *found in zip(expected, *results, strict=True)
    ]
    header = ["one process, s", "two, s", "speed-up", "gap in A", "in b", "in values", "bytes summed"]
    print_table(header, [[alone, max(seconds), alone / max(seconds), *gaps, sent[0]]])


if __name__ == "__main__":
    sections = {section.__name__: section for section in (stream, growth, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    sections[parser.parse_args().section]()
