"""Least-squares policy evaluation."""

from torch import Tensor

from torchvfa.inputs import check_number
from torchvfa.methods.core import DivergenceError
from torchvfa.methods.core.feature_table import Chunk, Target
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.moments import scale_rows
from torchvfa.methods.linear.contraction import TRIAL_STEPS, Projection, add_grams
from torchvfa.methods.linear.equations import Prior
from torchvfa.methods.linear.least_squares import LeastSquaresMethod
from torchvfa.nn.features import Features


class LSPE(LeastSquaresMethod):
    """LSPE(λ) (Nedić & Bertsekas, 2003): repeated regression on the λ-returns, w ← w + (ΦᵀΦ/n)⁻¹(b − Aw).

    ``update`` adds transitions and takes one such step. ``fit`` solves for the limit of the steps, which is LSTD's
    answer, and raises `DivergenceError` if they would not converge, as can happen off-policy. The arguments are those
    of `LSTD`.
    """

    grams: Tensor  # ΦᵀΦ over each output's transitions

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.0,
        stabilize: bool | None = None,
        ridge: float | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, ridge=ridge, n_actions=n_actions, model=model)
        self.lam = check_number("lam", lam, 0, 1)
        self.stabilize = stabilize
        self.register_fitted("grams")

    def totals(self) -> list[Tensor]:
        return [*super().totals(), self.grams]

    def solve(self, prior: Prior | None = None) -> None:
        if not self._projection().contracts(self.moments, prior, TRIAL_STEPS):
            raise DivergenceError(
                f"{type(self).__name__} diverges on these data: its steps do not contract. "
                "LSTD solves for the fixed point directly."
            )
        super().solve(prior)

    def _clear(self, k: int) -> None:
        super()._clear(k)
        self.grams = self.grams.new_zeros(self.n_actions or 1, k, k)

    def _add(self, chunk: Chunk, target: Target) -> None:
        backup = self._backup(chunk, target)
        self.moments.add(chunk, backup, self.lam)
        add_grams(self.grams, scale_rows(chunk.phi, backup.ratio.sqrt()), backup.action)

    def _advance(self) -> None:
        projection, weights = self._projection(), self._weight_matrix(self.grams.shape[1])
        targets = self.moments.vector + projection.lookahead(self.moments) @ weights.T.flatten()
        self._set_weights(projection.regression()(targets))

    def _projection(self) -> Projection:
        return Projection(self.grams, self.moments, self.ridge)
