"""Transitions that a method keeps, in buffers so that they are saved with it."""

import math

import torch

from torchvfa.data import Spaces, Transitions
from torchvfa.parts import FittedModule

_DTYPES = {
    "state": torch.float64,
    "action": torch.int64,
    "reward": torch.float64,
    "next_state": torch.float64,
    "terminated": torch.bool,
    "truncated": torch.bool,
}
_STRETCH = 100


class Memory(FittedModule):
    """Rows of experience with actions, in their order."""

    def __init__(self) -> None:
        super().__init__()
        for name, dtype in _DTYPES.items():
            self.register_fitted(name, dtype=dtype)

    def __len__(self) -> int:
        return len(self.get_buffer("reward"))

    def read(self, spaces: Spaces) -> Transitions:
        """The rows, without copying them."""
        return Transitions._trusted({name: self.get_buffer(name) for name in _DTYPES}, spaces)

    def joined(self, data: Transitions) -> Transitions:
        """The rows, followed by those of ``data``."""
        columns = {name: getattr(data, name).to(dtype) for name, dtype in _DTYPES.items()}
        if data.episode is not None:  # ids are not kept, so mark where they change
            columns["truncated"] = data.truncated | (data.episode.diff(append=data.episode[-1:]) != 0)
        return Transitions._trusted(
            {name: torch.cat([self.get_buffer(name), columns[name]]) for name in _DTYPES}, data.spaces
        )

    def add(self, data: Transitions, *, limit: int, generator: torch.Generator, keep: float = 1.0) -> None:
        """Append a share ``keep`` of ``data``, and stay within ``limit`` rows. What goes is random stretches."""
        rows = self.joined(_thinned(data, math.ceil(keep * len(data)), generator))
        self.write(_thinned(rows, limit, generator))

    def write(self, data: Transitions | None) -> None:
        """Replace the rows by some of those from `joined`, or by none."""
        for name in _DTYPES:
            setattr(self, name, self.get_buffer(name).new_empty(0) if data is None else getattr(data, name).clone())


def _thinned(data: Transitions, size: int, generator: torch.Generator) -> Transitions:
    if len(data) <= size:
        return data
    order = torch.randperm(math.ceil(len(data) / _STRETCH), generator=generator)
    rows = (order[:, None] * _STRETCH + torch.arange(_STRETCH)).flatten()
    return data[rows[rows < len(data)][:size].sort().values]
