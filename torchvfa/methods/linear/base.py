"""Value functions that are linear in given features."""

from torch import Tensor

from torchvfa.inputs import check_callable
from torchvfa.methods.base import Method
from torchvfa.methods.core.coverage import avoid_gaps
from torchvfa.methods.core.lookahead import Model
from torchvfa.nn.features import Features, evaluate_features
from torchvfa.nn.rbf import RBF, AdaptiveRBF


class LinearMethod(Method, abstract=True):
    """A value function that is linear in given features: V(s) = φ(s)·w, or Q(s, a) = φ(s)·wₐ.

    The exception is an action that the data never tried near a state. Its value is just below that of the worst tried
    one.

    Args:
        features: φ, any module or function from ``(n, d)`` states to ``(n, k)`` features, dense or sparse.
        gamma, n_actions, model, seed: As for `Method`.

    Attributes:
        weights: ``(k,)`` for V and ``(k, n_actions)`` for Q. Empty before the first fit or update.
        gaps: Which actions are untried where, in the form that `torchvfa.methods.core.coverage` describes.
    """

    weights: Tensor
    gaps: Tensor

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        n_actions: int | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        self.features = check_callable("features", features)
        self.register_fitted("weights", "gaps")

    @property
    def may_restart(self) -> bool:
        """Whether policy iteration may restart from value iteration on the same features, if it ends badly."""
        return True

    def units(self) -> tuple[Tensor, Tensor] | None:
        if not isinstance(self.features, RBF):
            return None
        slots = self.features.slots if isinstance(self.features, AdaptiveRBF) else slice(None)
        return self.features.centers[slots], self.features.widths[slots]

    def histograms(self) -> dict[str, Tensor]:
        return {"basis/weights": self.weights}

    def _adopt(self, other: "LinearMethod") -> None:
        """Take the values of another method on the same features."""
        self.weights, self.gaps = other.weights, other.gaps

    def _reset(self) -> None:
        self.weights = self.gaps = self.weights.new_empty(0)

    def _phi(self, state: Tensor) -> Tensor:
        return evaluate_features(self.features, state)

    def _values(self, state: Tensor) -> Tensor:
        if not len(self.weights):
            return state.new_zeros((len(state), self.n_actions) if self.n_actions else len(state))
        phi = self._phi(state)
        return avoid_gaps(phi @ self.weights, phi, self.gaps)

    def _weight_matrix(self, k: int) -> Tensor:
        """The ``(k, outputs)`` weights, which are zero before the first fit."""
        return self.weights.view(k, -1) if len(self.weights) else self.weights.new_zeros(k, self.n_actions or 1)

    def _set_weights(self, weights: Tensor) -> None:
        """Adopt ``(k, outputs)`` weights, where V has one output."""
        self.weights = (weights if self.n_actions else weights[:, 0]).contiguous()
