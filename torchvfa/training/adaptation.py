"""The Lightning callback that grows and prunes a layer inside the user's own module."""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from torchvfa.adapt import Adapter
from torchvfa.adapt.wiring import module_input, run
from torchvfa.inputs import check_count
from torchvfa.pacing import Pacer
from torchvfa.pictures import Subject, draw


class AdaptLayer(Callback):
    """Runs an `Adapter` on the latest batches. An empty layer is initialised from the first.

    ``training_step`` must return a dict that has, beside the loss, ``"inputs"`` (what the network was called on: a
    tensor, or a tuple of them) and ``"errors"`` (its signed errors, a row for each input).

    Under a ``TensorBoardLogger`` it also draws the network's output, as V or Q, if its inputs are vectors.

    Args:
        network: The name of the submodule that holds the `AdaptiveRBF`. By default the whole module.
        target: The name of its target network.
        every: Optimiser steps between adaptations.
        samples: About how many of the latest training samples each adaptation uses.
        options: As for `Adapter`.
    """

    adapter: Adapter

    def __init__(
        self, network: str = "", *, target: str | None = None, every: int = 100, samples: int = 2048, **options: Any
    ) -> None:
        self.network, self.target, self.options = network, target, options
        self.every, self.samples = check_count("every", every), check_count("samples", samples)
        self._batches: deque[tuple[Tensor, ...]] = deque()
        self._saved: dict[str, Any] = {}
        self._inputs: tuple[Tensor, ...] = ()

    @property
    def state_key(self) -> str:
        return self._generate_state_key(network=self.network)

    def state_dict(self) -> dict[str, Any]:
        if self._saved or not hasattr(self, "adapter"):
            return self._saved
        return {"adapter": self.adapter.state_dict(), "batches": list(self._batches)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict  # for the adapter, which needs optimisers that do not exist yet

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        target = None if self.target is None else pl_module.get_submodule(self.target)
        self.adapter = Adapter(pl_module.get_submodule(self.network), trainer.optimizers, target=target, **self.options)
        self._batches.clear()
        if self._saved:
            self.adapter.load_state_dict(self._saved["adapter"])
            self._batches += (tuple(part.to(pl_module.device) for part in batch) for batch in self._saved["batches"])
        self._saved, self._last = {}, trainer.global_step
        self._pacer, self._inputs = Pacer(0.04, pause=4.0), ()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._remember(outputs)
        due = trainer.global_step // self.every > self._last // self.every or not self.adapter.layer.n_active
        if due and self._batches:
            *inputs, errors = map(torch.cat, zip(*self._batches, strict=True))
            report = self.adapter.step(tuple(inputs), errors)
            pl_module.log_dict({key: float(value) for key, value in report.items()}, on_step=True, on_epoch=False)
            self._last = trainer.global_step
            self._batches.clear()
            self._inputs = tuple(inputs)
            if self._pacer.due:
                with self._pacer.running():
                    self._draw(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer)

    def _draw(self, trainer: Trainer) -> None:
        writers = [logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if writers and trainer.is_global_zero and (subject := _subject(self.adapter, self._inputs)):
            for writer, (key, image) in itertools.product(writers, draw(subject).items()):
                writer.add_image(key, image, trainer.global_step, dataformats="HWC")

    def _remember(self, outputs: Any) -> None:
        if outputs is None or (isinstance(outputs, Mapping) and not outputs):  # a skipped step
            return
        if not isinstance(outputs, Mapping) or not {"inputs", "errors"} <= outputs.keys():
            found = list(outputs) if isinstance(outputs, Mapping) else type(outputs).__name__
            raise ValueError(
                f'AdaptLayer needs training_step to return a dict with "inputs" and "errors", got {found}.'
            )
        inputs = outputs["inputs"] if isinstance(outputs["inputs"], tuple) else (outputs["inputs"],)
        batch = (*inputs, outputs["errors"])
        if not all(isinstance(part, Tensor) for part in batch):
            found = [type(part).__name__ for part in batch]
            raise TypeError(f'AdaptLayer needs "inputs" and "errors" to be tensors, got {found}.')
        self._batches.append(tuple(part.detach().clone() for part in batch))
        if (len(self._batches) - 1) * len(outputs["errors"]) >= self.samples:
            self._batches.popleft()


def _subject(adapter: Adapter, inputs: tuple[Tensor, ...]) -> Subject | None:
    """The network as a function of its inputs side by side, if they are real vectors and it gives V or Q."""
    network, layer = adapter.network, adapter.layer
    if not inputs or not all(part.ndim == 2 and part.is_floating_point() for part in inputs):
        return None
    output, states = run(network, inputs), torch.cat(inputs, 1)
    if not isinstance(output, Tensor) or output.ndim not in (1, 2):
        return None

    def values(states: Tensor) -> Tensor:
        parts = states.split([part.shape[1] for part in inputs], 1)
        return run(network, tuple(part.to(like) for part, like in zip(parts, inputs, strict=True))).squeeze(-1)

    on_states = torch.equal(module_input(network, layer, inputs), states)
    units = layer.centers.detach()[layer.slots], layer.widths.detach()[layer.slots]
    return Subject(values, states, units=units if on_states else None)
