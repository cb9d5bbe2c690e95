"""Least-squares policy evaluation."""

import math

import torch
from torch import Tensor

from torchvfa.inputs import check_number
from torchvfa.methods.base import DivergenceError, Model
from torchvfa.methods.linear.batch import Target
from torchvfa.methods.linear.least_squares import Inverse, LeastSquaresMethod, refined, ridge_diagonal, ridge_inverse
from torchvfa.methods.linear.moments import add_product, groups, scale_rows, take
from torchvfa.methods.linear.table import Chunk
from torchvfa.nn.features import Features

_SQUARINGS = 40


class LSPE(LeastSquaresMethod):
    """LSPE(λ) (Nedić & Bertsekas, 2003): regress on the λ-returns again and again, w ← w + (ΦᵀΦ/n)⁻¹(b − Aw).

    ``update`` adds rows and takes one such step. ``fit`` goes to the limit, which is LSTD's answer, and raises
    `DivergenceError` if the steps would not get there, as can happen off-policy.

    Args:
        features, gamma, ridge, n_actions, model: As for `LeastSquaresMethod`.
        lam: The trace parameter λ, in [0, 1].
    """

    grams: Tensor  # ΦᵀΦ of each output's rows

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.0,
        ridge: float | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, ridge=ridge, n_actions=n_actions, model=model)
        self.lam = check_number("lam", lam, 0, 1)
        self.register_fitted("grams")

    def _clear(self, k: int) -> None:
        super()._clear(k)
        self.grams = self.grams.new_zeros(self.n_actions or 1, k, k)

    def _add(self, chunk: Chunk, target: Target) -> None:
        backup = self._backup(chunk, target)
        self.moments.add(chunk, backup, self.lam)
        weighted = scale_rows(chunk.phi, backup.ratio.sqrt())
        for output, rows in groups(backup.action, len(self.grams)):
            phi = take(weighted, rows)
            add_product(self.grams[output], phi, phi)

    def _totals(self) -> list[Tensor]:
        return [*super()._totals(), self.grams]

    def _advance(self) -> Tensor:
        weights = self.weights.T.reshape(-1, 1) if self.weights.ndim == 2 else self.weights[:, None]
        vector = self.moments.vector[:, None]
        return self._regression()(vector + self._lookahead() @ weights if len(weights) else vector)

    def _solve(self) -> Tensor:
        if not self._contracts():
            raise DivergenceError(
                f"{type(self).__name__} diverges on these data: its steps do not contract. "
                "LSTD solves for the fixed point directly."
            )
        return super()._solve()

    def _contracts(self) -> bool:
        """Whether some power of the steps' linear part has a norm below one."""
        unit = self._diagonal().sqrt()[:, None]
        power = unit * self._regression()(self._lookahead()) / unit.T
        for _ in range(_SQUARINGS):
            norm = float(power.norm())
            if not 1 <= norm < math.inf:
                return norm < 1
            power = power @ power
        return False

    def _lookahead(self) -> Tensor:
        """ΦᵀΦ/n − A, which maps weights to the moments of the values that they bootstrap from."""
        return torch.block_diag(*self.grams) / self.moments.scales.count - self.moments.matrix

    def _regression(self) -> Inverse:
        """From ``(outputs·k, m)`` moments Φᵀy/n to the weights that fit y."""
        grams = self.grams / self.moments.scales.count
        inverse = ridge_inverse(grams, ridge_diagonal(self.ridge, self.moments.scales))
        return lambda moments: refined(inverse, grams, moments.reshape(*grams.shape[:2], -1), self.ridge).flatten(0, 1)
