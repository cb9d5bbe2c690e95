"""The penalty that an action pays for being rare in the logs."""

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.functional import best_actions
from torchvfa.methods.offline.support import USUAL, Support, cell_means
from torchvfa.serialization import FittedModule

_STANDARD_ERRORS = 1.0  # an improvement is more likely than not to be real well before it is significant


def rarity(counts: Tensor, commonest: Tensor) -> Tensor:
    """The standard error of a mean of ``counts`` samples, minus that of a usual action, for noise of variance 1."""
    return (counts.clamp_min(1).rsqrt() - (USUAL * commonest).clamp_min(1).rsqrt()).clamp_min(0)


class Caution(FittedModule):
    """The penalty on Q: zero for usual actions, one standard error for rarer ones, and infinite without support.

    Attributes:
        noise: ``(cells,)``, the root mean square TD error in each cell of the support.
        imitates: Whether the policy has fallen back on behaviour cloning, so that every other action is barred.
    """

    noise: Tensor
    imitates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.support = Support()
        self.register_fitted("noise")
        self.register_buffer("imitates", torch.tensor(False))

    def forward(self, state: Tensor, mask: Tensor | None = None) -> Tensor:
        """The ``(n, n_actions)`` penalties at ``(n, d)`` states."""
        evidence = self.support(state, mask)
        if self.imitates:
            return torch.zeros_like(evidence.shares).where(best_actions(evidence.shares), torch.inf)
        errors = self.noise[evidence.cell, None] * rarity(evidence.counts, evidence.counts.amax(1, keepdim=True))
        return (_STANDARD_ERRORS * errors * ~evidence.usual).where(evidence.supported, torch.inf)

    def fit(self, data: Transitions, generator: torch.Generator) -> None:
        """Estimate the support of ``data``. Until `measure` is called, a supported action pays no penalty."""
        self.support.fit(data, generator)
        self.noise = torch.zeros_like(self.support.radii)

    def measure(self, state: Tensor, errors: Tensor) -> None:
        """Estimate each cell's noise from the ``(n,)`` TD errors at ``(n, d)`` states."""
        self.noise = cell_means(errors.square(), self.support(state).cell, len(self.noise)).sqrt()

    def imitate(self) -> None:
        """Allow only the logged policy's most probable action from now on."""
        self.imitates = torch.ones_like(self.imitates)
