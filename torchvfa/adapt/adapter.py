"""Growing and pruning an `AdaptiveRBF` inside a network that is being trained by gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchvfa.adapt.dependents import Dependents
from torchvfa.adapt.layer_edit import LayerEdit
from torchvfa.adapt.optimizers import as_optimizers
from torchvfa.adapt.placement import cover, explain
from torchvfa.adapt.wiring import Target, module_input, unwrap
from torchvfa.distributed import Communicator
from torchvfa.inputs import as_tensor, check_count, check_finite, check_number
from torchvfa.nn.rbf import AdaptiveRBF

_MAX_ROWS = 4096


class Adapter:
    """Adds and removes units of a network's `AdaptiveRBF` between optimiser steps.

    It also updates the linear layers that read the units, the optimiser's moments and the target network. In a
    distributed run every rank must make the same calls: the ranks pool their samples and make the same change.

    Args:
        network: Any module in which the layer's output goes into one or more ``nn.Linear``, directly or through
            norms and activations.
        optimizer: The network's optimiser, or several.
        target: A lagged copy of ``network``, or its tensors by name.
        layer: The layer to adapt, if there are several.
        growth: The most units that a step adds. By default a 16th of the capacity.
        tolerance: A unit is pruned if that changes the next layer's output by less than this fraction of its variance.
        patience: For how many calls of `step` a new unit is safe from pruning.
        process_group: The ranks that train this network. By default all.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        target: Target | None = None,
        layer: AdaptiveRBF | None = None,
        growth: int | None = None,
        tolerance: float = 1e-6,
        patience: int = 2,
        process_group: Any = None,
        seed: int = 0,
    ) -> None:
        self.network, self.process_group = unwrap("network", network), process_group
        layers = {
            name: module
            for name, module in self.network.named_modules()
            if isinstance(module, AdaptiveRBF) and layer in (None, module)
        }
        if len(layers) != 1:
            raise ValueError(
                f"network must hold one AdaptiveRBF, or layer must pick one of its own, got {len(layers)}."
            )
        [(name, self.layer)] = layers.items()
        self.growth = max(self.layer.capacity // 16, 1) if growth is None else check_count("growth", growth, 0)
        self.tolerance = check_number("tolerance", tolerance, 0, 1)
        self.patience = check_count("patience", patience, 0)
        self._generator = torch.Generator().manual_seed(check_count("seed", seed, 0))
        self._grace = torch.zeros(self.layer.capacity, dtype=torch.long, device="cpu")
        self._dependents = Dependents(self.network, name, as_optimizers(optimizer), target)

    def step(self, inputs: Any, errors: Any) -> dict[str, float]:
        """Prune redundant units, and add units that reduce the errors. An empty layer is initialised instead.

        If the layer is full, its least useful units are pruned to make room.

        Args:
            inputs: What the network is called on, or a tuple of its arguments. A few thousand samples are enough.
            errors: ``(n,)`` or ``(n, m)`` signed errors of the network, such as TD errors.

        Returns:
            The counts ``basis/added``, ``basis/removed`` and ``basis/n_active``.
        """
        points, errors = self._rows(inputs, errors)
        if not self.layer.n_active:
            added, removed = self.initialize(inputs), self.layer.slots[:0]
        else:
            edit = self._edit(points)
            centers, widths = self._explain(edit, errors, self.growth)
            spared = self._grace.to(points.device) > 0
            removed = edit.prune(at_least=len(centers) - edit.n_free, tolerance=self.tolerance, spared=spared)
            added = edit.grow(centers[: edit.n_free], widths[: edit.n_free])
            self._grace -= 1
            self._commit(edit, inputs)
        return {"basis/added": len(added), "basis/removed": len(removed), "basis/n_active": self.layer.n_active}

    def initialize(self, inputs: Any, count: int | None = None) -> Tensor:
        """Cover ``inputs`` with up to ``count`` units, by default a quarter of the capacity. Return their slots.

        In an empty layer the units take the next layer's initial weights. Otherwise they replace the present units,
        and the weights are fitted to give the output that those gave.
        """
        count = max(self.layer.capacity // 4, 1) if count is None else check_count("count", count)
        if count > self.layer.capacity:
            raise ValueError(f"count must be at most the capacity of {self.layer.capacity}, got {count}.")
        edit = self._edit(self._rows(inputs)[0])
        slots = edit.replace(*cover(edit.points, count, self._generator))
        self._commit(edit, inputs)
        return slots

    def grow(self, inputs: Any, errors: Any, count: int | None = None) -> Tensor:
        """Add up to ``count`` units, as far as they fit, where errors are high and coverage low. Return their slots."""
        count = self.growth if count is None else check_count("count", count, 0)
        points, errors = self._rows(inputs, errors)
        edit = self._edit(points)
        slots = edit.grow(*self._explain(edit, errors, min(count, edit.n_free)))
        self._commit(edit, inputs)
        return slots

    def prune(self, inputs: Any, count: int | None = None) -> Tensor:
        """Remove the ``count`` least useful units, by default all within ``tolerance``. Return their slots.

        The weights of the other units are refitted to keep the network's output.
        """
        if count is not None and check_count("count", count, 0) > self.layer.n_active:
            raise ValueError(f"count must be at most the {self.layer.n_active} active units, got {count}.")
        edit = self._edit(self._rows(inputs)[0])
        slots = edit.prune(at_least=count or 0, tolerance=self.tolerance if count is None else 0)
        self._commit(edit, inputs)
        return slots

    def state_dict(self) -> dict[str, Any]:
        """The state that a resumed run needs in order to make the same changes."""
        return {"generator": self._generator.get_state(), "grace": self._grace.clone(), **self._dependents.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state_dict`."""
        self._generator.set_state(state["generator"].cpu())
        self._grace.copy_(state["grace"])
        self._dependents.load_state_dict(state)

    def _rows(self, inputs: Any, errors: Any = None) -> tuple[Tensor, Tensor]:
        """The layer's inputs and their errors from all ranks, as float64 matrices."""
        points = module_input(self.network, self.layer, inputs).double()
        batch = points.shape[:-1]
        errors = points[..., 0] if errors is None else as_tensor("errors", errors).detach().to(points)
        if errors.shape[: len(batch)] != batch:
            raise ValueError(f"errors must have a row for each input, {tuple(batch)}, got shape {tuple(errors.shape)}.")
        if not errors.numel():
            raise ValueError(f"inputs and errors must not be empty, got errors of shape {tuple(errors.shape)}.")
        rows = torch.cat([points.reshape(batch.numel(), -1), errors.reshape(batch.numel(), -1)], 1)
        rows = Communicator.of(self.process_group).concatenate(rows)
        size = self.layer.in_features
        points, errors = check_finite("inputs", rows[:, :size]), check_finite("errors", rows[:, size:])
        self._dependents.discover(inputs)
        kept = torch.randperm(len(rows), generator=self._generator, device="cpu")[:_MAX_ROWS]
        return points[kept], errors[kept]

    def _explain(self, edit: LayerEdit, errors: Tensor, count: int) -> tuple[Tensor, Tensor]:
        present = edit.layer.gaussians(edit.layer.slots)(edit.points)
        return explain(edit.points, errors, present, count, self.layer.periods, self._generator)

    def _edit(self, points: Tensor) -> LayerEdit:
        return LayerEdit(self.layer, self._dependents.weights(), points)

    def _commit(self, edit: LayerEdit, inputs: Any) -> None:
        ranks = Communicator.of(self.process_group)
        # Rounding may differ between machines, so all ranks take the first rank's edit.
        ranks.broadcast([*edit.layer.state_dict().values(), edit.changed, edit.weights])
        with self._dependents.keeping_outputs(inputs, ranks):
            self._dependents.write(edit)
        self._grace[edit.changed.cpu()] = self.patience
