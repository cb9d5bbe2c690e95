"""The Gaussian network that the self-building methods grow and prune."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Spaces
from torchvfa.inputs import check_count
from torchvfa.methods.base import Method, Model
from torchvfa.nn.gaussians import Gaussians, Periods
from torchvfa.nn.rbf import AdaptiveRBF, check_periods


class GaussianNetwork(Method):
    """A weighted sum of Gaussian units with no bias, so that values fall to zero away from the data.

    Attributes:
        layer: The units. It exists once the spaces are known.
        weights: ``(capacity, outputs)``, zero in free slots. V has one output.
    """

    layer: AdaptiveRBF
    weights: Tensor

    def __init__(
        self, *, gamma: float, n_actions: int | None, model: Model | None, capacity: int, periods: Periods, seed: int
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        self.capacity = check_count("capacity", capacity)
        self.periods = check_periods(periods)
        self._prepared: tuple[Gaussians, Tensor] | None = None
        self.register_fitted("weights")

    @property
    def n_active(self) -> int:
        """The number of units."""
        return self.layer.n_active if self.spaces else 0

    def units(self) -> tuple[Tensor, Tensor]:
        return self.layer.centers[self.layer.slots], self.layer.widths[self.layer.slots]

    def histograms(self) -> dict[str, Tensor]:
        widths = self.units()[1]
        return {
            "basis/weights": self.weights[self.layer.slots],
            "basis/log10_widths": widths[widths.isfinite()].log10(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._prepared = None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._prepared = None
        return super()._apply(*args, **kwargs)

    def _build(self, spaces: Spaces) -> None:
        layer = AdaptiveRBF(spaces.state_size, self.capacity, periods=self.periods)
        self.layer = layer.to(self.device, torch.float64).requires_grad_(False)
        self._reset()

    def _reset(self) -> None:
        self.layer.prune(self.layer.slots)
        self._set_weights(self.layer.slots, self.layer.centers.new_zeros(0, self.n_actions or 1))

    def _set_weights(self, slots: Tensor, weights: Tensor) -> None:
        """Give ``slots`` their weights and all others zero. Every change to the network ends with this."""
        self.weights = weights.new_zeros(self.capacity, weights.shape[1]).index_copy_(0, slots, weights)
        self._prepared = None

    def _network(self) -> tuple[Gaussians, Tensor]:
        """The active units and their weights, kept until the network changes."""
        if self._prepared is None:
            slots = self.layer.slots
            self._prepared = self.layer.gaussians(slots), self.weights[slots].double()
        return self._prepared

    def _outputs(self, state: Tensor) -> Tensor:
        gaussians, weights = self._network()
        return gaussians(state) @ weights

    def _values(self, state: Tensor) -> Tensor:
        return self._outputs(state) if self.n_actions else self._outputs(state)[:, 0]
