"""The regression, sparse-coding and L1-TD problems on which the solvers are tested and timed."""

import math
from typing import Any

import gymnasium
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa import collect
from torchvfa.nn import RBF
from torchvfa.solvers import System


def gaussian_dictionary(n: int, k: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Random unit columns, and a noisy sum of n/10 of them."""
    generator = torch.Generator().manual_seed(seed)
    features, weights, noise = (torch.randn(size, generator=generator).double() for size in ((n, k), n // 10, n))
    features /= features.norm(dim=0)
    signal = features[:, : n // 10] @ weights
    return features, signal + 0.1 * signal.std() * noise


def rbf_dictionary(n: int, k: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Unit Gaussian bumps of four widths in the unit square, and a noisy wave with a step in it."""
    generator = torch.Generator().manual_seed(seed)
    points, centers = torch.rand(n + k // 4, 2, generator=generator).double().split([n, k // 4])
    widths = torch.tensor([0.025, 0.05, 0.1, 0.2]).double() * (2000 / n) ** 0.3
    features = RBF(centers.repeat(4, 1), widths.repeat_interleave(k // 4))(points).detach()
    u, v = points.T
    target = (9 * u**2 + 3 * v).sin() * (7 * v).cos() + (u + v > 1) + 0.1 * torch.randn(n, generator=generator)
    return features / features.norm(dim=0), target


def signals_and_atoms(kind: str, count: int, n: int, k: int, size: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """``(count, n)`` noisy sums of ``size`` atoms, and the ``(k, n)`` unit atoms: "Gaussian", "cosine" or "RBF".

    Cosine atoms are the overcomplete basis for square image patches. They are coherent, and RBF atoms more so.
    """
    generator = torch.Generator().manual_seed(seed)
    if kind == "Gaussian":
        atoms = torch.randn(k, n, generator=generator).double()
    elif kind == "cosine":
        side, waves = math.isqrt(n), math.isqrt(k)
        line = torch.outer(torch.arange(waves).double() * math.pi / waves, torch.arange(side)).cos()
        line[1:] -= line[1:].mean(1, keepdim=True)
        atoms = torch.kron(line, line)
    else:
        atoms = rbf_dictionary(n, k, seed)[0].T.contiguous()
    atoms /= atoms.norm(dim=1, keepdim=True)
    chosen = torch.rand(count, k, generator=generator).topk(size).indices
    codes = atoms.new_zeros(count, k).scatter_(1, chosen, torch.randn(count, size, generator=generator).double())
    signals = codes @ atoms
    return signals + 0.1 * signals.std() * torch.randn(count, n, generator=generator), atoms


def l1_residual(correlation: Tensor, x: Tensor, bounds: float | Tensor) -> float:
    """The largest violation of correlation ∈ bounds·∂‖x‖₁."""
    return float(torch.where(x != 0, (correlation - bounds * x.sign()).abs(), correlation.abs() - bounds).max().relu())


class MountainCar:
    """Random play on mountain car, with a constant and RBF grids of the given sides for each of the three actions."""

    def __init__(self, steps: int = 2000, sides: tuple[int, ...] = (2, 4, 8, 16), seed: int = 0) -> None:
        data = collect(_RandomStarts(gymnasium.make("MountainCar-v0", max_episode_steps=10)), steps=steps, seed=seed)
        low, span = torch.tensor([-1.2, -0.07]).double(), torch.tensor([1.8, 0.14]).double()
        centers = torch.cat([torch.cartesian_prod(*[torch.linspace(0, 1, side)] * 2) for side in (1, *sides)])
        widths = torch.cat([1 / torch.full((side**2,), side - 1.0) for side in (1, *sides)])
        layer = RBF(centers.double(), widths).requires_grad_(False)
        self.features = _by_action(layer((data.state - low) / span), data.action)
        self.reward, self.discount = data.reward, 0.99 * (~data.terminated).double()
        self._ahead = layer((data.next_state - low) / span)

    def greedy(self, weights: Tensor) -> Tensor:
        """The best action at each successor."""
        return (self._ahead @ weights.view(3, -1).T).argmax(1)

    def next_features(self, actions: Tensor) -> Tensor:
        return _by_action(self._ahead, actions)

    def system(self, next_features: Tensor) -> System:
        return System.td(self.features, next_features, self.reward, self.discount)


class _RandomStarts(gymnasium.Wrapper):
    """Starts each episode anywhere in the state space, so that short random episodes cover it."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(**options)
        self.unwrapped.state = self.np_random.uniform([-1.2, -0.07], [0.5, 0.07])
        return self.unwrapped.state.astype(observation.dtype), info


def _by_action(features: Tensor, actions: Tensor) -> Tensor:
    return (one_hot(actions, 3)[:, :, None] * features[:, None]).flatten(1)
