"""A change to a layer's units, computed on a copy before it is written to the network."""

import torch
from torch import Tensor

from torchvfa.adapt.elimination import eliminate
from torchvfa.inputs import check_memory
from torchvfa.linalg import jitter, least_squares
from torchvfa.nn.rbf import AdaptiveRBF


class LayerEdit:
    """A float64 copy of a layer and of the weights that read it. Its changes preserve activations @ weights.

    Attributes:
        weights: ``(capacity, m)``.
        points: The ``(n, d)`` inputs on which that output is preserved.
        changed: The mask of slots that have gained or lost a unit.
    """

    def __init__(self, layer: AdaptiveRBF, weights: Tensor, points: Tensor) -> None:
        entries = 4 * layer.n_active**2 + 2 * (len(points) + layer.n_active) * layer.capacity
        check_memory(f"Adapting {layer.n_active:,} units", entries, "Lower the capacity.", device=points.device)
        self.layer = AdaptiveRBF(layer.in_features, layer.capacity, periods=layer.periods, normalize=layer.normalize)
        self.layer.to(points.device, points.dtype).requires_grad_(False).load_state_dict(layer.state_dict())
        self.weights, self.points = weights.to(points).contiguous(), points
        self.changed = torch.zeros_like(layer.active)

    @property
    def n_free(self) -> int:
        """The number of free slots."""
        return self.layer.capacity - self.layer.n_active

    def grow(self, centers: Tensor, widths: Tensor) -> Tensor:
        """Add units that leave the output exactly as it is, or as nearly as can be if the layer is normalised."""
        if not (self.layer.normalize and len(centers)):
            return self._add(centers, widths, 0.0)
        points, outputs = self._reference()
        slots = self._add(centers, widths, self.layer(centers) @ self.weights)
        self._match(points, outputs)
        return slots

    def prune(self, *, at_least: int, tolerance: float, spared: Tensor | None = None) -> Tensor:
        """Remove ``at_least`` units, and any others that change the output by under ``tolerance`` of its variance."""
        slots = self.layer.slots
        if not len(slots):
            return slots
        points, outputs = self._reference()
        weights = self.weights[slots] - (outputs.mean(0) if self.layer.normalize else 0)
        features = self.layer(points)[:, slots]
        gram = features.mT @ features
        removed, folded = eliminate(
            gram + jitter(gram).diag(),
            weights,
            at_least=at_least,
            tolerance=tolerance * float((outputs - outputs.mean(0)).square().sum()),
            spared=None if spared is None else spared[slots],
        )
        self._remove(slots[removed])
        if not self.layer.normalize:
            self.weights[slots] = folded
        elif removed.any():
            self._match(points, outputs)
        return slots[removed]

    def replace(self, centers: Tensor, widths: Tensor) -> Tensor:
        """Replace all units with these. In an empty layer, the new units keep the heads' initial weights."""
        if not self.layer.n_active:
            return self._add(centers, widths, self.weights[: len(centers)].clone())
        outputs = self.layer(self.points) @ self.weights
        self._remove(self.layer.slots)
        slots = self._add(centers, widths, 0.0)
        self._match(self.points, outputs)
        return slots

    def _add(self, centers: Tensor, widths: Tensor, weights: Tensor | float) -> Tensor:
        slots = self.layer.grow(centers, widths)
        self.weights[slots], self.changed[slots] = weights, True
        return slots

    def _remove(self, slots: Tensor) -> None:
        self.layer.prune(slots)
        self.weights[slots], self.changed[slots] = 0, True

    def _reference(self) -> tuple[Tensor, Tensor]:
        """The inputs and outputs to preserve. They include the centres, so that a unit far from the sample counts."""
        points = torch.cat([self.points, self.layer.centers[self.layer.slots]])
        return points, self.layer(points) @ self.weights

    def _match(self, points: Tensor, outputs: Tensor) -> None:
        slots, features = self.layer.slots, self.layer(points)
        self.weights[slots] += least_squares(features[:, slots], outputs - features @ self.weights)
