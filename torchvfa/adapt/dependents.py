"""The weights, optimiser state and target network that must change when a layer's units do."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchvfa.adapt.layer_edit import LayerEdit
from torchvfa.adapt.optimizers import SlotOptimizer, Slots
from torchvfa.adapt.wiring import Target, find_heads, find_indirect_heads, join, module_input, target_tensors
from torchvfa.distributed import Communicator
from torchvfa.linalg import least_squares
from torchvfa.nn.rbf import AdaptiveRBF


class Dependents:
    """The heads (linear layers that read an RBF layer), their optimisers, and their copies in the target network.

    Args:
        network: The module that holds the layer.
        name: The layer's name in it.
    """

    def __init__(self, network: nn.Module, name: str, optimizers: list[Optimizer], target: Target | None) -> None:
        self._network, self._name, self._optimizers, self._target = network, name, optimizers, target
        self._layer: AdaptiveRBF = network.get_submodule(name)  # type: ignore[assignment]
        self._heads: dict[str, int] = {}
        self._indirect: dict[str, int] | None = None
        self._slot_optimizers: list[SlotOptimizer] = []
        self._target_tensors()  # refuses a wrong target at once

    def discover(self, inputs: Any) -> None:
        """Find the linear layers by running the network, unless they are known."""
        if self._indirect is None:
            indirect = find_indirect_heads(self._network, self._layer, inputs)
            if not self._heads:
                self._connect(find_heads(self._network, self._layer, inputs) | indirect)
            self._indirect = indirect

    @contextlib.contextmanager
    def keeping_outputs(self, inputs: Any, ranks: Communicator) -> Iterator[None]:
        """Refit the heads behind a norm or an activation after a `write`, so that their outputs stay the same.

        A `LayerEdit` cannot do this, since it assumes that the heads read the activations directly.
        """
        heads = [head for head in self._indirect or () if self._layer.n_active]
        before = {head: self._received(head, inputs, ranks) @ self._head_weights(head) for head in heads}
        yield
        for head, outputs in before.items():
            received, weights = self._received(head, inputs, ranks), self._head_weights(head)
            weights = (weights + least_squares(received, outputs - received @ weights)).contiguous()
            ranks.broadcast([weights])
            copies = self._head_copies(head)
            for parts, new in zip(copies, weights.chunk(len(copies), 1), strict=True):
                for part, rows in zip(parts, new.split([len(part) for part in parts]), strict=True):
                    part.copy_(rows)

    def weights(self) -> Tensor:
        """The ``(capacity, m)`` float64 weights that read the layer, in the network and then in its target."""
        return torch.cat([columns.view().double() for columns in self._columns()], 1)

    def write(self, edit: LayerEdit) -> None:
        """Put an edit's units and weights into the network and its target, and reset the optimisers for those slots."""
        changed, target = edit.changed, self._target_tensors()
        for name, values in edit.layer.state_dict().items():
            own = getattr(self._layer, name)
            for tensor in (own, target.get(join(self._name, name), own)):
                tensor.detach()[changed] = values[changed].to(tensor)
        views = [columns.view() for columns in self._columns()]
        for view, weights in zip(views, edit.weights.split([view.shape[1] for view in views], 1), strict=True):
            view.copy_(weights)
        for part in self._trained_parts():
            if part.tensor.grad is not None:
                part.view(part.tensor.grad)[changed] = 0
        for optimizer in self._slot_optimizers:
            optimizer.reset(changed, self._layer.active & ~changed)

    def state_dict(self) -> dict[str, Any]:
        """The linear layers' names, and for how many more steps each optimiser limits each slot's updates."""
        steps_left = [optimizer.steps_left.clone() for optimizer in self._slot_optimizers]
        return {"heads": dict(self._heads), "steps_left": steps_left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state_dict`."""
        if state["heads"] and not self._heads:
            self._connect(state["heads"])
        for optimizer, steps_left in zip(self._slot_optimizers, state["steps_left"], strict=False):
            optimizer.steps_left.copy_(steps_left)

    def _connect(self, heads: dict[str, int]) -> None:
        if not heads:
            raise ValueError(
                "The AdaptiveRBF's output must reach an nn.Linear with a column for each unit, and it reaches none. "
                "Norms, activations and concatenation may lie between them, but not pooling or convolution."
            )
        target = self._target_tensors()
        # A target may copy only a part of the network, such as its critic, but not a part with no head.
        for head in [head for head in heads if join(head, "weight") in target] or heads:
            target_tensors(self._target, self._network, head)
        self._heads = dict(heads)
        self._slot_optimizers = [SlotOptimizer(optimizer, self._trained_parts()) for optimizer in self._optimizers]

    def _received(self, head: str, inputs: Any, ranks: Communicator) -> Tensor:
        """A head's inputs on all ranks, with a column of ones if it has a bias."""
        linear = self._network.get_submodule(head)
        rows = module_input(self._network, linear, inputs).double()
        rows = ranks.concatenate(rows.reshape(-1, rows.shape[-1]))
        return rows if linear.bias is None else nn.functional.pad(rows, (0, 1), value=1.0)

    def _head_copies(self, head: str) -> list[list[Tensor]]:
        """Views of a head's weight and any bias, with a row for each input, in the network and then in its target."""
        keys = join(head, "weight"), join(head, "bias")
        copies = [tensors for tensors in (self._network.state_dict(), self._target_tensors()) if keys[0] in tensors]
        return [[own[key].detach().view(len(own[key]), -1).mT for key in keys if key in own] for own in copies]

    def _head_weights(self, head: str) -> Tensor:
        return torch.cat([torch.cat(parts) for parts in self._head_copies(head)], 1).double()

    def _trained_parts(self) -> list[Slots]:
        geometry = [Slots(self._layer.centers), Slots(self._layer.inverse_widths)]
        return geometry + self._columns_in(dict(self._network.named_parameters(remove_duplicate=False)))

    def _columns(self) -> list[Slots]:
        return self._columns_in(self._network.state_dict()) + self._columns_in(self._target_tensors())

    def _columns_in(self, tensors: Mapping[str, Tensor]) -> list[Slots]:
        keys = {join(head, "weight"): slice(first, first + self._layer.capacity) for head, first in self._heads.items()}
        return [Slots(tensors[key], columns) for key, columns in keys.items() if key in tensors]

    def _target_tensors(self) -> Mapping[str, Tensor]:
        return target_tensors(self._target, self._network, self._name)
