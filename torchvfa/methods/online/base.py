"""What the step-by-step methods share: traces that outlive a batch, step sizes, sparse features and divergence."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces, Transitions
from torchvfa.inputs import as_matrix, check_number
from torchvfa.methods.base import Diagnostics, DivergenceError, Model
from torchvfa.methods.linear.base import LinearMethod
from torchvfa.methods.linear.table import FeatureTable
from torchvfa.methods.targets import Backup
from torchvfa.nn.features import Features

# φ and φ′ stacked, φ alone, the step size, the reward, and then the row's entries of a `Backup`
Row = tuple[Tensor, Tensor, float, float, int, list[float], float, float, float]

_BLOCK_ENTRIES = 2**17
_SPARSE_BLOCK_ROWS = 128
_STEP_SHARE = 0.2
_DIVERGED = 100  # times the largest value that the rewards and the first weights can account for


class OnlineMethod(LinearMethod):
    """A linear method whose ``update`` steps through the rows in their order. A subclass writes `_sweep`.

    A trajectory that one ``update`` leaves unfinished keeps its trace if the next goes on with it.

    Args:
        features, gamma, n_actions, model: As for `LinearMethod`.
        lam: The trace parameter λ, in [0, 1].
        step_size: α. By default it is 0.2/(ρ‖φ‖²), for the largest product of importance ratio and norm so far.
        initial_weights: ``(k,)``, or ``(k, n_actions)`` for Q. By default, zeros.
    """

    remedy = "Lower step_size, or use TDC or LSTD, which also converge off-policy."
    n_vectors = 2

    memory: Tensor  # (n_vectors − 1, outputs, k): the trace, then whatever else the method keeps beside its weights
    tail_state: Tensor  # the last row's successor, ...
    tail: Tensor  # ... its values before the last step, and the carry into each action there
    extremes: Tensor  # the largest ρ‖φ‖² and |reward| so far, the norm of the first weights, and the number of rows

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.0,
        step_size: float | None = None,
        initial_weights: Any = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model)
        self.lam = check_number("lam", lam, 0, 1)
        self.step_size = None if step_size is None else check_number("step_size", step_size, 0, strict=True)
        self.initial_weights = None
        if initial_weights is not None:
            self.initial_weights = as_matrix("initial_weights", initial_weights, dtype=torch.float64).detach().clone()
        self.register_fitted("memory", "tail_state", "tail", "extremes")
        self._reset()

    def _sweep(
        self, vectors: Tensor, rows: Iterator[Row], old_values: list[float], carry: float
    ) -> tuple[list[tuple[float, float]], list[float]]:
        """Step ``(n_vectors, outputs, k)`` weights, trace and others in place.

        Returns:
            Each row's value and TD error, and the last successor's values before the last step.
        """
        raise NotImplementedError

    def _cooling(self, rows_before: Tensor, k: int) -> Tensor | float:
        """What the default step size is multiplied by, after so many rows, with ``k`` features."""
        return 1.0

    def _reset(self) -> None:
        self.weights = self.memory = self.tail_state = self.tail = self.extremes = self.weights.new_empty(0)
        if self.initial_weights is not None:
            given = self.initial_weights.to(self.weights, copy=True)
            if given.shape[1] not in (1, self.n_actions or (given.shape[1] if self.controls else 1)):
                raise ValueError(f"initial_weights must have one column, or one an action, got {given.shape[1]}.")
            self.weights = given.expand(-1, self.n_actions).contiguous() if self.n_actions else given.squeeze(1)

    def _build(self, spaces: Spaces) -> None:
        if self.initial_weights is not None and self.controls:  # the number of actions may only now be known
            self._reset()

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        return super()._fit(batches, self._target_policy(policy))

    def _target_policy(self, policy: Policy | None) -> Policy | None:
        return policy if self.controls else self._evaluated_policy(policy)

    def _backup(self, data: Transitions, policy: Policy | None) -> Backup:
        return Backup.of(data, self._target_policy(policy), gamma=self.gamma, lam=self.lam, n_actions=self.n_actions)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        backup, table = self._backup(data, policy), FeatureTable(self._phi, [data], room=0)
        vectors, old_values, carry = self._resume(data, backup, table.k)
        self.extremes[1], squares, done = self.extremes[1].maximum(data.reward.abs().max()), 0.0, 0
        for phi, next_phi, columns in _blocks(table, vectors):
            rows, done = slice(done, done + len(phi)), done + len(phi)
            part = vectors if columns is None else vectors.index_select(2, columns)
            with torch.inference_mode():
                block = self._rows(phi, next_phi, data, backup, rows, table.k)
                steps, old_values = self._sweep(part, block, old_values, carry)
            if columns is not None:
                part[1].masked_fill_(part[1].abs() < 1e-18 * part[1].abs().max(), 0)  # keeps the trace sparse
                vectors.index_copy_(2, columns, part)
            values, errors = part.new_tensor(steps).T
            self._check_bounded(torch.cat([values, part[0] @ phi[-1]]), len(phi))
            squares, carry = squares + float(errors @ errors), float(backup.carry[done - 1])
        self._set_weights(vectors[0].T.clone())
        goes_on = self.lam * backup.discount[-1] * ~data.truncated[-1]
        onward = backup.next_weights[-1] if backup.next_weights[-1].any() else torch.ones_like(backup.next_weights[-1])
        self.tail = torch.stack([onward.new_tensor(old_values), goes_on * onward])
        self.memory, self.tail_state = vectors[1:].clone(), data.next_state[-1].double().clone()
        return {"value/bellman_error": (squares / len(data)) ** 0.5, "basis/n_active": table.k}

    def _resume(self, data: Transitions, backup: Backup, k: int) -> tuple[Tensor, list[float], float]:
        """The vectors to step, and the values and carry that the previous batch hands to this one."""
        outputs = self.n_actions or 1
        vectors = data.reward.new_zeros(self.n_vectors, outputs, k)
        if len(self.weights):
            if len(self.weights) != k:
                raise ValueError(f"initial_weights must have {k} rows, one a feature, got {len(self.weights)}.")
            vectors[0] = self.weights.reshape(k, outputs).T
        if not len(self.memory):
            self.extremes = vectors.new_tensor([0, 0, float(vectors[0].norm(dim=1).max()), 0])
            return vectors, [0.0] * outputs, 0.0
        vectors[1:] = self.memory
        goes_on = torch.equal(self.tail_state, data.state[0].double())
        return vectors, self.tail[0].tolist(), float(self.tail[1, backup.action[0]]) if goes_on else 0.0

    def _rows(
        self, phi: Tensor, next_phi: Tensor, data: Transitions, backup: Backup, rows: slice, k: int
    ) -> Iterator[Row]:
        norms = (torch.linalg.vecdot(phi, phi) * backup.ratio[rows].clamp_min(1)).cummax(0).values
        norms = norms.maximum(self.extremes[0])
        self.extremes[0] = norms[-1]
        cooling = self._cooling(self.extremes[3] + torch.arange(len(phi), device=phi.device), k)
        steps = (_STEP_SHARE * cooling / norms).nan_to_num(posinf=0)
        steps = steps if self.step_size is None else torch.full_like(norms, self.step_size)
        columns = (data.reward, backup.action, backup.next_weights, backup.discount, backup.ratio, backup.carry)
        numbers = [steps.tolist(), *(column[rows].tolist() for column in columns)]
        return zip(torch.stack([phi, next_phi], 1).unbind(), phi.unbind(), *numbers, strict=True)

    def _check_bounded(self, values: Tensor, rows: int) -> None:
        self.extremes[3] += rows
        square_norm, reward, first_norm, seen = self.extremes.tolist()
        explained = reward / max(1 - self.gamma, 1 / seen) + first_norm * square_norm**0.5
        if not values.abs().max() <= _DIVERGED * explained:
            raise DivergenceError(
                f"{type(self).__name__} diverged within {seen:,.0f} steps: its values passed {_DIVERGED} times the "
                f"{explained:.3g} that its rewards and first weights can account for. {self.remedy}"
            )


def _blocks(table: FeatureTable, vectors: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Dense φ and φ′ for some rows at a time.

    Sparse features keep only the columns that those rows or the trace touch, which come third.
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
