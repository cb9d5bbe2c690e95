"""Choosing widths and regularisers. One eigendecomposition scores every regulariser, so only widths need a search."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchvfa.data.states import Scaling
from torchvfa.data.warp import Warp
from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.nn.kernels import Kernel
from torchvfa.nn.kernels.stationary import StationaryKernel

TUNING_ROWS = 2500  # a search makes tens of fits, so each uses a sample of the transitions...
TUNING_CENTERS = 400  # ...and a small dictionary, which still has six transitions for each centre
_SEPARATE_WIDTHS = 12  # each state variable adds two fits or more, so beyond this only a common scale is searched
_WORTHWHILE = 1.0  # the least gain in log likelihood for which the search moves: one parameter's worth, by AIC


class Spectrum:
    """Ridge regression on ``(n, m)`` features, for all regularisers at once.

    Attributes:
        noises: The ``(s,)`` regularisers: by default 10⁻⁶ to 10³ times the mean of ‖z‖², four to a decade.
    """

    def __init__(self, features: Tensor, noises: Tensor | None = None) -> None:
        values, vectors = torch.linalg.eigh(features.mT @ features)
        self._values, self._rotated = values.clamp_min(0), features @ vectors
        size = float(self._values.sum()) / len(features) or 1.0
        self.noises = (
            size * torch.logspace(-6, 3, 37, dtype=features.dtype, device=features.device) if noises is None else noises
        )
        self._gains = 1 / (self._values[:, None] + self.noises.clamp_min(1e-9 * size))

    def left_out_errors(self, target: Tensor) -> Tensor:
        """The leave-one-out errors, ``(n, s)``."""
        leverage = self._rotated.square() @ self._gains
        return self._residuals(target) / (1 - leverage).clamp_min(1e-12)

    def held_out_errors(self, target: Tensor, index: int = 0) -> Tensor:
        """The ``(n,)`` errors under one regulariser, when blocks of consecutive transitions are left out in turn.

        Neighbours along a trajectory are so alike that leaving out only one would reward a kernel for memorising them.
        The closed form needs blocks of equal size, which `segments` would not give.
        """
        n, size = len(target), min(max(len(target) // 16, 1), 64)
        rows = torch.cat([self._rotated * self._gains[:, index].sqrt(), self._residuals(target)[:, index, None]], 1)
        blocks = torch.nn.functional.pad(rows, (0, 0, 0, -n % size)).view(-1, size, rows.shape[1])
        unexplained = -(blocks[..., :-1] @ blocks[..., :-1].mT)
        unexplained.diagonal(0, 1, 2).add_(1 + 1e-12)
        return torch.linalg.solve(unexplained, blocks[..., -1:]).flatten()[:n]

    def evidence(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """The ``(s,)`` negative log marginal likelihoods, each at its best overall variance, and those variances."""
        noises, n = self.noises.clamp_min(1e-12 * float(self._values.sum()) or 1e-300), len(target)
        energy = self._residuals(target).square().sum(0) / noises + self._rotated_weights(target).square().sum(0)
        log_determinant = n * noises.log() + (self._values[:, None] / noises).log1p().sum(0)
        return (n * (energy / n).clamp_min(1e-300).log() + log_determinant) / 2, energy / n

    def likeliest(self, target: Tensor) -> int:
        """The index of the regulariser under which ``target`` is most probable."""
        return int(self.evidence(target)[0].argmin())

    def _rotated_weights(self, target: Tensor) -> Tensor:
        return (target @ self._rotated)[:, None] * self._gains

    def _residuals(self, target: Tensor) -> Tensor:
        return target[:, None] - self._rotated @ self._rotated_weights(target)


def sketch(dictionary: Dictionary, points: Tensor, limit: int = TUNING_CENTERS) -> tuple[Dictionary, Tensor]:
    """A small dictionary with the same kernel, good enough to tune on, and the points' features in it."""
    small = dictionary.blank()
    return small, small.cover(points, 1e-6, limit)


def gaussian_loss(errors: Tensor) -> float:
    """The negative log likelihood of Gaussian errors of unknown size, up to a constant."""
    return len(errors) / 2 * math.log(max(float(errors.square().mean()), 1e-300))


class Widths:
    """A search over the widths that a kernel leaves at None, each as a power of two times its variable's spread.

    They start at ``start`` times the spread, by default √(d/8). A state variable that is constant is ignored. If
    ``warped``, the widths apply after a `Warp` of the states. A warp of a heavy tail is kept only if it fits better.
    """

    def __init__(self, kernel: Kernel, state: Tensor, start: float | None = None, *, warped: bool = True) -> None:
        self.parts = open_parts(kernel)
        self._warps = _warps(self.parts, state) if warped and self.parts else [Warp().to(state.device)]
        self._warp, self._state = self._warps[0], state
        varies = self._measure(self._warp)
        self._coordinates = varies.nonzero()[:, 0].tolist()
        # The parts of a sum or product start at different scales, or they would stay copies of each other.
        first = math.log2(start or math.sqrt(max(len(self._coordinates), 2) / 8))
        powers = state.new_tensor([first - 2 * part for part in range(len(self.parts))])
        self._set(powers[:, None].expand(-1, state.shape[1]))

    def search(self, loss: Callable[[], float]) -> bool:
        """Find a local minimum of ``loss``, the kernel's negative log likelihood. Return whether anything changed."""
        if not (self.parts and self._coordinates):
            return False
        first, ends = (self._warp, self._powers), []
        for warp in self._warps:
            self._measure(warp)
            self._set(first[1])
            ends.append((self._descend(loss), warp, self._powers))
        _, warp, powers = min(ends, key=lambda end: end[0])
        self._measure(warp)
        self._set(powers)
        self._warps = [warp]
        return warp is not first[0] or powers is not first[1]

    def _descend(self, loss: Callable[[], float]) -> float:
        best, least = self._powers, loss()
        common, *separate = self._directions()
        for step, directions in ((1, [common, *separate]), (0.5, [common])):
            for direction in directions:
                for sign in (step, -step):
                    start = best
                    while (trial := best + sign * direction).abs().max() <= 9:
                        self._set(trial)
                        if not (value := loss()) < least - _WORTHWHILE:
                            break
                        best, least = trial, value
                    if best is not start:
                        break
        self._set(best)
        return least

    def _measure(self, warp: Warp) -> Tensor:
        """Take the spreads from the states under ``warp``, and return which state variables vary."""
        _, spread, varies = Scaling.of(warp(self._state))
        self._warp, self._spread = warp, spread.where(varies, math.inf)
        return varies

    def _directions(self) -> list[Tensor]:
        """All widths together, then each part's, then each state variable's."""
        parts, axes = (self._powers.new_ones(size).diag() for size in self._powers.shape)
        directions = [torch.ones_like(self._powers)]
        if len(parts) > 1:
            directions += [part[:, None] * directions[0] for part in parts]
        if 1 < len(self._coordinates) <= _SEPARATE_WIDTHS:
            directions += [part[:, None] * axes[i] for part in parts for i in self._coordinates]
        return directions

    def _set(self, powers: Tensor) -> None:
        self._powers = powers
        for part, row in zip(self.parts, powers, strict=True):
            part.width, part.warp = self._spread * row.exp2(), self._warp


def _warps(parts: list[StationaryKernel], state: Tensor) -> list[Warp]:
    """The warps to try: the full one, and one for outliers only if that differs. Neither bends a periodic variable."""
    periodic = torch.zeros_like(state[0], dtype=torch.bool)
    for part in parts:
        periodic[[i for i, period in enumerate(getattr(part, "periods", ()) or ()) if period and i < len(periodic)]] = (
            True
        )
    full = Warp.of(state, periodic)
    if not full.bends:
        return [full]
    mild = Warp.of(state, periodic, tails=False)
    return [full] if torch.equal(full.knee, mild.knee) else [full, mild]


def open_parts(kernel: Kernel) -> list[StationaryKernel]:
    """The parts of ``kernel`` whose width is None."""
    return [part for part in kernel.modules() if isinstance(part, StationaryKernel) and part.width is None]


def scaled_widths(tuned: Kernel, given: Kernel, factor: float) -> Kernel:
    """A copy of ``tuned`` in which the widths that were None in ``given`` are multiplied by ``factor``."""
    kernel, were_open = copy.deepcopy(tuned), open_parts(given)
    for part, original in zip(kernel.modules(), given.modules(), strict=True):
        if isinstance(part, StationaryKernel) and original in were_open:
            part.width = factor * part.widths
    return kernel
