"""``torchvfa fit --seeds``: a process for each seed, as many at a time as there are free cores."""

import math
import multiprocessing
import os
import shlex
import signal
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from torchvfa.command.errors import one_line

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's, as "quota period" or "max period"


def run(arguments: Sequence[str], seeds: range) -> None:
    """Train with each seed, print each greedy return as it arrives, and then their median and range."""
    if not seeds:
        raise ValueError(f"seeds must be at least 1, got {seeds.stop - seeds.start}.")
    workers = min(len(seeds), free_cores())
    print(f"Running seeds {seeds[0]} to {seeds[-1]}, {workers} at a time.", flush=True)
    returns = []
    with _exiting_on_sigterm():
        for seed, outcome in _train_all(arguments, seeds, workers):
            score = "" if outcome["score"] is None else f"{outcome['score']:.2f}"
            print(f"{f'Seed {seed}:':15}{score:10} {outcome['checkpoint'] or ''}".rstrip(), flush=True)
            returns += [] if outcome["score"] is None else [outcome["score"]]
    if returns:
        spread = f"range {min(returns):.2f} to {max(returns):.2f} over {len(returns)} seeds"
        print(f"Greedy return: median {statistics.median(returns):.2f}, {spread}")
    print(f"TensorBoard:   tensorboard --logdir {shlex.quote(outcome['logdir'])}")


def free_cores() -> int:
    """How many of the cores that this process may use are idle now, and at least 1."""
    load = psutil.cpu_percent(0.2, percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(load))
    idle = sum(1 - load[core] / 100 for core in allowed if core < len(load))
    quota, period = _CPU_QUOTA.read_text().split() if os.access(_CPU_QUOTA, os.R_OK) else ("max", "1")
    return max(1, min(round(idle), len(load) if quota == "max" else math.ceil(int(quota) / int(period))))


def _train_all(arguments: Sequence[str], seeds: range, workers: int) -> Iterator[tuple[int, dict[str, Any]]]:
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["torchvfa.command.fit"])  # so that Lightning is imported once
    waiting = list(seeds)
    running: dict[Any, tuple[int, Any]] = {}  # each seed and its process, keyed by the connection to it
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                seed, (receiver, sender) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=_train, args=([*arguments, f"--seed={seed}"], sender))
                process.start()
                sender.close()
                running[receiver] = seed, process
            for ready in wait(list(running)):
                seed, process = running.pop(ready)
                outcome = _receive(ready)
                process.join()
                if isinstance(outcome, str):
                    raise ValueError(f"Seed {seed}: {outcome}")
                yield seed, outcome
    finally:
        for _, process in running.values():
            process.terminate()  # it then saves its last round
        for _, process in running.values():
            process.join()


def _receive(connection: Any) -> Any:
    try:
        return connection.recv()
    except EOFError:
        return "its process was stopped."


def _train(arguments: list[str], parent: Connection) -> None:
    import torch

    from torchvfa.command.fit import train

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on
    torch.set_num_threads(1)  # so that a seed's result does not depend on how many run at once
    try:
        cli = train([*arguments, "--trainer.enable_progress_bar=false"])
        parent.send({"score": cli.score(), "checkpoint": cli.checkpoint_path, "logdir": cli.config.logdir})
    except Exception as error:
        if os.environ.get("TORCHVFA_TRACEBACK"):
            raise
        parent.send(one_line(error))


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit. By default Python dies at once, which would leave the child processes running."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
