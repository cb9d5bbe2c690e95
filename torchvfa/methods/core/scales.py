"""Running statistics of the features' sizes, which make ridges and penalties independent of the features' scale."""

import torch
from torch import Tensor

from torchvfa.serialization import FittedModule

_LOCAL_SHARE = 0.2  # a feature that is active on more than this share of the data has been seen at its peak
_FLAT = 1 - 1e-9  # a ratio of sums above this is 1 but for rounding


class FeatureScales(FittedModule):
    """Running sums over the transitions' features.

    Attributes:
        count: The number of transitions.
        sums: ``(3, k)``, each feature's number of non-zero entries, Σ|φ| and Σφ².
        signed: ``(k,)``, Σφ.
        by_action: ``(outputs, 2, k)``, Σ|φ| and Σφ² over each action's transitions. V leaves it at zero.
        action_counts: ``(outputs,)``, the number of those transitions.
    """

    count: Tensor
    sums: Tensor
    signed: Tensor
    by_action: Tensor
    action_counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_fitted("count", "sums", "signed", "by_action", "action_counts")

    def reset(self, k: int, outputs: int = 1) -> None:
        """Start from no transitions."""
        zeros = self.count.new_zeros
        self.count, self.sums, self.signed = zeros(()), zeros(3, k), zeros(k)
        self.by_action, self.action_counts = zeros(outputs, 2, k), zeros(outputs)

    def add(self, phi: Tensor, action: Tensor | None = None) -> None:
        """Add ``(m, k)`` features, dense or sparse, and for Q the ``(m,)`` actions that were taken."""
        outputs = len(self.by_action)
        action = action if outputs > 1 else None
        parts = _sums(phi, action, outputs)
        totals = parts.sum(1)
        self.count.add_(len(phi))
        self.sums.add_(totals[:3])
        if len(self.signed):  # empty in a method from a format 1 file
            self.signed.add_(totals[3])
        if action is not None:
            self.by_action.add_(parts[1:3].transpose(0, 1))
            self.action_counts.add_(action.bincount(minlength=outputs))

    @property
    def mean_squares(self) -> Tensor:
        """The ``(k,)`` means of φ²."""
        return self.sums[2] / self.count

    def flat_weights(self) -> Tensor:
        """``(k,)`` weights whose value is about 1 at every state, visited or not.

        They use a constant feature if there is one, and otherwise weight non-negative features equally. For any other
        features they are zero.
        """
        _, magnitudes, squares = self.sums
        weights = torch.zeros_like(squares)
        if not len(self.signed) or not squares.any():
            return weights
        flatness = (self.signed.square() / (self.count * squares)).nan_to_num(0)
        if flatness.max() > _FLAT:
            constant = int(flatness.argmax())
            weights[constant] = self.count / self.signed[constant]
        elif (self.signed >= _FLAT * magnitudes).all():
            weights += self.count / magnitudes.sum()
        return weights

    def heights(self) -> Tensor:
        """Each feature's ``(k,)`` size where it is active, Σφ²/Σ|φ|. A faint feature gets at least the typical size."""
        heights, shown, typical = self._survey(_LOCAL_SHARE)
        return heights.where(shown, heights.maximum(typical))

    def floors(self, share: float = _LOCAL_SHARE) -> Tensor:
        """A ``(k,)`` lower limit for each faint feature's mean square: that of one transition at the typical height."""
        _, shown, typical = self._survey(share)
        return ~shown * typical.square() / self.count

    def _survey(self, share: float) -> tuple[Tensor, Tensor, Tensor]:
        """Each feature's height, whether the data show its peak, and the median height of those for which they do.

        They do for an indicator, and for a feature that is active on more than ``share`` of the transitions. Any other
        feature is *faint*: the data may show only its tail, and rescaling it by that would ruin the values near its
        centre.
        """
        nonzero, magnitudes, squares = self.sums
        heights = (squares / magnitudes).nan_to_num(0)
        rows = magnitudes / heights
        shown = (heights > 0) & ((rows > share * self.count) | ((rows > _FLAT * nonzero) & (heights > 1e-100)))
        return heights, shown, heights[shown].median() if shown.any() else heights.max()


def _sums(phi: Tensor, action: Tensor | None, outputs: int) -> Tensor:
    """``(4, outputs, k)``: the sums of |φ|⁰, |φ|, φ² and φ for each action. With no actions there is one output."""
    (m, k), outputs = phi.shape, 1 if action is None else outputs
    if phi.is_sparse:
        phi = phi.coalesce()
        (row, column), values = phi.indices(), phi.values()
        terms = torch.stack([values.sign().abs_(), values.abs(), values.square(), values])
        place = column if action is None else column + k * action[row]
        return values.new_zeros(4, outputs * k).index_add_(1, place, terms).view(4, outputs, k)
    own = phi.new_ones(1, m) if action is None else phi.new_zeros(outputs, m).scatter_(0, action[None], 1)
    sizes = phi.abs()
    magnitudes, squares = own @ sizes, own @ sizes.mul_(sizes)
    return torch.stack([own @ sizes.sign_(), magnitudes, squares, own @ phi])
