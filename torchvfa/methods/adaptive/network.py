"""The Gaussian network that the self-building methods grow and prune."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Spaces
from torchvfa.functional.actions import greedy_action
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
        self._widening = 0.0  # the outputs' gaps between actions are 1/(1 − this) times those of Q
        self._prepared: tuple[Gaussians, Tensor] | None = None
        self._single: _SingleState | None = None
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

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"widening": self._widening}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._widening = state["widening"]
        self._prepared = self._single = None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._prepared = self._single = None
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
        self._prepared = self._single = None

    def _network(self) -> tuple[Gaussians, Tensor]:
        """The active units and their weights, kept until the network changes."""
        if self._prepared is None:
            slots = self.layer.slots
            self._prepared = self.layer.gaussians(slots), self.weights[slots].double()
        return self._prepared

    def _choose(self, state: np.ndarray) -> int:
        """The same choice as for a batch, in the fewest tensor operations."""
        if self._single is None:
            if not self.n_actions or self.periods or self.device.type != "cpu":
                return int(self._greedy(state))
            slots = self.layer.slots
            self._single = _SingleState(
                self.layer.centers[slots], self.layer.inverse_widths[slots], self.weights[slots]
            )
        if state.shape != self._single.shape or state.dtype.char not in "fdl" or not math.isfinite(sum(state.tolist())):
            return int(self._greedy(state))  # which converts it, or says what is wrong
        return greedy_action(self._single(state))

    def _outputs(self, state: Tensor) -> Tensor:
        gaussians, weights = self._network()
        return gaussians(state) @ weights

    def _values(self, state: Tensor) -> Tensor:
        outputs = self._outputs(state)
        return outputs.lerp(outputs.amax(1, keepdim=True), self._widening) if self.n_actions else outputs[:, 0]


class _SingleState:
    """A network's outputs at one state. Direct differences cost less here than setting up a matrix product does."""

    def __init__(self, centers: Tensor, inverse_widths: Tensor, weights: Tensor) -> None:
        self.shape = centers.shape[1:]
        self._scales = inverse_widths.T.double().contiguous()
        self._offsets = -self._scales * centers.T
        self._rates = self._scales.new_full(self.shape, -0.5 / math.log(2))
        self._weights = weights.T.double().contiguous()

    def __call__(self, state: np.ndarray) -> list[float]:
        distances = self._offsets.addcmul(self._scales, torch.from_numpy(state.astype(np.float64)[:, None]))
        return self._weights.mv((self._rates @ distances.square_()).clamp_min_(-400).exp2_()).tolist()
