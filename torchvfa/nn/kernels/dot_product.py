"""Kernels that depend only on the dot product of points."""

from torch import Tensor

from torchvfa.inputs import check_count, check_number
from torchvfa.nn.kernels.base import Kernel


class PolynomialKernel(Kernel):
    """(x·y + offset)^degree."""

    def __init__(self, degree: int = 2, *, offset: float = 1.0) -> None:
        super().__init__()
        self.degree, self.offset = check_count("degree", degree), check_number("offset", offset, 0)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return (x @ y.mT + self.offset) ** self.degree

    def diagonal(self, x: Tensor) -> Tensor:
        return (x.square().sum(1) + self.offset) ** self.degree


class LinearKernel(PolynomialKernel):
    """x·y + offset."""

    def __init__(self, *, offset: float = 0.0) -> None:
        super().__init__(1, offset=offset)
