"""A frozen copy of a Gaussian network, prepared for fast evaluation."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchvfa.data.warp import Warp
from torchvfa.nn.rbf import AdaptiveRBF


class Snapshot:
    """A copy of a layer's active units and their ``(capacity, outputs)`` weights. ``warp`` is applied to states."""

    def __init__(self, layer: AdaptiveRBF, weights: Tensor, warp: Warp | None = None) -> None:
        slots = layer.slots
        self.slots, self.gaussians, self.weights = slots, layer.gaussians(slots), weights[slots].double()
        self._warp = warp if warp is not None and warp.bends else None
        self._is_plain = not layer.periods and weights.is_cpu
        self._shape = layer.centers.shape[1:]
        self._scales = layer.inverse_widths[slots].T.double().contiguous()
        self._offsets = -self._scales * layer.centers[slots].T

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        """What `outputs_at` reads. On one state, a call to NumPy costs a third of one to torch."""
        rates = np.full(self._shape, -0.5 / math.log(2))
        return self._scales.numpy(force=True), self._offsets.numpy(force=True), rates, self.weights.numpy(force=True)

    def features(self, state: Tensor) -> Tensor:
        """The ``(n, k)`` activations at ``(n, d)`` float64 states."""
        return self.gaussians(state if self._warp is None else self._warp(state))

    def outputs(self, state: Tensor) -> Tensor:
        """The ``(n, outputs)`` weighted sums at ``(n, d)`` states on any device."""
        return (self.features(state.to(self.weights)) @ self.weights).to(state.device)

    def outputs_at(self, state: np.ndarray) -> list[float] | None:
        """`outputs` for one finite state on the CPU, by a faster route. None if that route does not apply."""
        usual = self._is_plain and state.shape == self._shape and state.dtype.char in "fdl"
        if not (usual and math.isfinite(sum(state.tolist()))):
            return None
        if self._warp is not None:
            state = self._warp(torch.tensor(state)).numpy()
        scales, offsets, rates, weights = self._arrays
        distances = scales * state[:, None]
        distances += offsets
        distances *= distances
        return np.exp2(np.maximum(rates.dot(distances), -400)).dot(weights).tolist()
