"""A shallow network whose Gaussian units each lie along a direction of their own."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchvfa.serialization import FittedModule

_RATE = -0.5 / math.log(2)  # exp2 is twice as fast as exp
_LEAST_EXPONENT = -30.0  # so that float32 products of activations are never subnormal
CHUNK_ROWS = 512  # points whose activations stay in the cache


def bump(offsets: Tensor) -> Tensor:
    """exp(−z²/2) for each offset z. Its derivative is −z times that."""
    return torch.addcmul(offsets.new_zeros(()), offsets, offsets, value=_RATE).clamp_min_(_LEAST_EXPONENT).exp2_()


class Linearization(NamedTuple):
    """A network at ``n`` points.

    Attributes:
        outputs: ``(n, m)``.
        activations: ``(n, k)``.
        pull_back: The vector-Jacobian product: from an ``(n, m)`` gradient with respect to the outputs to the
            ``(n, d)`` gradient with respect to the points.
    """

    outputs: Tensor
    activations: Tensor
    pull_back: Callable[[Tensor], Tensor]


class DirectionalNetwork(FittedModule):
    """f(x) = Σⱼ wⱼ·exp(−(vⱼ·x)²/2) + Lᵀx, in float32. `torchvfa.adapt.directional` grows, prunes and fits it.

    A unit varies along its direction vⱼ alone, so its cost is linear in the number of inputs, and one unit can
    depend on any linear combination of them. The last coordinate of a point must be 1, which gives each unit its
    centre and the linear part its constant. A new network has no units, and is zero.

    Attributes:
        directions: ``(d, k)``.
        weights: ``(k, m)``.
        linear: ``(d, m)``.
    """

    directions: Tensor
    weights: Tensor
    linear: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.register_buffer("directions", torch.zeros(in_features, 0, dtype=torch.float32))
        self.register_buffer("weights", torch.zeros(0, out_features, dtype=torch.float32))
        self.register_buffer("linear", torch.zeros(in_features, out_features, dtype=torch.float32))

    @property
    def n_active(self) -> int:
        """The number of units."""
        return len(self.weights)

    def forward(self, points: Tensor) -> Tensor:
        """The ``(n, m)`` outputs at ``(n, d)`` points."""
        return torch.addmm(points @ self.linear, bump(points @ self.directions), self.weights)

    def at(self, point: np.ndarray) -> np.ndarray:
        """The ``(m,)`` outputs at one point, for a network on the CPU. NumPy's calls cost a fifth of torch's."""
        offsets = point @ self.directions.numpy()
        return np.exp(-0.5 * offsets * offsets) @ self.weights.numpy() + point @ self.linear.numpy()

    def in_chunks(self, points: Tensor) -> Tensor:
        """The same as calling the network, and faster on many points."""
        return torch.cat([self(chunk) for chunk in points.split(CHUNK_ROWS)])

    def linearize(self, points: Tensor) -> Linearization:
        """The outputs, and their derivatives in closed form, which costs half of what autograd does."""
        directions, weights, linear = self.directions, self.weights, self.linear
        offsets = points @ directions
        activations = bump(offsets)
        descents = offsets.mul_(activations)

        def pull_back(gradient: Tensor) -> Tensor:
            if weights.shape[1] == 1:  # one output's gradient is a single product
                return gradient * torch.addmm(linear.T, descents, weights * directions.T, alpha=-1)
            return torch.addmm(gradient @ linear.T, (gradient @ weights.T).mul_(descents), directions.T, alpha=-1)

        return Linearization(torch.addmm(points @ linear, activations, weights), activations, pull_back)

    def substitute(self, matrix: Tensor) -> None:
        """Become x ↦ f(x·matrix), which keeps the function as it was through a change of coordinates."""
        self.directions = (matrix @ self.directions.to(matrix)).to(self.directions)
        self.linear = (matrix @ self.linear.to(matrix)).to(self.linear)

    def mix_outputs(self, matrix: Tensor) -> None:
        """Become x ↦ f(x)·matrix."""
        self.weights = (self.weights.to(matrix) @ matrix).to(self.weights)
        self.linear = (self.linear.to(matrix) @ matrix).to(self.linear)

    def reset(self) -> None:
        """Drop every unit, and become zero."""
        self.directions, self.weights = self.directions[:, :0].clone(), self.weights[:0].clone()
        self.linear = torch.zeros_like(self.linear)
