"""Off-policy evaluation: a policy's expected return from logged data, and its gain over the logging policy."""

import copy
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Data, Policy
from torchvfa.inputs import check_callable, check_count, check_number
from torchvfa.methods.base import Method
from torchvfa.methods.linear.base import LinearMethod
from torchvfa.methods.offline.base import CautiousMethod
from torchvfa.methods.offline.estimate import Estimate
from torchvfa.methods.offline.judge import Judge


@torch.no_grad()
def estimate_return(
    method: Method,
    data: Data,
    policy: Policy,
    *,
    start_states: Any = None,
    confidence: float = 0.95,
    resamples: int = 200,
    seed: int = 0,
) -> Estimate:
    """A policy's expected discounted return from the start states, the logged policy's, and intervals.

    Args:
        method: `AdaptiveQ` or `TabularQ` supplies only ``gamma``: features are grown to fit, and the policy of such an
            agent is cross-fitted if it learned from ``data``. Any other method is fitted to ``policy``, and the
            interval is a percentile bootstrap over trajectories, which does not cover a poor choice of features. A V
            method needs data with ``action_probability``.
        data: Transitions, or a re-iterable of them.
        policy: Maps ``(n, d)`` states to action indices or probabilities.
        start_states: ``(m, d)``. By default the first state of each of the data's episodes, resampled along with it.
        confidence: How often an interval should hold the truth.
        resamples, seed: How many to draw, and from which seed.

    Raises:
        CannotEstimateError: If the logs lack the policy's actions, or seldom go where it does.
    """
    if not isinstance(method, Method):
        raise TypeError(f"method must be a torchvfa method, such as AdaptiveQ(), got {type(method).__name__}.")
    confidence = check_number("confidence", confidence, 0, 1, strict=True)
    resamples = check_count("resamples", resamples)
    check_callable("policy", policy)
    with method.transaction():
        if method.spaces is None and (spaces := getattr(policy, "spaces", None)):
            method.bind(spaces)  # so that the logs' columns and labels are numbered as the policy numbers them
        rows = method.checked_batches(data).whole()
        judge = Judge(rows, start_states, gamma=method.gamma, seed=check_count("seed", seed, 0))
        if isinstance(method, CautiousMethod):
            return judge.estimate(policy, confidence=confidence, resamples=resamples)
        judge.check_support(policy)
        method.fit(judge.data, policy)
    return _bootstrap(method, judge, policy, confidence, resamples)


def _bootstrap(method: Method, judge: Judge, policy: Policy, confidence: float, resamples: int) -> Estimate:
    """A percentile bootstrap. Least-squares methods resample their sums, and others are refitted for each sample."""
    starts, first, generator = judge.starts, judge.first, torch.Generator().manual_seed(judge.seed)
    probs = judge.start_probs(policy, starts) if method.n_actions else 1

    def start_values(fitted: Method) -> Tensor:
        return (fitted(starts).view(len(starts), -1) * probs).sum(1)

    shared = [method.model, method.features] if isinstance(method, LinearMethod) else [method.model]
    twin = copy.deepcopy(method, {id(part): part for part in shared})
    group, refits = twin.prepare(judge.data).resampler(policy, judge.segment, generator)
    groups, logged, values, gains = int(group.max()) + 1, judge.logged(group), [], []
    draws = (torch.randint(groups, (groups,), generator=generator, device="cpu") for _ in range(resamples))
    for counts in refits(draw.bincount(minlength=groups).to(method.device) for draw in draws):
        shares = counts[group[first]] if first is not None and len(first) >= groups else torch.ones_like(starts[:, 0])
        values.append(start_values(twin) @ shares.double() / shares.sum())
        gains.append(values[-1] - logged.value - logged.influence @ (counts - 1).double())
    samples = torch.stack(values)
    levels = samples.new_tensor([1 - confidence, 1 + confidence]) / 2
    low, high = samples.quantile(levels).tolist()
    gain_low, gain_high = torch.stack(gains).quantile(levels).tolist()
    value = float(start_values(method).mean())
    return Estimate(value, low, high, samples, logged.value, gain_low, gain_high).within(judge.bounds)
