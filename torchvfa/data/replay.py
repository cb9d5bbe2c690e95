"""The replay buffer."""

import math

import torch
from torch import Tensor

from torchvfa.data.spaces import Spaces
from torchvfa.data.transitions import Transitions
from torchvfa.serialization import FittedModule

_DTYPES = {
    "state": torch.float64,
    "reward": torch.float64,
    "next_state": torch.float64,
    "terminated": torch.bool,
    "truncated": torch.bool,
    "action": torch.int64,
    "action_vector": torch.float64,
    "action_mask": torch.bool,
    "next_action_mask": torch.bool,
}
_STRETCH = 100  # transitions: much longer than an eligibility trace, so that few traces are cut


class ReplayBuffer(FittedModule):
    """A replay buffer that keeps transitions in order, as module buffers, so that they are saved with the method.

    A column that the data lack is an empty tensor.
    """

    def __init__(self) -> None:
        super().__init__()
        for name, dtype in _DTYPES.items():
            self.register_fitted(name, dtype=dtype)

    def __len__(self) -> int:
        return len(self.get_buffer("reward"))

    def read(self, spaces: Spaces) -> Transitions:
        """The transitions, without copying them."""
        return Transitions.unchecked({name: column for name, column in self.named_buffers() if len(column)}, spaces)

    def joined(self, data: Transitions) -> Transitions:
        """The transitions, followed by those of ``data``."""
        columns = {name: column.to(_DTYPES[name]) for name, column in data.columns().items() if name in _DTYPES}
        if data.episode is not None:  # ids are not kept, so mark where they change
            columns["truncated"] = data.truncated | (data.episode.diff(append=data.episode[-1:]) != 0)
        new = Transitions.unchecked(columns, data.spaces)
        return Transitions.cat([self.read(data.spaces), new]) if len(self) else new

    def add(self, data: Transitions, *, limit: int, generator: torch.Generator, keep: float = 1.0) -> None:
        """Append a fraction ``keep`` of ``data``, and drop random runs of transitions to stay within ``limit``."""
        rows = self.joined(_thinned(data, math.ceil(keep * len(data)), generator))
        self.write(_thinned(rows, limit, generator))

    def write(self, data: Transitions | None) -> None:
        """Replace the contents with a subset of what `joined` returned, or clear them if ``data`` is None."""
        columns = {} if data is None else data.columns()
        for name in _DTYPES:
            setattr(self, name, columns[name].clone() if name in columns else self.get_buffer(name).new_empty(0))


def random_stretches(n: int, size: int, generator: torch.Generator, length: int = _STRETCH) -> Tensor:
    """The sorted indices of ``size`` of ``n`` transitions, drawn without replacement in runs of ``length``."""
    order = torch.randperm(math.ceil(n / length), generator=generator)
    rows = (order[:, None] * length + torch.arange(length)).flatten()
    return rows[rows < n][:size].sort().values


def _thinned(data: Transitions, size: int, generator: torch.Generator) -> Transitions:
    return data if len(data) <= size else data[random_stretches(len(data), size, generator)]
