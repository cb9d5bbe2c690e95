"""The base class of the online linear methods: traces across batches, step sizes, sparse features and divergence."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces, Transitions
from torchvfa.functional import effective_horizon, greedy_actions, state_values, taken
from torchvfa.inputs import as_matrix, check_count, check_number
from torchvfa.linalg import root_mean_square
from torchvfa.methods.core import Backup, Diagnostics, DivergenceError
from torchvfa.methods.core.coverage import find_gaps
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.methods.core.feature_table import FeatureTable
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.scales import FeatureScales
from torchvfa.methods.linear import LSTD, LinearMethod
from torchvfa.nn.features import Features

MAX_SOLVED_WEIGHTS = 4000  # with more, a direct solve takes far longer than a pass over the data

_OWN_PLAY = 0.75  # the share of greedy actions that marks the method's own play: ε-greedy has it up to ε = 0.25
_BLOCK_ENTRIES = 2**17  # 1 MB of features, which stay in the processor's cache
_SPARSE_BLOCK_ROWS = 128  # so few transitions activate only a small share of sparse features
_STEP_SHARE = 0.2  # of the step that would fit one transition exactly: fast, and still stable with long traces
_DIVERGED = 100  # times the largest value that the rewards and the initial weights allow: far beyond any transient


class Step(NamedTuple):
    """One transition as plain numbers, because a tensor operation on each would cost more than the step itself.

    Attributes:
        pair: φ and φ′, stacked.
        maximizes: Whether to bootstrap from the best action that ``next_probs`` allows, under the weights at that step.
        action, next_probs, discount, ratio, carry: As in `Backup`.
    """

    pair: Tensor
    phi: Tensor
    step_size: float
    reward: float
    maximizes: bool
    action: int
    next_probs: list[float]
    discount: float
    ratio: float
    carry: float


@dataclass(frozen=True)
class _History:
    """Statistics of all the updates so far, for the step size, the test for divergence, and untried actions."""

    square_norm: float = 0.0  # the largest ρ‖φ‖²
    reward: float = 0.0  # the largest |r|
    first_norm: float = 0.0  # the norm of the initial weights
    steps: int = 0
    followed: int = 0  # the transitions whose action was greedy in the weights from before their update


class OnlineMethod(LinearMethod, abstract=True):
    """A linear method whose ``update`` takes a step for each transition, in order. A subclass implements `_sweep`.

    If one ``update`` continues the trajectory on which the previous one ended, the eligibility trace carries over.

    Args:
        features, gamma, n_actions, model: As for `LinearMethod`.
        lam: The trace parameter λ, in [0, 1].
        step_size: α. By default it is 0.2 divided by the largest ρ‖φ‖² so far, where ρ is the importance ratio.
        passes: The number of passes that ``fit`` makes over the data. By default it solves directly for the point that
            the steps converge to, which is LSTD's. With more than 4,000 weights it makes one pass, and warns.
        initial_weights: ``(k,)``, or ``(k, n_actions)`` for Q. By default, zeros.
    """

    remedy = "Lower step_size, or use TDC or LSTD, which also converge off-policy."
    n_vectors = 2

    traces: Tensor  # (n_vectors − 1, outputs, k): the trace, then any other vectors besides the weights
    awaited: Tensor  # the state and episode with which the last trajectory would continue
    awaited_values: Tensor  # that state's values before the last step
    onward: Tensor  # the trace's decay, for each action that may be taken there

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.0,
        step_size: float | None = None,
        passes: int | None = None,
        initial_weights: Any = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model)
        self.lam = check_number("lam", lam, 0, 1)
        self.step_size = None if step_size is None else check_number("step_size", step_size, 0, strict=True)
        self.passes = None if passes is None else check_count("passes", passes)
        self.initial_weights = None
        if initial_weights is not None:
            self.initial_weights = as_matrix("initial_weights", initial_weights, dtype=torch.float64).detach().clone()
        self.register_fitted("traces", "awaited", "awaited_values", "onward")
        self._reset()

    @property
    def exploring_policy(self) -> Policy:
        """The policy that is greedy in φ·w even for untried actions. Under costs it therefore explores those."""
        if not len(self.gaps):
            return self.policy
        optimist = copy.copy(self)
        vars(optimist).update(_buffers=self._buffers | {"gaps": self.gaps[:0]})
        return optimist.policy

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"history": dict(vars(self._history))}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._history = _History(**state["history"])

    def _sweep(
        self, vectors: Tensor, steps: Iterator[Step], old_values: list[float], carry: float
    ) -> tuple[list[float], list[float]]:
        """Take the steps, in place, on ``(n_vectors, outputs, k)`` vectors: the weights, the trace and any others.

        Returns:
            Each transition's value, and the last successor's values before the last step.
        """
        raise NotImplementedError

    def _step_size_decay(self, steps_before: Tensor, k: int) -> Tensor | float:
        """The factor on the default step size after so many steps, with ``k`` features."""
        return 1.0

    def _reset(self) -> None:
        super()._reset()
        self.traces = self.awaited = self.awaited_values = self.onward = self.weights.new_empty(0)
        self._history, self.scales = _History(), FeatureScales().to(self.device)
        if self.initial_weights is not None:
            given = self.initial_weights.to(self.weights, copy=True)
            if given.shape[1] not in (1, self.n_actions or (given.shape[1] if self.controls else 1)):
                raise ValueError(f"initial_weights must have one column, or one for each action, got {given.shape[1]}.")
            self.weights = given.expand(-1, self.n_actions).contiguous() if self.n_actions else given.squeeze(1)

    def _build(self, spaces: Spaces) -> None:
        if self.initial_weights is not None and self.controls:  # the number of actions may only now be known
            self._reset()

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        policy, passes = self.target_policy(policy), self._passes()
        k = self._phi(next(iter(batches)).state[:1]).shape[1]
        self._reset()
        if not passes and k * (self.n_actions or 1) <= MAX_SOLVED_WEIGHTS:
            limit = LSTD(self._phi, gamma=self.gamma, lam=self.lam, n_actions=self.n_actions).to(self.device)
            diagnostics = self._solve(limit, batches, policy)
            self._adopt(limit)
            self.scales = limit.moments.scales
            return diagnostics
        diagnostics = [self._update(batch, policy) for _ in range(passes or 1) for batch in batches][-1]
        return diagnostics if passes else diagnostics | {CONVERGED: 0.0, "solver/passes": 1}

    def _passes(self) -> int | None:
        """The number of passes that the options ask of ``fit``, or None to solve for the limit of the steps."""
        return self.passes

    def _solve(self, limit: LSTD, batches: Batches, policy: Policy | None) -> Diagnostics:
        """Fit ``limit`` to the point that the steps converge to."""
        return limit.fit(batches, policy)

    def _track_coverage(self, table: FeatureTable) -> None:
        """Count where each action was tried, and rank untried ones last, unless the data are the method's own play.

        A method that acts explores by preferring untried actions (optimistic initial values). Fixed logs never follow
        that preference, so there it would last for ever.
        """
        if not len(self.weights):
            self.scales.reset(table.k, self.n_actions or 1)
        if len(self.scales.by_action) < 2:  # V, or initial weights, which count as trained
            return
        weights, followed = self._weight_matrix(table.k), self._history.followed
        for chunk in table:
            self.scales.add(chunk.phi, chunk.data.action)
            assert chunk.data.action is not None
            followed += int((greedy_actions(chunk.phi @ weights, chunk.data.action_mask) == chunk.data.action).sum())
        self._history = replace(self._history, followed=followed)
        own_play = followed >= _OWN_PLAY * float(self.scales.count)
        self.gaps = weights.new_empty(0) if own_play else find_gaps(self.scales)

    def _backup(self, data: Transitions, table: FeatureTable, policy: Policy | None) -> Backup:
        return Backup.of(data, self.target_policy(policy), gamma=self.gamma, lam=self.lam, n_actions=self.n_actions)

    def _maximizes(self, data: Transitions, policy: Policy | None) -> Tensor:
        """Each transition's `Step.maximizes`."""
        return torch.zeros_like(data.terminated)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        table = FeatureTable(self._phi, [data])
        if len(self.weights) not in (0, table.k):
            raise ValueError(
                f"initial_weights must have {table.k} rows, one for each feature, got {len(self.weights)}."
            )
        self._track_coverage(table)
        backup, maximizes = self._backup(data, table, policy), self._maximizes(data, policy)
        vectors, old_values, carry = self._resume(data, backup, table.k)
        self._history = replace(self._history, reward=max(self._history.reward, float(data.reward.abs().max())))
        rows = slice(0, 0)
        for phi, next_phi, columns in _blocks(table, vectors):
            rows = slice(rows.stop, rows.stop + len(phi))
            part, block = vectors if columns is None else vectors.index_select(2, columns), backup[rows]
            with torch.inference_mode():
                steps = self._steps(phi, next_phi, data.reward[rows], maximizes[rows], block, table.k)
                values, old_values = self._sweep(part, steps, old_values, carry)
            if columns is not None:
                part[1].masked_fill_(part[1].abs() < 1e-18 * part[1].abs().max(), 0)  # keeps the trace sparse
                vectors.index_copy_(2, columns, part)
            self._check_bounded(torch.cat([part.new_tensor(values), part[0] @ phi[-1]]))
            carry = float(block.carry[-1])
        self._set_weights(vectors[0].T.clone())
        self.traces, self.awaited, self.awaited_values = (
            vectors[1:].clone(),
            data.tail(),
            vectors.new_tensor(old_values),
        )
        onward = backup.next_probs[-1].sign() if maximizes[-1] else backup.next_probs[-1]
        self.onward = self.lam * backup.discount[-1] * ~data.truncated[-1] * onward
        error = _bellman_error(phi @ part[0].T, next_phi @ part[0].T, data.reward[rows], maximizes[rows], block)
        return {"value/bellman_error": error, "basis/n_active": table.k}

    def _resume(self, data: Transitions, backup: Backup, k: int) -> tuple[Tensor, list[float], float]:
        """The vectors to update, and the values and trace decay that carry over from the previous batch."""
        outputs = self.n_actions or 1
        vectors = data.reward.new_zeros(self.n_vectors, outputs, k)
        vectors[0] = self._weight_matrix(k).T
        if not len(self.traces):
            self._history = replace(self._history, first_norm=float(vectors[0].norm(dim=1).max()))
            return vectors, [0.0] * outputs, 0.0
        vectors[1:] = self.traces
        carry = float(self.onward[backup.action[0]]) if data.resumes(self.awaited) else 0.0
        return vectors, self.awaited_values.tolist(), carry

    def _steps(
        self, phi: Tensor, next_phi: Tensor, reward: Tensor, maximizes: Tensor, backup: Backup, k: int
    ) -> Iterator[Step]:
        history = self._history
        norms = (
            (torch.linalg.vecdot(phi, phi) * backup.ratio.clamp_min(1)).cummax(0).values.clamp_min(history.square_norm)
        )
        self._history = replace(history, square_norm=float(norms[-1]), steps=history.steps + len(phi))
        decay = self._step_size_decay(history.steps + torch.arange(len(phi), dtype=phi.dtype, device=phi.device), k)
        sizes = (_STEP_SHARE * decay / norms).nan_to_num(posinf=0)
        sizes = sizes if self.step_size is None else torch.full_like(norms, self.step_size)
        numbers = [column.tolist() for column in (sizes, reward, maximizes, *vars(backup).values())]
        fields = zip(torch.stack([phi, next_phi], 1).unbind(), phi.unbind(), *numbers, strict=True)
        return map(partial(tuple.__new__, Step), fields)  # `Step._make` would add a tenth to the time of a step

    def _check_bounded(self, values: Tensor) -> None:
        history = self._history
        explained = history.reward * effective_horizon(self.gamma, history.steps)
        explained += history.first_norm * history.square_norm**0.5
        if not values.abs().max() <= _DIVERGED * explained:
            raise DivergenceError(
                f"{type(self).__name__} diverged within {history.steps:,} steps: its values passed {_DIVERGED} "
                f"times the {explained:.3g} that its rewards and initial weights can account for. {self.remedy}"
            )


def _bellman_error(q: Tensor, next_q: Tensor, reward: Tensor, maximizes: Tensor, backup: Backup) -> float:
    """The root mean square TD error of a block of transitions, from their ``(m, outputs)`` values."""
    best, mean = state_values(next_q, mask=backup.next_probs > 0), state_values(next_q, probs=backup.next_probs)
    return root_mean_square(reward + backup.discount * best.where(maximizes, mean) - taken(q, backup.action))


def _blocks(table: FeatureTable, vectors: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Dense φ and φ′ for a block of transitions at a time.

    Of sparse features it keeps only the columns that the block or the trace touches, and yields their indices third.
    """
    for chunk in table:
        if not chunk.phi.is_sparse:
            size = min(max(_BLOCK_ENTRIES // table.k, 1), 1024)
            yield from ((*pair, None) for pair in zip(chunk.phi.split(size), chunk.next_phi.split(size), strict=True))
            continue
        both = torch.stack([chunk.phi, chunk.next_phi], 1).coalesce()
        block = both.indices()[0] // _SPARSE_BLOCK_ROWS
        counts = block.bincount(minlength=-(-len(both) // _SPARSE_BLOCK_ROWS)).tolist()
        traced = vectors[1].any(0).nonzero()[:, 0]
        pieces = zip(both.indices().split(counts, 1), both.values().split(counts), strict=True)
        for number, ((row, side, column), values) in enumerate(pieces):
            columns, place = torch.cat([column, traced]).unique(return_inverse=True)
            columns = columns if len(columns) else columns.new_zeros(1)
            first = number * _SPARSE_BLOCK_ROWS
            dense = values.new_zeros(2, min(len(both) - first, _SPARSE_BLOCK_ROWS), len(columns))
            dense[side, row - first, place[: len(column)]] = values
            yield dense[0], dense[1], columns
            traced = columns[vectors[1].index_select(1, columns).any(0)]
