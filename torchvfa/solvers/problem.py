"""The linear complementarity problem that all pivoting solvers work on, and the check of their answers.

Lemke's method adds t times a *covering vector*, called ``cover``, to the offset q. It starts from a known solution at
some level t > 0, and follows the solutions as t goes to zero.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchvfa.inputs import check_count
from torchvfa.solvers.solution import Status
from torchvfa.solvers.system import System
from torchvfa.solvers.wrappers import Signed

TOLERANCE = 5e-10  # the largest relative residual of an answer: it stays under 1e-9 when computed another way
MARGINS = (1e-12, 1e-10)  # the perturbation that breaks ties, in a first attempt and a second


class Outcome(NamedTuple):
    """Where an attempt ended. ``slack`` is recomputed from ``z``."""

    z: Tensor
    slack: Tensor
    steps: int
    status: Status


@dataclass(frozen=True)
class Problem:
    """Find z ≥ 0 with slack w = q + M·z ≥ 0, such that each variable or its slack is zero.

    Attributes:
        system: M. Its vector is not used.
        offset: q.
        unit: The scale of each slack, which makes every tolerance relative.
        margin: How far each slack may fall below zero, relative to its scale. The margins are tiny and random, so no
            two slacks reach theirs at once. This is a numerical form of the lexicographic rule for breaking ties.
        scale: The size of b, which the residual is relative to.
    """

    system: System
    offset: Tensor
    unit: Tensor
    margin: Tensor
    scale: float

    @classmethod
    def of(cls, system: System, offset: Tensor, norms: Tensor, margin: float) -> Self:
        """The problem, with scales chosen for a system whose rows have the given ``norms``."""
        sizes = system.vector.abs()
        scale = float(sizes.max()) or 1.0
        unit = norms * (sizes / norms).nan_to_num_(0, 0).max()
        unit = unit.clamp_(max=scale).masked_fill_(unit <= 1e-100 * scale, scale)
        return cls(system, offset, unit, _margins(unit.shape[0], margin, unit.device), scale)

    @classmethod
    def l1(cls, signed: Signed, bounds: Tensor, margin: float) -> Self:
        """b − Ax ∈ bounds·∂‖x‖₁, in z = [x⁺; x⁻]. The slacks are bounds ∓ (b − Ax), so q = [bounds − b; bounds + b]."""
        return cls.of(signed, torch.cat([bounds, bounds]).sub_(signed.vector), signed.norms(), margin)

    def slack(self, z: Tensor) -> Tensor:
        """q + M·z."""
        return self.offset + self.system.product(z.unsqueeze(1)).squeeze(1)

    def judge(self, outcome: Outcome) -> tuple[float, Status]:
        """An outcome's relative residual, and its status, which becomes ``INACCURATE`` if that is too large."""
        residual = float(violations(outcome.z, outcome.slack).max()) / self.scale
        return residual, Status.INACCURATE if outcome.status.ok and not residual <= TOLERANCE else outcome.status


@lru_cache(maxsize=16)
def _margins(size: int, margin: float, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(size + int(1 / margin))
    return (margin + margin * torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")).to(device)


def violations(z: Tensor, slack: Tensor) -> Tensor:
    """How far each slack violates complementarity: it must be zero where z > 0, and otherwise non-negative."""
    return torch.where(z > 0, slack, slack.clamp_max(0)).abs_()


def step_limit(max_steps: int | None, system: System) -> int:
    """Check a solver's ``max_steps``, or choose one that only a pathological path reaches."""
    return 10_000 + 50 * len(system) if max_steps is None else check_count("max_steps", max_steps, 0)
