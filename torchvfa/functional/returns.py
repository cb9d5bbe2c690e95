"""TD errors, λ-returns and eligibility traces. Time runs along the first axis.

``discount`` is γ for each transition, and zero where the episode terminated. ``trace`` is λ for each transition, and
zero where the next one does not continue its trajectory. ``next_q`` and ``next_probs`` are ``(n, n_actions)``: the
values and the target policy at each successor. ``bounds`` clips the successors' values.
"""

import math

import torch
from torch import Tensor

from torchvfa.functional.actions import state_values, taken
from torchvfa.functional.bounds import Bounds


def td_errors(value: Tensor, *, reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """δₜ = rₜ + γₜ·V(sₜ₊₁) − V(sₜ), from four ``(n,)`` tensors."""
    _check_same_shape(value=value, reward=reward, discount=discount, next_value=next_value)
    return torch.addcmul(reward - value, discount, next_value)


def lambda_returns(
    *, reward: Tensor, discount: Tensor, next_value: Tensor, trace: Tensor, next_taken: Tensor | None = None
) -> Tensor:
    """Gₜ = rₜ + γₜ·(V(sₜ₊₁) + λₜ·(Gₜ₊₁ − Qₜ₊₁)), from ``(n,)`` tensors. The last transition bootstraps in full.

    Qₜ₊₁ is ``next_taken``, the value of the action that was taken next. By default it is V(sₜ₊₁), as in TD(λ).
    """
    next_taken = next_value if next_taken is None else next_taken
    _check_same_shape(reward=reward, discount=discount, next_value=next_value, trace=trace, next_taken=next_taken)
    carry = discount * trace
    carry[-1:] = 0
    return discounted_sums(torch.addcmul(reward, discount, next_value).addcmul_(carry, next_taken, value=-1), carry)


def watkins_q_lambda(
    next_q: Tensor,
    *,
    action: Tensor,
    reward: Tensor,
    discount: Tensor,
    trace: Tensor,
    next_mask: Tensor | None = None,
    bounds: Bounds | None = None,
) -> Tensor:
    """The ``(n,)`` targets of Q(λ) (Watkins, 1989): λ-returns whose trace is cut at each action that is not greedy."""
    next_value = state_values(next_q, mask=next_mask)
    trace = trace * (taken(next_q, action.roll(-1)) == next_value)
    next_value = next_value if bounds is None else next_value.clamp(*bounds)
    return lambda_returns(reward=reward, discount=discount, next_value=next_value, trace=trace)


def tree_backup(
    next_q: Tensor,
    *,
    next_probs: Tensor,
    action: Tensor,
    reward: Tensor,
    discount: Tensor,
    trace: Tensor,
    bounds: Bounds | None = None,
) -> Tensor:
    """The ``(n,)`` targets of tree backup (Precup, Sutton & Singh, 2000), whose trace is λ·π(aₜ₊₁ | sₜ₊₁)."""
    next_q, next_action = next_q if bounds is None else next_q.clamp(*bounds), action.roll(-1)
    return lambda_returns(
        reward=reward,
        discount=discount,
        next_value=state_values(next_q, probs=next_probs),
        trace=trace * taken(next_probs, next_action),
        next_taken=taken(next_q, next_action),
    )


def retrace(
    next_q: Tensor,
    *,
    next_probs: Tensor,
    action: Tensor,
    action_probability: Tensor,
    reward: Tensor,
    discount: Tensor,
    trace: Tensor,
    bounds: Bounds | None = None,
) -> Tensor:
    """The ``(n,)`` targets of Retrace (Munos et al., 2016), whose trace is λ·min(1, π/μ) at the next action.

    ``action_probability`` is μ(aₜ | sₜ). Since min(1, π/μ) = π/max(π, μ), this is `tree_backup` with longer traces.
    """
    trace = trace / taken(next_probs, action.roll(-1)).maximum(action_probability.roll(-1))
    return tree_backup(
        next_q, next_probs=next_probs, action=action, reward=reward, discount=discount, trace=trace, bounds=bounds
    )


def advantage_learning(
    targets: Tensor,
    q: Tensor,
    *,
    action: Tensor,
    gap: float,
    limit: float = math.inf,
    mask: Tensor | None = None,
    bounds: Bounds | None = None,
) -> Tensor:
    """``(n,)`` targets minus min(gap·(V(sₜ) − Q(sₜ, aₜ)), limit), from ``(n, n_actions)`` values at the states.

    The fixed point has the same V and greedy policy. Its action gaps are 1/(1 − gap) times as wide, so that errors
    change the greedy action less often (Bellemare et al., 2016), but wider by no more than ``limit``.
    """
    value = state_values(q, mask=mask)
    value = value if bounds is None else value.clamp(*bounds)  # or an overestimated action and its rival drift apart
    return targets - (gap * (value - taken(q, action))).clamp(0, limit)


def undo_advantage_learning(q: Tensor, value: Tensor, *, gap: float, limit: Tensor | float = math.inf) -> Tensor:
    """The ordinary action values behind ``q`` from `advantage_learning`, given the state values, which broadcast."""
    return q + (gap * (value - q)).clamp_max(limit)


def discounted_sums(values: Tensor, carry: Tensor) -> Tensor:
    """yₜ = valuesₜ + carryₜ·yₜ₊₁ for ``(n, ...)`` values and an ``(n,)`` carry, in log n passes."""
    if carry.shape != values.shape[:1]:
        raise ValueError(f"carry must have shape ({len(values)},), got {tuple(carry.shape)}.")
    sums, carry = values.clone(), carry.reshape(-1, *[1] * (values.ndim - 1))[:-1]
    negligible, shift = torch.finfo(values.dtype).eps ** 2, 1
    # After each pass a row holds the sum of the next `shift` values, and `carry` the weight of the one after.
    while len(carry) and carry.abs().max() > negligible:
        sums = torch.cat([torch.addcmul(sums[:-shift], carry, sums[shift:]), sums[-shift:]])
        carry, shift = carry[:-shift] * carry[shift:], 2 * shift
    return sums


def eligibility_traces(features: Tensor, carry: Tensor) -> Tensor:
    """zₜ₊₁ = carryₜ·zₜ + φₜ₊₁ for ``(n, k)`` features and an ``(n,)`` carry, which is γₜ·λₜ."""
    return discounted_sums(features.flip(0), carry.roll(1).flip(0)).flip(0)


def _check_same_shape(**tensors: Tensor) -> None:
    (first, expected), *others = ((name, tuple(tensor.shape)) for name, tensor in tensors.items())
    for name, shape in others:
        if shape != expected:
            raise ValueError(f"{name} must have shape {expected}, like {first}, got {shape}.")
