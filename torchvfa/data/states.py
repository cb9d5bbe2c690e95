"""Statistics of ``(n, d)`` states: their robust scale, their outliers, and their duplicates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_TAIL = 20  # one value in this many, at each end, may be an outlier
_SUSPECT = 4.0  # in standard deviations. Outliers that supply most of the variance lie further out than this
_QUANTILE_ROWS = 1024  # enough to place the 5% quantile within 1.5 percentiles


class Scaling(NamedTuple):
    """The robust centre and spread of each state variable, with which methods standardise states.

    These are the mean and the standard deviation after clipping values to the `fences`. Clipping changes nothing on
    well-behaved data, and keeps an outlier or a heavy tail from setting the scale.

    Attributes:
        center, spread: ``(d,)``. A constant variable has its value as the centre, and a spread of 1.
        varies: ``(d,)``, true for the variables that are not constant.
    """

    center: Tensor
    spread: Tensor
    varies: Tensor

    @classmethod
    def of(cls, state: Tensor) -> "Scaling":
        """The scaling of a sample of states."""
        low, high = state.aminmax(dim=0)
        varies = low < high
        center, spread = state.mean(0), state.std(0, correction=0)
        ordinary = ((high - center).maximum(center - low) <= _SUSPECT * spread) & spread.isfinite()
        if (suspect := varies & ~ordinary).any():
            values = state[:, suspect]
            values = values.clamp(*fences(values))
            center[suspect], spread[suspect] = values.mean(0), values.std(0, correction=0)
        return cls(center.where(varies, low), spread.where(varies, 1), varies)

    def standardize(self, state: Tensor) -> Tensor:
        """(state − center) / spread."""
        return (state - self.center) / self.spread


def fences(state: Tensor) -> tuple[Tensor, Tensor]:
    """The ``(d,)`` limits beyond which a value is an outlier: the range of the middle 90%, widened threefold.

    For normal data that is 4.9 standard deviations. Ties with the median do not count towards the 90%, so a flag or
    a variable that is mostly zero is judged by its other values. With too few of those, the limits are infinite.
    """
    sample = quantile_sample(state)
    median = sample.median(0).values
    differs = sample != median
    others, count = sample.where(differs, math.inf).sort(0).values, differs.sum(0, keepdim=True)
    low = others.gather(0, count // _TAIL)[0].minimum(median)
    high = others.gather(0, (count - 1 - count // _TAIL).clamp_min(0))[0].maximum(median)
    reach = (high - low).where(count[0] >= _TAIL, math.inf)
    return low - reach, high + reach


def is_outlier(state: Tensor) -> Tensor:
    """``(n,)``: whether any variable of each state lies outside the `fences`."""
    return (state != state.clamp(*fences(state))).any(1)


def usual_range(state: Tensor) -> Tensor:
    """``(2, d)``: the least and greatest values of each variable that lie within the `fences`."""
    inside = state == state.clamp(*fences(state))
    return torch.stack([state.where(inside, math.inf).amin(0), state.where(inside, -math.inf).amax(0)])


def quantile_sample(state: Tensor) -> Tensor:
    """A deterministic subsample of the states that is large enough to estimate quantiles."""
    if len(state) <= _QUANTILE_ROWS:
        return state
    return state[torch.randint(len(state), (_QUANTILE_ROWS,), generator=torch.Generator().manual_seed(0), device="cpu")]


def inverse_spreads(state: Tensor) -> Tensor:
    """``(d,)``: the reciprocal of each variable's spread, and zero for a constant variable."""
    scaling = Scaling.of(state)
    return scaling.varies / scaling.spread


def row_hashes(state: Tensor) -> Tensor:
    """A 64-bit hash of each row. Sorting these is a hundred times as fast as ``unique(dim=0)``."""
    odd = torch.empty(state.shape[1], dtype=torch.int64, device="cpu").random_(
        generator=torch.Generator().manual_seed(0)
    )
    bits = (state.double() + 0.0).contiguous().view(torch.int64)  # adding zero makes −0 into 0
    bits = (bits ^ (bits >> 32)) * (odd | 1).to(state.device)
    return (bits ^ (bits >> 29)).sum(1)


def distinct_rows(state: Tensor) -> tuple[Tensor, Tensor]:
    """The index of each distinct state's first occurrence, in order, and each row's position in that list."""
    hashes, group = row_hashes(state).unique(return_inverse=True)
    rows = torch.arange(len(state), device=state.device)
    first, order = torch.zeros_like(hashes).scatter_reduce_(0, group, rows, "amin", include_self=False).sort()
    return first, order.argsort()[group]


def find_rows(state: Tensor, table: Tensor) -> Tensor:
    """The index of the first row of ``table`` that equals each state, or −1 where none does."""
    first, number = distinct_rows(torch.cat([table, state]))
    found = first[number[len(table) :]]
    return found.where(found < len(table), -1)


def stack_states(state: Tensor, next_state: Tensor, continues: Tensor, needed: Tensor) -> tuple[Tensor, Tensor]:
    """Stack states and next states without repeats, so that a function of states is evaluated once for both.

    Returns:
        The states, followed by the next states that do not start the following transition; and the index of each next
        state in that stack. A next state that is not ``needed`` is left out, and gets the index of its own state.
    """
    rows, extra = torch.arange(len(state), device=state.device), needed & ~continues
    return torch.cat([state, next_state[extra]]), torch.where(extra, len(state) - 1 + extra.cumsum(0), rows + continues)
