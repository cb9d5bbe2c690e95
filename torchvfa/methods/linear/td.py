"""True online TD(λ) and SARSA(λ) on fixed features."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces, Transitions
from torchvfa.inputs import check_number
from torchvfa.methods.base import Diagnostics, Model, check_converging
from torchvfa.methods.linear.base import LinearMethod
from torchvfa.methods.targets import Backup, root_mean_square
from torchvfa.nn.features import Features


class TD(LinearMethod):
    """True online TD(λ) (van Seijen & Sutton, 2014), in one pass over the rows in their order.

    A trajectory that one ``update`` leaves unfinished keeps its trace if the next goes on with it.

    Args:
        features, gamma, n_actions, model: As for `LinearMethod`.
        lam: The trace parameter λ, in [0, 1].
        step_size: α. By default it is 0.2 over the largest ‖φ‖² so far.
    """

    trace: Tensor
    tail_state: Tensor  # the last row's successor, ...
    tail: Tensor  # ... its values before the last step, and the carry into each action there
    largest_norm: Tensor

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.0,
        step_size: float | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, n_actions=n_actions, model=model)
        self.lam = check_number("lam", lam, 0, 1)
        self.step_size = None if step_size is None else check_number("step_size", step_size, 0, strict=True)
        self.register_fitted("trace", "tail_state", "tail", "largest_norm")

    def _reset(self) -> None:
        self.weights = self.trace = self.tail_state = self.tail = self.largest_norm = self.weights.new_empty(0)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        return super()._fit(batches, self._target_policy(policy))

    def _target_policy(self, policy: Policy | None) -> Policy | None:
        return policy if self.controls else self._evaluated_policy(policy)

    def _backup(self, data: Transitions, policy: Policy | None) -> Backup:
        return Backup.of(data, self._target_policy(policy), gamma=self.gamma, lam=self.lam, n_actions=self.n_actions)

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        backup, outputs = self._backup(data, policy), self.n_actions or 1
        k = self._phi(data.state[:1]).shape[1]
        memory = data.reward.new_zeros(2, outputs, k)
        weights, trace = memory
        if len(self.weights):
            weights.copy_(self.weights.reshape(k, outputs).T)
        old_values, carry = [0.0] * outputs, 0.0
        if len(self.tail) and torch.equal(self.tail_state, data.state[0].double()):
            trace.copy_(self.trace)
            old_values, carry = self.tail[0].tolist(), float(self.tail[1, backup.action[0]])

        errors, both, weight_rows, trace_rows = [], memory.view(-1, k).T, weights.unbind(), trace.unbind()
        columns = (data.reward, backup.action, backup.discount, backup.ratio, backup.next_weights, backup.carry)
        rows = zip(self._rows(data, k), *(column.tolist() for column in columns), strict=True)
        for (pair, phi, step_size), reward, action, discount, ratio, next_weights, next_carry in rows:
            now, after = (pair @ both).tolist()
            value, overlap, next_values = now[action], now[outputs + action], after[:outputs]
            expected = sum(map(float.__mul__, next_weights, next_values)) if any(next_weights) else max(next_values)
            error, drift, step = reward + discount * expected - value, value - old_values[action], step_size * ratio
            trace.mul_(ratio * carry)
            trace_rows[action].add_(phi, alpha=step * (1 - ratio * carry * overlap))
            weights.add_(trace, alpha=error + drift)
            weight_rows[action].add_(phi, alpha=-step * drift)
            old_values, carry = next_values, next_carry
            errors.append(error)

        check_converging(self, weights, "Lower step_size, or use LSTD or TDC, which are stable off-policy.")
        self._set_weights(weights.T)
        goes_on = self.lam * backup.discount[-1] * ~data.truncated[-1]
        onward = backup.next_weights[-1] if backup.next_weights[-1].any() else torch.ones_like(backup.next_weights[-1])
        self.tail = torch.stack([onward.new_tensor(old_values), goes_on * onward])
        self.trace, self.tail_state = trace.clone(), data.next_state[-1].double().clone()
        return {"value/bellman_error": root_mean_square(weights.new_tensor(errors)), "basis/n_active": k}

    def _rows(self, data: Transitions, k: int) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Each row's φ and φ′ stacked, its φ alone, and its step size."""
        size = max(2**18 // k, 1)
        for state, next_state in zip(data.state.split(size), data.next_state.split(size), strict=True):
            phi = self._phi(state).to_dense()
            norms = torch.cat([self.largest_norm, phi.square().sum(1)]).cummax(0).values[-len(phi) :]
            self.largest_norm = norms[-1:].clone()
            steps = [self.step_size or (0.2 / norm if norm else 0.0) for norm in norms.tolist()]
            pairs = torch.stack([phi, self._phi(next_state).to_dense()], 1)
            yield from zip(pairs.unbind(), phi.unbind(), steps, strict=True)


class SARSA(TD):
    """True online SARSA(λ): `TD` on Q, bootstrapping from the action that the data took next.

    Where the data has no next action, as at a time limit, the greedy one stands in. Given a policy, it is
    expected SARSA.

    Args:
        features, gamma, lam, step_size: As for `TD`.
        n_actions: By default, inferred from the data.
    """

    controls = True

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.9,
        step_size: float | None = None,
        n_actions: int | None = None,
    ) -> None:
        super().__init__(features, gamma=gamma, lam=lam, step_size=step_size, n_actions=n_actions)

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def _backup(self, data: Transitions, policy: Policy | None) -> Backup:
        if policy is not None:
            return super()._backup(data, policy)
        assert data.action is not None and self.n_actions is not None
        chosen = torch.nn.functional.one_hot(data.action.roll(-1), self.n_actions).double()
        return Backup.toward(data, chosen * data.continues[:, None], gamma=self.gamma, lam=self.lam)  # zeros: greedy
