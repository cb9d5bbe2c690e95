"""TD errors, λ-returns and eligibility traces. Time runs along the first axis.

A per-step ``discount`` is γ, and zero where the episode terminated. A per-step ``trace`` is λ, and zero where the
trajectory does not go on in the next row.
"""

import torch
from torch import Tensor


def td_errors(value: Tensor, *, reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """δₜ = rₜ + γₜ·V(sₜ₊₁) − V(sₜ), from four ``(n,)`` tensors."""
    _check_same_shape(value=value, reward=reward, discount=discount, next_value=next_value)
    return torch.addcmul(reward - value, discount, next_value)


def lambda_returns(*, reward: Tensor, discount: Tensor, next_value: Tensor, trace: Tensor) -> Tensor:
    """Gₜ = rₜ + γₜ·((1 − λₜ)·V(sₜ₊₁) + λₜ·Gₜ₊₁), from four ``(n,)`` tensors. The last row bootstraps in full."""
    _check_same_shape(reward=reward, discount=discount, next_value=next_value, trace=trace)
    carry = discount * trace
    carry[-1:] = 0
    return discounted_sums(torch.addcmul(reward, discount - carry, next_value), carry)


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
