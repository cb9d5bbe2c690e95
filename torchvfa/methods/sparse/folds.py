"""Cross-validation for the sparse methods: the linear system of each fold, and the choice among fits."""

from collections.abc import Callable
from functools import cached_property, reduce

import torch
from torch import Tensor

from torchvfa.methods.sparse import selection
from torchvfa.methods.sparse.systems import DesignSystem, FormedSystem, TDSystem

# Takes a system and a limit on active features. Returns (outputs·k, m) fits of rising size, and whether the limit
# ended them.
Candidates = Callable[[DesignSystem, int], tuple[Tensor, bool]]

_FIRST_LIMIT = 64  # active features: enough for most noisy data
_LARGEST_STEP = 192  # caps the limit's growth if solves resume, since each further feature costs more than the last
_INSIDE = 0.75  # a winner above this share of the limit has too few larger rivals to be trusted
_MOST_FORMED = 2048  # the most weights for which A is formed: 34 MB for each fold
_FEATURES_A_FOLD = 384  # forming A for this many features costs about as much as the columns that one solve fetches


class Folds:
    """A system's transitions in cross-validation folds. If A is small, each fold's part of it is formed just once.

    Args:
        system: The system of all the transitions.
        fold: ``(n,)``, each transition's fold, numbered from 0.
        held: How many of the folds are held out in turn. The others are always in the training set.
    """

    def __init__(self, system: TDSystem, fold: Tensor, held: int) -> None:
        self._system, self._fold, self._held = system, fold.clamp_max(held), held
        formed = len(system) <= _MOST_FORMED and system.design.k <= _FEATURES_A_FOLD * (1 + held)
        self._parts = [system.sums(self._fold == i) for i in range(int(self._fold.max()) + 1)] if formed else []
        self._total = reduce(torch.Tensor.add_, self._parts[1:], self._parts[0].clone()) if formed else None

    @cached_property
    def whole(self) -> DesignSystem:
        """The system of all the transitions."""
        return self._system if self._total is None else FormedSystem(self._system, self._total.clone())

    def cross_validate(
        self, candidates: Candidates, gamma: float, *, resumes: bool = False
    ) -> tuple[int, Tensor] | None:
        """The best candidate's index and its margins over the others, or None if no transitions are held out.

        The limit on active features grows until the winner is well below it, up to half the number of transitions. It
        doubles each time, or grows more slowly if ``candidates`` ``resumes`` its previous solves.
        """
        if not self._held:
            return None
        limit = _FIRST_LIMIT + self._system.design.outputs
        while True:
            fits, cut_off = zip(*(candidates(system, limit) for system in self._training), strict=True)
            count = max(fit.shape[1] for fit in fits)
            fits = tuple(fit[:, torch.arange(count, device=fit.device).clamp_max(fit.shape[1] - 1)] for fit in fits)
            best, margins = selection.choose(*self._held_out(fits), gamma)
            size = sum(int(fit[:, best].count_nonzero()) for fit in fits) / self._held
            inside = best < count - 1 and size <= _INSIDE * limit
            limit += min(limit, max(_LARGEST_STEP, limit // 4)) if resumes else limit
            if not any(cut_off) or inside or limit > len(self._fold) / 2:
                return best, margins

    @cached_property
    def _training(self) -> list[DesignSystem]:
        """For each held-out fold, the system of the other folds. A formed one overwrites that fold's part of A."""
        systems = [self._system.on(self._fold != fold) for fold in range(self._held)]
        if self._total is None:
            return [*systems]
        return [
            FormedSystem(system, torch.sub(self._total, part, out=part))
            for system, part in zip(systems, self._parts, strict=False)
        ]

    def _held_out(self, fits: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The values and TD(λ) errors of each fold's fits on its held-out transitions."""
        design, scored = self._system.design, []
        for i, fit in enumerate(fits):
            rows = (self._fold == i).nonzero()[:, 0]
            backup, reward = self._system.backup[rows], design.chunk.data.reward[rows]
            values, errors = selection.values_and_errors(*design.values(fit, rows), reward, backup)
            both = torch.stack([values, backup.lambda_errors(errors, max_ratio=1, joined=rows + 1 == rows.roll(-1))])
            # Every candidate fits the intercept, whose noise grows with the horizon and would hide their differences.
            scored.append(both if design.constant is None else both - both.mean(1, keepdim=True))
        values, errors = torch.cat(scored, 1)
        return values, errors
