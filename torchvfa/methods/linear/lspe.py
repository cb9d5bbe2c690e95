"""Least-squares policy evaluation."""

from torch import Tensor

from torchvfa.methods.base import DivergenceError, Model
from torchvfa.methods.linear.batch import Target
from torchvfa.methods.linear.contraction import add_grams, lookahead
from torchvfa.methods.linear.least_squares import Inverse, Prior, refined, ridge_diagonal, ridge_inverse
from torchvfa.methods.linear.lstd import LSTD
from torchvfa.methods.linear.table import Chunk, FeatureTable
from torchvfa.nn.features import Features

TRIAL_STEPS = 4096


class LSPE(LSTD):
    """LSPE(λ) (Nedić & Bertsekas, 2003): regress on the λ-returns again and again, w ← w + (ΦᵀΦ/n)⁻¹(b − Aw).

    ``update`` adds rows and takes one such step. ``fit`` goes to the limit, which is LSTD's answer, and raises
    `DivergenceError` if the steps would not get there, as can happen off-policy. Its arguments are those of `LSTD`.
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
        super().__init__(features, gamma=gamma, lam=lam, ridge=ridge, n_actions=n_actions, model=model)
        self.register_fitted("grams")

    def _clear(self, k: int) -> None:
        super()._clear(k)
        self.grams = self.grams.new_zeros(self.n_actions or 1, k, k)

    def _add(self, chunk: Chunk, target: Target) -> None:
        backup = self._backup(chunk, target)
        self.moments.add(chunk, backup, self.lam)
        add_grams(self.grams, chunk, backup)

    def _grams(self, table: FeatureTable, target: Target) -> Tensor:
        return self.grams

    def _totals(self) -> list[Tensor]:
        return [*super()._totals(), self.grams]

    def _advance(self) -> Tensor:
        weights = self.weights.T.reshape(-1, 1) if self.weights.ndim == 2 else self.weights[:, None]
        vector = self.moments.vector[:, None]
        return self._regression()(vector + lookahead(self.grams, self.moments) @ weights if len(weights) else vector)

    def _solve(self, prior: Prior | None = None) -> Tensor:
        if not self._contracts(self.grams, prior, TRIAL_STEPS):
            raise DivergenceError(
                f"{type(self).__name__} diverges on these data: its steps do not contract. "
                "LSTD solves for the fixed point directly."
            )
        return super()._solve(prior)

    def _regression(self, prior: Prior | None = None) -> Inverse:
        """From ``(outputs·k, 1)`` moments Φᵀy/n to the weights that fit y."""
        grams, pull = self.grams / self.moments.scales.count, (prior.ridge * prior.weights)[:, None] if prior else 0
        if prior:
            grams.diagonal(0, 1, 2).add_(prior.ridge)
        inverse = ridge_inverse(grams, ridge_diagonal(self.ridge, self.moments.scales))
        return lambda moments: refined(inverse, grams, moments.view(len(grams), -1, 1) + pull, self.ridge).flatten(0, 1)
