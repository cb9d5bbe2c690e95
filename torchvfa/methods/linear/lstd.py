"""Least-squares temporal differences."""

from torchvfa.inputs import check_number
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.linear.least_squares import LeastSquaresMethod
from torchvfa.nn.features import Features


class LSTD(LeastSquaresMethod):
    """LSTD(λ) (Bradtke & Barto, 1996; Boyan, 2002): (A + ridge·I)·w = b, with A = Zᵀ(Φ − γΦ′)/n and b = Zᵀr/n.

    Z holds the eligibility traces. ``fit`` makes one pass, in memory that does not grow with n, and ``update`` adds
    transitions to the same sums. To evaluate a given policy, V uses importance sampling, and Q uses tree backup.

    Args:
        features, gamma, ridge, n_actions, model: As for `LeastSquaresMethod`.
        lam: The trace parameter λ, in [0, 1].
        stabilize: Whether to raise the default ridge when the greedy policy's projected backup is not a contraction.
            The added ridge pulls the values towards the best constant. By default policy iteration does this, and
            ``fit`` does not.
    """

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
