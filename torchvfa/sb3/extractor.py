"""The RBF layer as a Stable-Baselines3 feature extractor."""

import copy
import weakref
from typing import Any, Self

import gymnasium as gym
import torch
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor, nn

from torchvfa.adapt.placement import cover, unmatched
from torchvfa.adapt.wiring import run
from torchvfa.data.states import Scaling
from torchvfa.inputs import check_count, check_finite
from torchvfa.nn import AdaptiveRBF
from torchvfa.nn.gaussians import Gaussians
from torchvfa.sb3.observations import Flatten, sample

_SAMPLES = 1024  # of the space, or of the observations, from which units are placed
_FIRST_REVIEW, _LONGEST_WAIT = 256, 32_768  # in observations; the interval between reviews doubles
_STRAYS = 0.05  # if more than this fraction of the observations lie outside the declared space, it is ignored
_LOOSEST = 100  # and also if it is this many times wider than they are; early episodes can stay within a 30th of it
_LOOSE = 16  # if it is this many times wider, units are added on the observations
_MISSING = 0.25  # units are added if over this fraction of a new cover is unmatched; a few on outliers always are
_FELT = 0.01  # the activation from which a unit's weights may have learned something
_SKIP_SPREAD = 0.3  # about that of a unit's activation, so that one learning rate suits both kinds of feature
_SKIP_LIMIT = 5.0  # in standard deviations; a variable that has been constant so far would give huge features
_RAW = 0.0, 1.0  # the mean and spread that leave observations as the space declares them

_UNUSED: weakref.WeakSet["RBFExtractor"] = weakref.WeakSet()


class _SkipConnection(nn.BatchNorm1d):
    """Standardises its inputs by the mean and variance of all training batches so far, in training mode too.

    Stable-Baselines3 copies the running statistics of a batch norm to the target network.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size, eps=_LOOSEST**-2, momentum=None, affine=False)

    def forward(self, points: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled() and len(points) > 1:
            super().forward(points.detach())
        scores = (points - self.running_mean) * (self.running_var + self.eps).rsqrt()
        return _SKIP_SPREAD * scores.clamp(-_SKIP_LIMIT, _SKIP_LIMIT)


class RBFExtractor(BaseFeaturesExtractor):
    """A feature extractor of Gaussian units (an `AdaptiveRBF`) placed where the observations are. It needs no callback.

    The first units cover the declared observation space. If the first observations lie outside that space, or in a tiny
    part of it, the units are placed again on them. After that, unless an `AdaptCallback` manages the layer, periodic
    reviews add units wherever the training batches are not covered. Units change only in ``train()``, which
    Stable-Baselines3 calls before each run of gradient steps.

    Stable-Baselines3 builds a target network by loading the state of a new extractor into another new one. The second
    then receives every change to the first one's units.

    Args:
        observation_space: Any space that Stable-Baselines3 supports.
        capacity: The number of slots, each of which gives one feature.
        units: How many slots start with a unit. By default a quarter.
        encoder: A module to put before the layer. Each network gets its own copy.
        train_units: Whether gradients move centres and widths, which are in standard deviations of the inputs.
        normalize: Whether the units' activations sum to one.
        skip: Whether to append the layer's inputs, standardised, to the features. A linear head can then represent
            a trend across the whole state space, which local units learn only piece by piece.

    Attributes:
        fills_gaps: Whether it adds units by itself.
    """

    shift: Tensor
    scale: Tensor
    _spare: Tensor  # the slots whose weights have learned nothing, as no review found observations near their unit

    def __init__(
        self,
        observation_space: gym.Space,
        capacity: int = 256,
        units: int | None = None,
        encoder: nn.Module | None = None,
        train_units: bool = False,
        normalize: bool = False,
        skip: bool = False,
    ) -> None:
        super().__init__(observation_space, check_count("capacity", capacity))
        self.units = max(capacity // 4, 1) if units is None else check_count("units", units)
        if self.units > capacity:
            raise ValueError(f"units must be at most the capacity of {capacity}, got {units}.")
        self.encoder = Flatten() if encoder is None else copy.deepcopy(encoder).cpu()
        samples = obs_as_tensor(sample(observation_space, max(_SAMPLES, self.units)), torch.device("cpu"))
        points = run(self.encoder, preprocess_obs(samples, observation_space))
        if points.ndim != 2:
            raise ValueError(f"encoder must give a vector for each observation, got shape {tuple(points.shape[1:])}.")
        self.layer = AdaptiveRBF(points.shape[1], capacity, normalize=normalize).requires_grad_(train_units)
        self.skip = _SkipConnection(points.shape[1]) if skip else None
        self._features_dim += points.shape[1] if skip else 0
        self.register_buffer("shift", None)
        self.register_buffer("scale", None)
        self.register_buffer("_spare", torch.ones(capacity, dtype=torch.bool), persistent=False)
        self._start_from(points, torch.default_generator)
        self.fills_gaps = True
        self._declared: Tensor | None = torch.stack(points.aminmax(dim=0))  # None once compared with observations
        self._normalization: tuple[Tensor | float, Tensor | float] | None = _RAW  # that the units assume, if known
        self._recent: list[Tensor] = []
        self._seen, self._wait = 0, _FIRST_REVIEW
        self._targets: list[RBFExtractor] = []
        self._is_target = False
        self.register_load_state_dict_pre_hook(RBFExtractor._before_loading)
        _UNUSED.add(self)

    def forward(self, observations: Tensor | dict[str, Tensor]) -> Tensor:
        points = self.encoder(observations)
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            self._watch(points)
        points = (points - self.shift) / self.scale
        return self.layer(points) if self.skip is None else torch.cat([self.layer(points), self.skip(points)], 1)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. On the way into training, review the units if enough observations have passed."""
        if not self.fills_gaps:
            self._spare.zero_()  # an AdaptCallback may put a unit in any slot
        if mode and self._seen >= self._wait:
            points = torch.cat(self._recent).to(self.shift)
            self._recent, self._seen, self._wait = [], 0, min(2 * self._wait, _LONGEST_WAIT)
            self._test_space(points)
            if self.fills_gaps:
                self._fill_gaps(points)
        return super().train(mode)

    def check_space(self, observations: Tensor | dict[str, Tensor]) -> None:
        """Compare the declared space with these preprocessed observations, before a callback first uses the units."""
        if self._declared is not None and not self._is_target:
            self._test_space(run(self.encoder, observations))

    def follow_normalization(self, mean: Tensor, spread: Tensor) -> None:
        """Keep the units on the same raw observations, now that those arrive as (raw − ``mean``) / ``spread``."""
        before, self._normalization = self._normalization, (mean, spread)
        if before is None or self._is_target or not isinstance(self.encoder, Flatten):
            return
        gain, offset = (before[1] / spread).to(self.shift), ((before[0] - mean) / spread).to(self.shift)
        self.shift, self.scale = self.shift * gain + offset, self.scale * gain
        self._recent = [torch.cat(self._recent).to(gain) * gain + offset] if self._recent else []
        if self._declared is not None:
            self._declared = self._declared.to(gain) * gain + offset
        self._update_targets(self.layer.slots[:0])

    def _watch(self, points: Tensor) -> None:
        """Keep the latest training inputs, and before the first review any inputs."""
        learning = self.training and torch.is_grad_enabled()
        if learning:
            self._is_target = False
        if not self._is_target and (self._declared is not None or (learning and self.fills_gaps)):
            _UNUSED.discard(self)
            self._seen += len(points)
            self._recent.append(points.detach()[:_SAMPLES].clone())
            if len(self._recent) > 32 or sum(map(len, self._recent)) > 2 * _SAMPLES:
                self._recent = [torch.cat(self._recent)[-_SAMPLES:]]

    def _test_space(self, points: Tensor) -> None:
        """Place all units again on the first ``points`` if those lie outside the declared range or in a tiny part."""
        if self._declared is None:
            return
        low, high = self._declared.to(check_finite("observations", points))
        self._declared, scaling = None, Scaling.of(points)
        if self._normalization is _RAW:  # the units now suit the observations, however those were normalised
            self._normalization = None
        strays = ((points - (low + high) / 2).abs() > 0.6 * (high - low)).any(1)  # a tenth to spare on each side
        slack = (scaling.varies * self.scale / scaling.spread).max()
        if strays.float().mean() > _STRAYS or slack > _LOOSEST:
            self.layer.prune(self.layer.slots)
            self._start_from(points, torch.Generator().manual_seed(0))
            if self.skip is not None:
                self.skip.reset_running_stats()
            self._update_targets(torch.ones_like(self._spare))
        elif slack > _LOOSE:
            self._fill_gaps(points)

    def _start_from(self, points: Tensor, generator: torch.Generator) -> None:
        scaling = Scaling.of(points)
        self.shift, self.scale = scaling.center, scaling.spread
        self.layer.grow(*cover(scaling.standardize(points).double(), self.units, generator))

    @torch.no_grad()
    def _fill_gaps(self, points: Tensor) -> None:
        """Add those units of a new cover that the layer lacks, in free slots or else in spare ones."""
        layer, points = self.layer, (points - self.shift).double() / self.scale
        count = min(self.units, max(layer.capacity // 4, 1))
        centers, widths = cover(check_finite("observations", points), count, torch.Generator().manual_seed(0))
        present = layer.gaussians()(points) * layer.active
        self._spare &= present.amax(0) < _FELT
        missing = unmatched(Gaussians(centers, 1 / widths)(points), present).nonzero()[:, 0]
        if len(missing) <= _MISSING * len(centers):
            return
        idle, n_free = (self._spare & layer.active).nonzero()[:, 0], layer.capacity - layer.n_active
        missing = missing[: (n_free + len(idle) + 1) // 2]  # half of the room, so that later data find some too
        layer.prune(idle[len(idle) - max(len(missing) - n_free, 0) :])
        slots = layer.grow(centers[missing], widths[missing])
        self._spare[slots] = False
        self._update_targets(slots)

    def _update_targets(self, slots: Tensor) -> None:
        """Copy ``slots`` to the targets now. Polyak averaging would skip the mask and blend unrelated centres."""
        for target in self._targets:
            if target._is_target:  # noqa: SLF001  (of this class)
                target.shift, target.scale = self.shift.clone(), self.scale.clone()
                if target.skip is not None and self.skip is not None:
                    target.skip.load_state_dict(self.skip.state_dict())
                for name, values in target.layer.state_dict().items():
                    values[slots] = getattr(self.layer, name).detach()[slots]

    def _before_loading(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """If ``state`` comes from an unused extractor, become its target. Otherwise treat its units as trained."""
        shift = state.get(f"{prefix}shift")
        if shift is None:
            return
        for source in list(_UNUSED) if self in _UNUSED else ():
            if source is not self and source.shift.data_ptr() == shift.data_ptr():
                source._targets.append(self)  # noqa: SLF001
                self._is_target = True
                break
        else:
            self._declared = self._normalization = None
            self._recent, self._seen = [], 0
            self._spare.zero_()
        _UNUSED.discard(self)
