"""The callback that writes hyperparameters, histograms and pictures to TensorBoard."""

from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torchvfa.data import Transitions
from torchvfa.data.records import rebuild_space
from torchvfa.inputs import check_count
from torchvfa.methods import Method
from torchvfa.pacing import Pacer
from torchvfa.pictures import HEADLINES, Subject, draw, write
from torchvfa.pictures.names import Names, names_of
from torchvfa.serialization import describe

_SAMPLE_STATES = 8000  # about one for each cell of a picture
_SAMPLE_ENTRIES = 2**21  # limits the sample further when states have many variables


class Dashboard(pl.Callback):
    """Writes hyperparameters, histograms and pictures of the value function and the policy to TensorBoard.

    Training loops add one automatically. To change its options, pass your own among the Trainer's callbacks.

    Args:
        every: The number of rounds between drawings. By default it draws as often as 4% of the run time allows. It
            always draws at the end.
        axes: The indices of the two state variables that pictures show. By default, the two most important.
    """

    def __init__(self, *, every: int | None = None, axes: tuple[int, int] | None = None) -> None:
        self.every = None if every is None else check_count("every", every)
        self.axes = None if axes is None else (check_count("axes", axes[0], 0), check_count("axes", axes[1], 0))

    def on_train_start(self, trainer: pl.Trainer, loop: Any) -> None:
        self._pacer = Pacer(0.04, pause=10.0)  # a drawing takes about 0.4 s
        self._visited = _VisitedStates()
        self._sampled_at: int | None = None
        self._drawn_at = trainer.global_step
        settings = {"env": loop.env_id, "seed": loop.seed} | dict(_flatten(describe(loop.method), "method"))
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                _log_hyperparameters(logger, settings, trainer)
            else:
                logger.log_hyperparams(settings)

    def on_train_batch_end(self, trainer: pl.Trainer, loop: Any, *_: Any) -> None:
        writers = _writers(trainer)
        if not writers:
            return
        for writer in writers:
            for key in HEADLINES.keys() & loop.metrics.keys():
                writer.add_scalar(HEADLINES[key], loop.metrics[key], loop.log_step)
        self._sample(loop)
        if trainer.global_step % self.every == 0 if self.every else self._pacer.due:
            with self._pacer.running():
                self._draw(trainer, loop)

    def on_train_end(self, trainer: pl.Trainer, loop: Any) -> None:
        if self._drawn_at != trainer.global_step:
            self._draw(trainer, loop)

    def _sample(self, loop: Any) -> None:
        if self._sampled_at is None:
            with torch.random.fork_rng(devices=[]):  # a loader may shuffle
                for batch in loop.held_data():
                    self._visited.add(batch)
        elif self._sampled_at != loop.env_steps:
            self._visited.add(loop.latest)
        self._sampled_at = loop.env_steps

    @torch.no_grad()
    def _draw(self, trainer: pl.Trainer, loop: Any) -> None:
        self._drawn_at = trainer.global_step
        if not self._visited.states:
            return
        names = names_of(loop.collector.env) if loop.collector else (None, None)
        subject = subject_of(loop.method, *self._visited.sample(), names=names)
        samples = loop.method.histograms() | {"value/values": loop.method(subject.states[::4])}
        write(draw(subject, self.axes), _writers(trainer), loop.log_step)
        for writer in _writers(trainer):
            for key, sample in samples.items():
                if (finite := sample[sample.isfinite()]).numel():
                    writer.add_histogram(key, finite, loop.log_step, bins="sturges")


def subject_of(
    method: Method, states: Tensor, masks: Tensor | None = None, *, names: tuple[Names, Names] = (None, None)
) -> Subject:
    """Wrap a method for `torchvfa.pictures.draw`. Names that the method has take priority over ``names``."""
    spaces = method.bound_spaces
    state_names, action_names = names
    actions = spaces.actions
    if actions.n and (actions.labels or actions.grid is not None or len(action_names or ()) != actions.n):
        action_names = [str(actions.name(i)) for i in range(actions.n)]
    return Subject(
        method,
        states,
        policy=method.policy if method.can_act else None,
        units=method.units(),
        state_names=spaces.state_names or state_names,
        action_names=action_names,
        masks=masks,
        space=rebuild_space(spaces.observation_space) if spaces.observation_space else None,
        maps=lambda states: method.maps(states.to(method.device)),
        curves=method.curves(),
    )


class _VisitedStates:
    """A uniform random sample of bounded size from a stream of states and their action masks."""

    def __init__(self) -> None:
        self.states: list[Tensor] = []
        self._masks: list[Tensor] = []
        self._rate, self._count = 1.0, 0
        self._generator = torch.Generator().manual_seed(0)

    def add(self, batch: Transitions) -> None:
        self._keep(batch.state, batch.action_mask, self._rate)
        limit = max(min(_SAMPLE_STATES, _SAMPLE_ENTRIES // batch.state.shape[1]), 100)
        if self._count > 1.5 * limit:
            (states, masks), share = self.sample(), limit / self._count
            self.states, self._masks, self._count = [], [], 0
            self._rate *= share
            self._keep(states, masks, share)

    def sample(self) -> tuple[Tensor, Tensor | None]:
        return torch.cat(self.states), torch.cat(self._masks) if len(self._masks) == len(self.states) else None

    def _keep(self, states: Tensor, masks: Tensor | None, share: float) -> None:
        kept = torch.rand(len(states), generator=self._generator, device="cpu") < share
        self.states.append(states.cpu()[kept])
        self._masks += [] if masks is None else [masks.cpu()[kept]]
        self._count += len(self.states[-1])


def _writers(trainer: pl.Trainer) -> list[SummaryWriter]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]


def _log_hyperparameters(logger: TensorBoardLogger, settings: dict[str, Any], trainer: pl.Trainer) -> None:
    """Write only the HParams record. Lightning's ``log_hyperparams`` would also add a dummy point to each metric."""
    logger.hparams.update(settings)
    if trainer.is_global_zero:
        metrics = dict.fromkeys(("policy/greedy_return", "policy/return", "value/bellman_error", "basis/n_active"), 0)
        for summary in hparams({key: "None" if value is None else value for key, value in settings.items()}, metrics):
            logger.experiment.file_writer.add_summary(summary)


def _flatten(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The scalar settings in a tree from `describe`, under dotted names."""
    if isinstance(tree, dict):
        yield name, tree.get("class") or tree.get("foreign")
        for key, value in (tree.get("arguments") or tree.get("items") or {}).items():
            yield from _flatten(value, f"{name}.{key}")
    elif isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        for index, item in enumerate(tree):
            yield from _flatten(item, f"{name}.{index}")
    elif not isinstance(tree, Tensor):
        yield name, tree if tree is None or isinstance(tree, bool | int | float) else str(tree)
