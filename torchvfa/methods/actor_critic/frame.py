"""Whitening of states, for the agent's networks."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.data.states import fences
from torchvfa.serialization import FittedModule

_WIDEST_RANGE = 10.0  # in standard deviations, so that a variable that is nearly always zero is not blown up
_FARTHEST = 30.0  # in standard deviations. Anything beyond is clipped as an outlier
_LEAST_VARIANCE = 0.05  # added to each principal component, so that those with little variance are not blown up


class Frame(FittedModule):
    """Maps a state to a float32 point: the whitened state, followed by a 1. A constant state variable becomes zero."""

    center: Tensor
    inverse_spread: Tensor
    whitening: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("inverse_spread", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("whitening", torch.eye(size, dtype=torch.float64))

    def forward(self, state: Tensor) -> Tensor:
        """``(n, d + 1)`` points from ``(n, d)`` states."""
        standardized = ((state - self.center) * self.inverse_spread).clamp(-_FARTHEST, _FARTHEST)
        return pad((standardized @ self.whitening).float(), (0, 1), value=1.0)

    def at(self, state: np.ndarray) -> np.ndarray:
        """The point of one state, for a frame on the CPU."""
        standardized = (state - self.center.numpy()) * self.inverse_spread.numpy()
        return np.append(np.minimum(np.maximum(standardized, -_FARTHEST), _FARTHEST) @ self.whitening.numpy(), 1.0)

    def fit(self, state: Tensor, weights: Tensor) -> Tensor:
        """Fit the whitening to weighted states, and return the matrix that maps new points to the old ones."""
        old_center, old_map = self.center, self.inverse_spread[:, None] * self.whitening
        state, shares = state.clamp(*fences(state)), weights.double() / weights.sum()
        low, high = state.aminmax(dim=0)
        self.center = shares @ state
        deviations = (state - self.center) / (high - low).where(low < high, torch.inf)
        relative_spread = (shares @ deviations.square()).sqrt().clamp_min(1 / _WIDEST_RANGE)
        spread = relative_spread * (high - low)
        self.inverse_spread = spread.reciprocal().where(low < high, 0)
        standardized = deviations / relative_spread
        variances, axes = torch.linalg.eigh(standardized.T * shares @ standardized)
        sizes = (variances + _LEAST_VARIANCE).sqrt()
        self.whitening = axes / sizes @ axes.T

        to_old = torch.cat([axes * sizes @ axes.T * spread, (self.center - old_center)[None]]) @ old_map
        to_old = pad(to_old, (0, 1))
        to_old[-1, -1] = 1
        return to_old

    def standardizing(self) -> Tensor:
        """The ``(d + 1, d + 1)`` matrix that maps points to standardised, but not decorrelated, state variables."""
        return torch.block_diag(torch.linalg.inv(self.whitening), self.whitening.new_ones(1, 1))
