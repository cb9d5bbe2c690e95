"""The matrix A and vector b of the least-squares methods, accumulated a chunk of transitions at a time."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from torchvfa.functional import eligibility_traces
from torchvfa.inputs import check_memory
from torchvfa.methods.core.backup import Backup
from torchvfa.methods.core.feature_table import Chunk, FeatureTable, Target
from torchvfa.methods.core.scales import FeatureScales
from torchvfa.serialization import FittedModule


class Moments(FittedModule):
    """A = Σ z·(φ − γφ′)ᵀ/n and b = Σ z·r/n, where z is a transition's eligibility trace, or φ at λ = 0.

    With several outputs (actions), weight ``a·k + j`` belongs to feature j of output a, and a transition adds only to
    the blocks of the actions that it involves. Call `reset`, then `add` each chunk in order.

    Attributes:
        sums: n·A, as ``(outputs, k, outputs, k)`` blocks.
        targets: n·b, as ``(outputs, k)``.
        ends: Σr and Σ(1 − γ), with γ = 0 at terminations. Their ratio is `level`.
        scales: The sizes of the features, and the count n.
        trace: The last transition's trace, kept because its trajectory may continue in the next chunk.
        onward: The decay of that trace, for each action that may come next.
        awaited: The state and episode with which that trajectory would continue.
    """

    sums: Tensor
    targets: Tensor
    ends: Tensor
    trace: Tensor
    onward: Tensor
    awaited: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.scales = FeatureScales()
        self.register_fitted("sums", "targets", "ends", "trace", "onward", "awaited")

    @classmethod
    def of(
        cls,
        table: FeatureTable,
        target: Target,
        *,
        gamma: float,
        lam: float = 0.0,
        n_actions: int | None,
        gaps: Tensor | None = None,
    ) -> Self:
        """The moments of TD(λ) on a whole table. ``target`` and ``gaps`` are as for `Chunk.backup`."""
        moments = cls().to(table.device)
        moments.reset(table.k, n_actions or 1)
        for chunk in table:
            moments.add(chunk, chunk.backup(target, gamma=gamma, lam=lam, n_actions=n_actions, gaps=gaps), lam)
        table.communicator.add_up(moments.totals())
        return moments

    def reset(self, k: int, outputs: int = 1) -> None:
        """Start from no transitions, with ``k`` features for each output."""
        check_memory(
            f"A least-squares system of {k * outputs:,} weights",
            3 * (k * outputs) ** 2,
            "Use fewer features, or a method that does not form the matrix, such as LARSTD, OMPTD or TDC.",
            device=self.sums.device,
        )
        self.sums, self.targets = self.sums.new_zeros(outputs, k, outputs, k), self.sums.new_zeros(outputs, k)
        self.ends = self.sums.new_zeros(2)
        self.scales.reset(k, outputs)
        self.forget_trace()

    def forget_trace(self) -> None:
        """Treat the next transition as the start of a trajectory."""
        self.trace = self.onward = self.awaited = self.sums.new_empty(0)

    @property
    def matrix(self) -> Tensor:
        """A, ``(outputs·k, outputs·k)``."""
        return self.sums.view(self.targets.numel(), -1) / self.scales.count

    @property
    def vector(self) -> Tensor:
        """b, ``(outputs·k,)``."""
        return self.targets.view(-1) / self.scales.count

    @property
    def level(self) -> float:
        """The constant value whose mean TD error is zero, or 0 if there is none."""
        reward, ends = self.ends.tolist() or (0.0, 0.0)
        return reward / ends if ends else 0.0

    def anchor(self) -> Tensor:
        """``(k,)`` weights that give about `level` at every state. The default ridge pulls towards them.

        Pulling towards zero would make unvisited states look best wherever rewards are negative, and adding a constant
        to the rewards could then change the policy.
        """
        return self.scales.flat_weights() * self.level

    def add(self, chunk: Chunk, backup: Backup, lam: float = 0.0) -> None:
        """Add a chunk, whose ``backup`` was made with the same ``lam``. A trajectory may continue in the next call."""
        self.count(chunk, backup)
        if lam == 0:
            left = scale_rows(chunk.phi, backup.ratio)
            for action, rows in groups(backup.action, len(self.sums)):
                self.add_block(action, take(left, rows), chunk, backup, rows)
            return
        traces = []
        for action, trace in enumerate(self._traces(chunk, backup)):
            self.add_block(action, trace, chunk, backup)
            traces.append(trace[-1].clone())
        last = chunk.data[-1:]
        self.trace, self.awaited = torch.stack(traces), last.tail()
        self.onward = lam * backup.discount[-1] * ~last.truncated * backup.next_probs[-1]

    def count(self, chunk: Chunk, backup: Backup) -> None:
        """Add a chunk to `scales` and `ends`, but not to A and b."""
        self.scales.add(chunk.phi, backup.action)
        if len(self.ends):
            self.ends += torch.stack([chunk.data.reward, 1 - backup.discount]).sum(1)

    def add_block(self, output: int, left: Tensor, chunk: Chunk, backup: Backup, rows: Tensor | None = None) -> None:
        """Add leftᵀ(Φ − γΦ′) and leftᵀr to one output's equations, over the transitions at ``rows``, or all of them."""
        self.targets[output] += left.t() @ take(chunk.data.reward, rows)
        own, ahead = (take(weights, rows) for weights in backup.coefficients())
        for other in (own + ahead).any(0).nonzero()[:, 0].tolist():
            touched = where(own[:, other] + ahead[:, other])
            source = touched if rows is None else take(rows, touched)
            right = differences(chunk, take(own[:, other], touched), take(ahead[:, other], touched), source)
            add_product(self.sums[output, :, other], take(left, touched), right)

    def totals(self) -> list[Tensor]:
        """The tensors that are sums over trajectories, which can be added up across ranks or resampled."""
        return [self.sums, self.targets, self.ends, *self.scales.buffers()]

    def _traces(self, chunk: Chunk, backup: Backup) -> Iterator[Tensor]:
        """Each output's ``(m, k)`` traces, zₜ = ρₜ·(carryₜ₋₁·zₜ₋₁ + φₜ)."""
        data, phi = chunk.data, chunk.phi.to_dense()
        goes_on = data.resumes(self.awaited)
        for action in range(len(self.sums)):
            entering = phi * (backup.ratio * (backup.action == action))[:, None]
            if goes_on:
                entering[0] += backup.ratio[0] * self.onward[backup.action[0]] * self.trace[action]
            yield eligibility_traces(entering, backup.carry * backup.ratio.roll(-1))


def add_switches(sums: Tensor, chunk: Chunk, old: Tensor, new: Tensor, gamma: float) -> None:
    """Update `Moments.sums`, at λ = 0, for a change in the actions at the successors from ``old`` to ``new``."""
    assert chunk.data.action is not None
    rows, outputs = ((old != new) & ~chunk.data.terminated).nonzero()[:, 0], len(sums)
    kinds, order = ((chunk.data.action[rows] * outputs + old[rows]) * outputs + new[rows]).sort(stable=True)
    kinds, counts = kinds.unique_consecutive(return_counts=True)
    for kind, part in zip(kinds.tolist(), rows[order].split(counts.tolist()), strict=False):
        product = sums.new_zeros(sums.shape[1], sums.shape[1])
        add_product(product, take(chunk.phi, part), take(chunk.next_phi, part))
        sums[kind // outputs**2, :, kind // outputs % outputs].add_(product, alpha=gamma)
        sums[kind // outputs**2, :, kind % outputs].sub_(product, alpha=gamma)


def action_sums(chunk: Chunk, targets: Tensor, n_actions: int | None) -> Tensor:
    """Φᵀy over each output's own transitions, ``(outputs, k)``, for ``(m,)`` targets y."""
    by_action = targets[None]
    if n_actions and chunk.data.action is not None:
        by_action = targets.new_zeros(n_actions, len(targets)).scatter_(0, chunk.data.action[None], by_action)
    return (chunk.phi.t() @ by_action.T).T if chunk.phi.is_sparse else by_action @ chunk.phi


def differences(chunk: Chunk, own: Tensor, ahead: Tensor, rows: Tensor | None = None) -> Tensor:
    """own·φ − ahead·φ′ at ``rows``, or at all rows."""
    if not own.any():
        return scale_rows(take(chunk.next_phi, rows), -ahead)
    phi, next_phi = scale_rows(take(chunk.phi, rows), own), take(chunk.next_phi, rows)
    if phi.is_sparse:
        return phi - scale_rows(next_phi, ahead)
    return torch.addcmul(phi, ahead[:, None], next_phi, value=-1)


def groups(action: Tensor, outputs: int) -> Iterator[tuple[int, Tensor | None]]:
    """Each output with the indices of the transitions that train it. None stands for all of them."""
    return ((output, where(action == output)) for output in range(outputs))


def where(weights: Tensor) -> Tensor | None:
    """The indices of the non-zero entries, or None if that is all of them."""
    return None if weights.all() else weights.nonzero()[:, 0]


def take(values: Tensor, rows: Tensor | None) -> Tensor:
    """Rows of a dense or sparse tensor. None stands for all, and copies nothing."""
    return values if rows is None else values.index_select(0, rows)


def scale_rows(matrix: Tensor, weights: Tensor) -> Tensor:
    """A dense or sparse matrix with each row times its weight."""
    return matrix if (weights == 1).all() else matrix * weights[:, None]


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += leftᵀ·right, for dense or sparse factors."""
    if not right.is_sparse:
        total.addmm_(left.t(), right)
    elif not left.is_sparse:
        total += (right.t() @ left).T
    else:
        total.index_put_(*_outer_products(left.coalesce(), right.coalesce()), accumulate=True)


def _outer_products(left: Tensor, right: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The positions and values of the terms of leftᵀ·right, for two coalesced sparse matrices."""
    (left_row, left_column), (right_row, right_column) = left.indices(), right.indices()
    counts = right_row.bincount(minlength=len(right))
    partners = counts[left_row]
    first = torch.repeat_interleave(partners)
    offsets = counts.cumsum(0)[left_row] - partners.cumsum(0)
    second = torch.arange(len(first), device=first.device) + offsets[first]
    return (left_column[first], right_column[second]), left.values()[first] * right.values()[second]
