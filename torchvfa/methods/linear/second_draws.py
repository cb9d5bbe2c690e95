"""Double sampling without a simulator: each transition borrows a second successor from its nearest neighbours.

The squared TD error includes the variance of V(s′), so minimising it flattens the values. The product of the errors of
two independent draws does not. BRM then solves Zᵀ(r − Xw) = 0, with X = Φ − γΦ′ and Z = Φ − βγΦ″, where Φ″ holds the
borrowed successors' features. For any β, the true values solve this if the features can represent them.

β is the reliability of the borrowed successors. At 1 the solution is the least Bellman residual, and at 0 it is LSTD's
(the hybrid of Johns, Petrik & Mahadevan, 2009). Giving noisy ones their full weight can double the value error.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.data.sampling import spread_rows
from torchvfa.data.states import inverse_spreads, row_hashes
from torchvfa.methods.core import Backup

_NEIGHBOURHOOD = 32  # transitions, in two halves: enough to average the noise down, and few enough to stay local
_REPEATS = 16  # a state that is left this often needs no neighbours
# The slope from which borrowed draws hold more signal than noise, and get their full weight. With β just below 1,
# off-policy equations can be nearly singular.
_RELIABLE = 0.5
_CODE_BITS = 48  # leaves room in an int64 for the action
_PROBES = 32  # states at which the dynamics are tested for noise: enough to estimate a share to about a tenth
_MOST_COORDINATES = 16  # with more state variables, no neighbours are close enough for that test
_NOISE = 0.1  # as a share of a step's length. The one-sample bias grows with its square, so below this it is about 1%
_EXCUSED = 0.25  # the share of the probes that may look noisy in a deterministic task, because of walls and goals


@dataclass(frozen=True)
class SecondDraws:
    """Transitions in groups, each of which borrows the mean successor of one group, its donor.

    Attributes:
        group: ``(n,)``, each transition's group.
        donor: ``(groups,)``. The repeats of one state are their own donor. Any other neighbourhood is split into two
            interleaved groups, and each is the other's donor.
        share: ``(n,)``, each transition's weight in its group's mean.
        reliability: β, by which that mean is multiplied.
    """

    group: Tensor
    donor: Tensor
    share: Tensor
    reliability: float = 1.0

    @classmethod
    def of(cls, data: Transitions, backup: Backup) -> Self | None:
        """The second draws of ``data``, or None if it is deterministic or has too few transitions to borrow from."""
        if len(data) < _NEIGHBOURHOOD or _is_deterministic(data, backup):
            return None
        codes = backup.action << _CODE_BITS | _z_order(data.state)
        codes, place, repeats = codes.unique(return_inverse=True, return_counts=True)
        stretch, alone = (repeats.cumsum(0) - repeats) // _NEIGHBOURHOOD, repeats >= _REPEATS
        action = codes >> _CODE_BITS
        begins = alone | alone.roll(1) | (stretch != stretch.roll(1)) | (action != action.roll(1))
        halves = 2 * begins.cumsum(0) + torch.arange(len(codes), device=codes.device) % 2
        group, numbers = halves[place], torch.arange(int(halves.max() | 1) + 1, device=codes.device)
        mass = backup.ratio.new_zeros(len(numbers)).index_add_(0, group, backup.ratio)
        donor = (numbers ^ 1).where(mass[numbers ^ 1] > 0, numbers)
        draws = cls(group, donor, (backup.ratio / mass[group]).nan_to_num())
        return replace(draws, reliability=_reliability(draws, data, backup.ratio))

    def sums(self, values: Tensor, weights: Tensor) -> Tensor:
        """Each group's sum of the rows of dense or sparse ``(n, m)`` values, times their ``(n,)`` weights."""
        rows = weights.nonzero()[:, 0]
        index, shape = torch.stack([self.group[rows], rows]), (len(self.donor), len(weights))
        return torch.sparse.mm(torch.sparse_coo_tensor(index, weights[rows], shape, check_invariants=False), values)

    def borrow(self, values: Tensor) -> Tensor:
        """For each transition, β times its donor's mean of ``(n, m)`` values."""
        return self.sums(values, self.reliability * self.share)[self.donor[self.group]]

    def lend(self, values: Tensor) -> Tensor:
        """The transpose of `borrow`."""
        borrowed = values.new_zeros(len(self.donor), values.shape[1]).index_add_(0, self.donor[self.group], values)
        return borrowed[self.group] * (self.reliability * self.share[:, None])


def _reliability(draws: SecondDraws, data: Transitions, weights: Tensor) -> float:
    """β, from the slope of the regression of each transition's own change of state on the borrowed one."""
    state, live = data.state.double(), (~data.terminated).double()[:, None]
    unit = inverse_spreads(state)
    own = (data.next_state - state) * live * unit
    borrowed = (draws.borrow(data.next_state * live) - state * draws.borrow(live)) * unit
    slope = (weights @ (own * borrowed)).sum() / (weights @ borrowed.square()).sum()
    return float((slope / _RELIABLE).nan_to_num(1).clamp(0, 1))


def _z_order(state: Tensor) -> Tensor:
    """``(n,)`` Morton codes, which are close for close states: the interleaved bits of each state variable's rank."""
    columns = state.T[:_CODE_BITS].contiguous()
    (d, n), device = columns.shape, state.device
    bits = min(_CODE_BITS // d, n.bit_length())
    ranks = (torch.searchsorted(columns.sort().values, columns) << bits) // n
    levels, bit = torch.arange(1 << bits, device=device), torch.arange(bits, device=device)
    spread = ((levels[:, None] >> bit & 1) << d * bit).sum(1)
    return (spread[ranks] << torch.arange(d, device=device)[:, None]).sum(0)


def _is_deterministic(data: Transitions, backup: Backup) -> bool:
    """Whether, near most states, the successor is a linear function of the state, and termination is certain."""
    (n, d), state = data.state.shape, data.state.double()
    if d > _MOST_COORDINATES:
        return False
    unit, probes = inverse_spreads(state), spread_rows(n, _PROBES, state.device)
    state, step = (state - state[0]) * unit, (data.next_state - state) * unit * ~data.terminated[:, None]
    distances = torch.cdist(state[probes], state) + 1e9 * (backup.action[probes, None] != backup.action)
    near = distances.topk(min(2 * d + 8, n), largest=False).indices
    offsets, steps = (part[near] - part[near].mean(1, keepdim=True) for part in (state, step))
    gram = offsets.mT @ offsets
    gram.diagonal(0, 1, 2).mul_(1 + 1e-9).add_(1e-18)
    slopes = torch.cholesky_solve(offsets.mT @ steps, torch.linalg.cholesky_ex(gram).L)
    residuals, lengths = (part.square().mean(1).sqrt() for part in (steps - offsets @ slopes, step[near]))
    noisy = (residuals > _NOISE * lengths + 1e-6).any(1)  # 1e-6 allows for float32 rounding
    mixed = data.terminated[near].any(1) & ~data.terminated[near].all(1)
    return bool((noisy | mixed).double().mean() <= _EXCUSED) and _repeats_agree(data, backup)


def _repeats_agree(data: Transitions, backup: Backup) -> bool:
    """Whether each state that repeats has one outcome. This finds noise that is too rare for the probes."""
    start = torch.column_stack([data.state, backup.action])
    outcome = torch.column_stack([start, data.next_state * ~data.terminated[:, None], data.terminated])
    return len(row_hashes(start).unique()) == len(row_hashes(outcome).unique())
