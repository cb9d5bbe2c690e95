"""A Gaussian-process model of an environment's next state, reward and termination."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchvfa.data import Transitions
from torchvfa.data.states import is_outlier
from torchvfa.methods.kernel.base import CHUNK_ROWS
from torchvfa.methods.kernel.gptd import GPTD
from torchvfa.serialization import FittedModule

_NEIGHBOURS = 4  # transitions that bound the probability of termination: enough to surround a state in the plane


@dataclass(frozen=True)
class Forecast:
    """Predictions for ``n`` transitions. The next state is Gaussian, with independent state variables.

    Attributes:
        mean, variance: ``(n, d)``.
        reward: ``(n,)``, the expected reward.
        alive: ``(n,)``, the probability that the episode goes on.
    """

    mean: Tensor
    variance: Tensor
    reward: Tensor
    alive: Tensor

    def split(self, size: int) -> list["Forecast"]:
        """The same predictions, ``size`` at a time."""
        return [Forecast(*part) for part in zip(*(column.split(size) for column in vars(self).values()), strict=True)]


class Regressor(FittedModule):
    """GP regression about the targets' mean, tuned by marginal likelihood. It is `GPTD` on episodes of one step."""

    offset: Tensor

    def __init__(self, max_centers: int) -> None:
        super().__init__()
        self.max_centers = max_centers
        self.process = GPTD(gamma=0, noise_model="monte_carlo", tolerance=1e-8, max_centers=max_centers)
        self.register_fitted("offset")
        self.register_buffer("varies", torch.tensor(False))

    def fit(self, x: Tensor, y: Tensor) -> None:
        self.offset, self.varies = y.sum() / max(len(y), 1), (y != y[:1]).any()
        if self.varies:
            self.process.fit(Transitions(state=x, reward=y - self.offset, next_state=x, terminated=torch.ones_like(y)))

    def forward(self, x: Tensor) -> Tensor:
        return self.offset + (self.process(x) if self.varies else x.new_zeros(len(x)))

    def variance(self, x: Tensor) -> Tensor:
        """The variance of a new target, noise included."""
        if not self.varies:
            return x.new_zeros(len(x))
        return self.process.variance(x) + self.process.noise_variance


class Dynamics(FittedModule):
    """One GP on (state, action) for the change in each state variable, and others for the reward and for termination.

    The reward of a terminal transition often differs from the others, so it has a GP of its own.
    """

    inputs: Tensor
    ended: Tensor

    def __init__(self, state_size: int, max_centers: int) -> None:
        super().__init__()
        self.state_size, self.max_centers = state_size, max_centers
        self.changes = nn.ModuleList(Regressor(max_centers) for _ in range(state_size))
        self.reward, self.last_reward, self.termination = (Regressor(max_centers) for _ in range(3))
        self.register_fitted("inputs", "ended")

    def fit(self, data: Transitions, action: Tensor) -> None:
        """Learn from ``data``, whose actions are the ``(n, a)`` vectors in ``action``."""
        x, ended = torch.cat([data.state.double(), action], 1), data.terminated
        moves = ~ended if not ended.all() else ended  # a terminal transition's next state may be a placeholder
        # The jump to or from an outlier would be mistaken for noise.
        glitch = is_outlier(torch.cat([data.state, data.next_state])).view(2, -1).any(0)
        moves = moves & ~glitch if (moves & ~glitch).any() else moves
        for regressor, change in zip(self._changes(), (data.next_state.double() - data.state).T, strict=True):
            regressor.fit(x[moves], change[moves])
        self.reward.fit(x[~ended], data.reward[~ended])
        self.last_reward.fit(x[ended], data.reward[ended])
        self.termination.fit(x, ended.double())
        self.inputs, self.ended = x, ended.double()

    def forward(self, state: Tensor, action: Tensor) -> Forecast:
        parts = [vars(self._predict(x)).values() for x in torch.cat([state, action], 1).split(CHUNK_ROWS)]
        return Forecast(*map(torch.cat, zip(*parts, strict=True)))

    def _predict(self, x: Tensor) -> Forecast:
        mean = x[:, : self.state_size] + torch.stack([regressor(x) for regressor in self._changes()], 1)
        variance = torch.stack([regressor.variance(x) for regressor in self._changes()], 1)
        ends = self.termination(x).clamp(0, 1)
        if self.termination.varies:
            # A GP oscillates on either side of a jump, and a policy would take that for a way to end the episode.
            widths = self.termination.process.fitted_kernel.widths_at(x[:1])
            assert widths is not None
            distance = torch.cdist(x / widths, self.inputs / widths, compute_mode="donot_use_mm_for_euclid_dist")
            near = self.ended[distance.topk(min(_NEIGHBOURS, len(self.inputs)), largest=False).indices]
            ends = ends.clamp(near.amin(1), near.amax(1))
        return Forecast(mean, variance, torch.lerp(self.reward(x), self.last_reward(x), ends), 1 - ends)

    def _changes(self) -> list[Regressor]:
        return [module for module in self.changes if isinstance(module, Regressor)]
