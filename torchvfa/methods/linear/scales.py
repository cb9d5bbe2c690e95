"""The sizes of features, which make ridges and penalties free of units."""

import torch
from torch import Tensor

from torchvfa.parts import FittedModule

_LOCAL_SHARE = 0.1


class FeatureScales(FittedModule):
    """Running sums of |φ| and φ², and the count of rows."""

    magnitudes: Tensor
    squares: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_fitted("magnitudes", "squares", "count")

    def reset(self, k: int) -> None:
        """Start from no rows."""
        self.magnitudes, self.squares, self.count = (self.count.new_zeros(shape) for shape in (k, k, ()))

    def add(self, phi: Tensor) -> None:
        """Add ``(m, k)`` features, dense or sparse."""
        ones, sizes = self.count.new_ones(len(phi)), phi.abs()
        self.magnitudes += sizes.t() @ ones
        self.squares += sizes.mul_(sizes).t() @ ones
        self.count += len(phi)

    @property
    def mean_squares(self) -> Tensor:
        """The ``(k,)`` means of φ²."""
        return self.squares / self.count

    @property
    def floors(self) -> Tensor:
        """The least mean square to credit each feature with: one row at full height if it is local, and else zero.

        A feature that is active on a good share of the rows has shown its size. A local one may have shown only its
        tail, and scaled up from that would get a weight that wrecks the values near its centre. So it is taken to be
        as high as the highest local feature.
        """
        local = self.magnitudes.square() <= _LOCAL_SHARE * self.count * self.squares
        heights = torch.where(local & (self.magnitudes > 0), self.squares / self.magnitudes, 0)
        return local * heights.max().square() / self.count
