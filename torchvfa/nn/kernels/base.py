"""The base class of kernels, and their sums, products and multiples."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_matrix, check_callable, check_count, check_number, input_dtype
from torchvfa.serialization import FittedModule, Serializable

KernelLike = Callable[..., Any]


class Kernel(Serializable, FittedModule, abstract=True):
    """``kernel(x, y)``: the ``(n, m)`` similarities of ``(n, d)`` and ``(m, d)`` points, in the dtype of ``x``.

    A subclass implements `gram`. Kernels combine with ``+`` and ``*``, and a positive number scales one.
    """

    def forward(self, x: Any, y: Any = None) -> Tensor:
        x = as_matrix("x", x)
        y = x if y is None else as_matrix("y", y, columns=x.shape[1], device=x.device)
        return self.gram(x.double(), y.double()).to(x.dtype)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        """The ``(n, m)`` values at checked float64 points."""
        raise NotImplementedError

    def diagonal(self, x: Tensor) -> Tensor:
        """The ``(n,)`` values k(xᵢ, xᵢ) at checked float64 points."""
        return torch.cat([self.gram(block, block).diagonal() for block in x.split(64)])

    def widths_at(self, x: Tensor) -> Tensor | None:
        """The kernel's ``(n, d)`` widths at ``(n, d)`` points, or None if it has no single set of widths."""
        return None

    def __add__(self, other: KernelLike) -> "Kernel":
        return SumKernel(self, other)

    def __mul__(self, other: KernelLike | float) -> "Kernel":
        if isinstance(other, numbers.Real | float):
            return ScaledKernel(self, float(other))
        return ProductKernel(self, other)

    __radd__, __rmul__ = __add__, __mul__


class CallableKernel(Kernel):
    """Any other function or module of two point sets, such as a GPyTorch kernel, with its output checked."""

    def __init__(self, function: KernelLike) -> None:
        super().__init__()
        if isinstance(function, type):
            raise TypeError(f"kernel must be an instance, such as {function.__name__}(), got the class itself.")
        self.function = check_callable("kernel", function)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        dtype = input_dtype(self.function)
        output = self.function(x.to(dtype), y.to(dtype))
        output = output.to_dense() if hasattr(output, "to_dense") else output  # GPyTorch's result is lazy
        shape: dict[str, Any] = {"rows": len(x), "columns": len(y)}
        return as_matrix("kernel's output", output, **shape, dtype=torch.float64, device=x.device)


def as_kernel(kernel: KernelLike) -> Kernel:
    """``kernel`` itself if it is a `Kernel`, or else wrapped as one."""
    return kernel if isinstance(kernel, Kernel) else CallableKernel(kernel)


class ScaledKernel(Kernel):
    """``variance`` times a kernel."""

    def __init__(self, kernel: KernelLike, variance: float) -> None:
        super().__init__()
        self.kernel, self.variance = as_kernel(kernel), check_number("variance", variance, 0, strict=True)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return self.variance * self.kernel.gram(x, y)

    def diagonal(self, x: Tensor) -> Tensor:
        return self.variance * self.kernel.diagonal(x)

    def widths_at(self, x: Tensor) -> Tensor | None:
        return self.kernel.widths_at(x)


class _Pair(Kernel, abstract=True):
    """Two kernels on the same points, whose values `_join` combines."""

    _join: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, left: KernelLike, right: KernelLike) -> None:
        super().__init__()
        self.left, self.right = as_kernel(left), as_kernel(right)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        return self._join(self.left.gram(x, y), self.right.gram(x, y))

    def diagonal(self, x: Tensor) -> Tensor:
        return self._join(self.left.diagonal(x), self.right.diagonal(x))


class SumKernel(_Pair):
    """``left + right``."""

    _join = staticmethod(torch.add)


class ProductKernel(_Pair):
    """``left * right``."""

    _join = staticmethod(torch.mul)


class StateActionKernel(Kernel):
    """k((s, a), (s′, a′)) = k(s, s′)·k(a, a′), on rows that hold a state and then an action.

    A method that learns Q gives ``action_kernel`` the action indices, or a Box space's own action vectors.

    Args:
        state_kernel: k(s, s′).
        action_kernel: k(a, a′). By default 1 for equal actions and otherwise 0, so actions share nothing.
        action_size: How many columns the action takes, when the kernel is called directly.
    """

    def __init__(
        self, state_kernel: KernelLike, action_kernel: KernelLike | None = None, *, action_size: int = 1
    ) -> None:
        super().__init__()
        self.state_kernel = as_kernel(state_kernel)
        self.action_kernel = None if action_kernel is None else as_kernel(action_kernel)
        self.action_size = check_count("action_size", action_size)

    def gram(self, x: Tensor, y: Tensor) -> Tensor:
        d = x.shape[1] - self.action_size
        if d < 1:
            raise ValueError(f"x must hold a state before its {self.action_size} action columns, got {x.shape[1]}.")
        return self.state_kernel.gram(x[:, :d], y[:, :d]) * self.action_gram(x[:, d:], y[:, d:])

    def action_gram(self, x: Tensor, y: Tensor) -> Tensor:
        """The action kernel's values at two sets of actions."""
        return (x[:, None] == y).all(2).double() if self.action_kernel is None else self.action_kernel.gram(x, y)
