"""The network of Gaussian units that `AdaptiveQ` and `EquiGradientTD` share."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.caching import Cache
from torchvfa.data import Spaces
from torchvfa.data.warp import Warp
from torchvfa.functional import undo_advantage_learning
from torchvfa.functional.actions import fill_untried, greedy_action, state_values
from torchvfa.inputs import check_count
from torchvfa.methods.adaptive.snapshot import Snapshot
from torchvfa.methods.base import Method
from torchvfa.methods.core.lookahead import Model
from torchvfa.nn.gaussians import Periods
from torchvfa.nn.rbf import AdaptiveRBF, check_periods


class GaussianNetwork(Method, abstract=True):
    """A weighted sum of Gaussian units with no bias, so that values fall to zero away from the data.

    Attributes:
        layer: The units. It exists once the spaces are known.
        weights: ``(capacity, outputs)``, zero in free slots. V has one output.
        value_weights: ``(capacity,)``, the weights of V after advantage learning on masked data, and else empty.
            Undoing that needs V, which is not the largest output where some actions are illegal.
        widening_limit: ``(1,)``, the most by which advantage learning has widened an action gap. Empty if unlimited.
        tried: ``(n_actions,)``, which actions the data take, if some are never taken. Those are never preferred.
        input_warp: Applied to states before the units see them. It is the identity unless a subclass sets it.
    """

    layer: AdaptiveRBF
    weights: Tensor
    value_weights: Tensor
    widening_limit: Tensor
    tried: Tensor

    def __init__(
        self, *, gamma: float, n_actions: int | None, model: Model | None, capacity: int, periods: Periods, seed: int
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        self.capacity = check_count("capacity", capacity)
        self.periods = check_periods(periods)
        self._widening = 0.0  # the outputs' gaps between actions are 1/(1 − this) times those of Q
        self._snapshots: Cache[Snapshot] = Cache()
        self.register_fitted("weights", "value_weights", "widening_limit")
        self.register_fitted("tried", dtype=torch.bool)
        self.input_warp = Warp()

    @property
    def n_active(self) -> int:
        """The number of units."""
        return self.layer.n_active if self.spaces else 0

    def units(self) -> tuple[Tensor, Tensor] | None:
        if self.spaces is None:
            return None
        return self.input_warp.unwarp_units(self.layer.centers[self.layer.slots], self.layer.widths[self.layer.slots])

    def histograms(self) -> dict[str, Tensor]:
        if self.spaces is None:
            return {}
        widths = self.layer.widths[self.layer.slots]
        return {
            "basis/weights": self.weights[self.layer.slots],
            "basis/log10_widths": widths[widths.isfinite()].log10(),
        }

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"widening": self._widening}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._widening = state["widening"]

    def choose(self, state: np.ndarray, mask: np.ndarray | None = None) -> int:
        """The greedy action in one state, with as few tensor operations as possible."""
        values = self._snapshot().outputs_at(state) if self.n_actions and not self.tried.numel() else None
        if values is None:
            return super().choose(state, mask)
        return greedy_action(values, None if mask is None else mask.tolist())

    def _build(self, spaces: Spaces) -> None:
        layer = AdaptiveRBF(spaces.state_size, self.capacity, periods=self.periods)
        self.layer = layer.to(self.device, torch.float64).requires_grad_(False)
        self._reset()

    def _reset(self) -> None:
        self.layer.prune(self.layer.slots)
        self.value_weights = self.value_weights.new_empty(0)
        self.widening_limit, self.tried = self.widening_limit.new_empty(0), self.tried.new_empty(0)
        self.input_warp = Warp().to(self.device)
        self._set_weights(self.layer.slots, self.layer.centers.new_zeros(0, self.n_actions or 1))

    def _set_weights(self, slots: Tensor, weights: Tensor) -> None:
        self.weights = self._in_slots(slots, weights)

    def _in_slots(self, slots: Tensor, weights: Tensor) -> Tensor:
        """A row for every slot: ``weights`` in ``slots``, and zero in the others."""
        return weights.new_zeros(self.capacity, *weights.shape[1:]).index_copy_(0, slots, weights)

    def _snapshot(self) -> Snapshot:
        """The network prepared for evaluation. It is cached until a parameter changes."""
        layer, weights = self.layer, self.weights
        sources = layer.centers, layer.inverse_widths, layer.active, weights, self.input_warp.knee
        return self._snapshots.get(sources, lambda: Snapshot(layer, weights, self.input_warp))

    @property
    def _value_scale(self) -> float:
        """The magnitude of anything that is later added to `_values`, so that untried actions still rank last."""
        return 0.0

    def _outputs(self, state: Tensor) -> Tensor:
        return self._snapshot().outputs(state)

    def _values(self, state: Tensor) -> Tensor:
        outputs = self._outputs(state)
        if not self.n_actions:
            return outputs[:, 0]
        if len(self.tried):
            outputs = fill_untried(outputs, self.tried.expand_as(outputs), self._value_scale)
        if len(self.value_weights):
            network = self._snapshot()
            value = network.features(state) @ self.value_weights[network.slots].double()
        else:
            value = state_values(outputs)
        limit = self.widening_limit if len(self.widening_limit) else math.inf
        return undo_advantage_learning(outputs, value[:, None], gap=self._widening, limit=limit)
