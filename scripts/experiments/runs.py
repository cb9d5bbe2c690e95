"""Running ``torchvfa fit`` inside a script, and drawing learning curves."""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
from matplotlib.axes import Axes

from torchvfa.command.fit import FitCLI
from torchvfa.methods import Method

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", module="jsonargparse|lightning|pygame")


class Point(NamedTuple):
    """A moment of a run. ``seconds`` is the CPU time of training alone."""

    rounds: int
    steps: int
    seconds: float
    units: float
    score: float


class _Scorer(pl.Callback):
    def __init__(self, score: Callable[[Method], float], every: int | None) -> None:
        self.score, self.every, self.points = score, every, []
        self.start = time.process_time()

    def on_train_batch_end(self, trainer: pl.Trainer, loop: Any, *_: Any) -> None:
        if self.every and trainer.global_step % self.every == 0:
            self.record(trainer, loop)

    def record(self, trainer: pl.Trainer, loop: Any) -> None:
        now, units = time.process_time(), float(trainer.callback_metrics.get("basis/n_active", 0))
        self.points.append(Point(trainer.global_step, loop.env_steps, now - self.start, units, self.score(loop.method)))
        self.start += time.process_time() - now


def train(arguments: Sequence[object], score: Callable[[Method], float], *, every: int | None = None) -> list[Point]:
    """Run ``torchvfa fit`` with ``arguments``, scoring the method ``every`` so many rounds and at the end."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = ["--trainer.enable_progress_bar=false", "--model.evaluate_every=0"]
        cli = FitCLI([*map(str, arguments), "--logdir", folder, *quiet])
        scorer = _Scorer(score, every)
        cli.trainer.callbacks.append(scorer)
        cli.train()
    if scorer.points and scorer.points[-1].rounds == cli.trainer.global_step:
        return scorer.points
    scorer.record(cli.trainer, cli.model)
    return scorer.points


def plot_median(plot: Axes, runs: Sequence[Sequence[Point]], x: str, y: str, label: str) -> None:
    """Draw the median of runs that were scored at the same rounds, in a band from the worst to the best."""
    xs, ys = (np.array([[getattr(point, name) for point in run] for run in runs]) for name in (x, y))
    (line,) = plot.plot(np.median(xs, 0), np.median(ys, 0), label=label)
    plot.fill_between(np.median(xs, 0), ys.min(0), ys.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
