"""The sizes of features, which make ridges and penalties free of units."""

import torch
from torch import Tensor

from torchvfa.serialization import FittedModule

_LOCAL_SHARE = 0.2  # a feature that is active on more of the data than this has surely shown its peak
_FLAT = 1 - 1e-9  # a ratio of sums that is 1 but for rounding


class FeatureScales(FittedModule):
    """Running counts of transitions and of non-zero entries, and sums of φ, |φ| and φ²."""

    count: Tensor
    sums: Tensor  # (3, k): of |φ|⁰, |φ| and φ²
    signed: Tensor  # (k,): of φ
    by_action: Tensor  # (outputs, 2, k): of |φ| and φ² over each output's transitions, if there are several outputs
    action_counts: Tensor  # (outputs,): of those transitions

    def __init__(self) -> None:
        super().__init__()
        self.register_fitted("count", "sums", "signed", "by_action", "action_counts")

    def reset(self, k: int, outputs: int = 1) -> None:
        """Start from no transitions."""
        zeros = self.count.new_zeros
        self.count, self.sums, self.signed = zeros(()), zeros(3, k), zeros(k)
        self.by_action, self.action_counts = zeros(outputs, 2, k), zeros(outputs)

    def add(self, phi: Tensor, action: Tensor | None = None) -> None:
        """Add ``(m, k)`` features, dense or sparse. With several outputs, ``action`` says which each trains."""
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
        """``(k,)`` weights whose value is about 1 at any state, seen or not, or zeros if the features suggest none.

        They are those of a constant feature, or else equal weights on features that are never negative.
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
        """The ``(k,)`` sizes that features have where they are active. A faint one's is taken to be typical."""
        heights, shown, typical = self._survey(_LOCAL_SHARE)
        return heights.where(shown, heights.maximum(typical))

    def floors(self, share: float = _LOCAL_SHARE) -> Tensor:
        """A floor under the mean square of each faint feature: that of one transition at a typical height."""
        _, shown, typical = self._survey(share)
        return ~shown * typical.square() / self.count

    def _survey(self, share: float) -> tuple[Tensor, Tensor, Tensor]:
        """Each feature's height, whether the data have shown it, and the typical height of those that they have.

        They have for an indicator, and for a feature that is active on more than ``share`` of the rows. Any other is
        faint: it may have shown only its tail, and if scaled up from that would wreck the values near its centre.
        """
        nonzero, magnitudes, squares = self.sums
        heights = (squares / magnitudes).nan_to_num(0)
        rows = magnitudes / heights
        shown = (heights > 0) & ((rows > share * self.count) | ((rows > _FLAT * nonzero) & (heights > 1e-100)))
        return heights, shown, heights[shown].median() if shown.any() else heights.max()


def _sums(phi: Tensor, action: Tensor | None, outputs: int) -> Tensor:
    """``(4, outputs, k)``: the sums of |φ|⁰, |φ|, φ² and φ for each action."""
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
