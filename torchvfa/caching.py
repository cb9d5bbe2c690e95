"""A cache that notices when the tensors behind it are edited."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """A value that is computed from some tensors, and recomputed when the contents of any of them change.

    It compares contents, because torch's version counters miss edits through ``.data`` or NumPy. A copied or
    pickled cache starts empty.
    """

    def __init__(self) -> None:
        self._layout: list[Any] | None = None
        self._views: list[np.ndarray] | None = None
        self._contents: list[bytes] = []
        self._value: Value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def get(self, tensors: Sequence[Tensor], compute: Callable[[], Value]) -> Value:
        """The cached value, or ``compute()`` if ``tensors`` have changed since the last call."""
        # What is computed in inference mode cannot take part in autograd afterwards.
        layout = [torch.is_inference_mode_enabled(), *[(tensor.data_ptr(), tensor.shape) for tensor in tensors]]
        moved = layout != self._layout
        views = [tensor.numpy(force=True) for tensor in tensors] if moved or self._views is None else self._views
        contents = [view.tobytes() for view in views]
        if moved or contents != self._contents:
            self._value, self._layout, self._contents = compute(), layout, contents
            self._views = views if all(tensor.is_cpu for tensor in tensors) else None  # on a GPU they are copies
        return self._value
