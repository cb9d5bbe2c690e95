"""Off-policy evaluation: a policy's expected return from logged data, with a bootstrap interval."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Data, Policy, Transitions, action_probabilities
from torchvfa.inputs import as_states, check_callable, check_count, check_memory, check_number
from torchvfa.methods.base import Method
from torchvfa.methods.iteration.segments import deal, segments
from torchvfa.methods.linear.least_squares import LeastSquaresMethod
from torchvfa.methods.linear.table import FeatureTable

_MOST_GROUPS = 256
_FEWEST_GROUPS = 32
_GROUP_ROOM = 2**26
_DRAWS_AT_ONCE = 16


@dataclass(frozen=True)
class Estimate:
    """An expected discounted return, the interval from ``low`` to ``high``, and each resample's value."""

    value: float
    low: float
    high: float
    resamples: Tensor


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
    """Fit ``method`` to ``policy``, and average its values over the start states.

    The interval is a percentile bootstrap over trajectories. It covers sampling error, not a poor choice of features.

    Args:
        method: Any that evaluates a policy. A V method needs data with ``action_probability``. Least-squares methods
            resample their sums, and the others are refitted for each resample.
        data: Transitions, or a re-iterable of them.
        policy: Maps ``(n, d)`` states to action indices or probabilities.
        start_states: ``(m, d)``. By default the first state of each of the data's episodes, resampled along with it.
        confidence: The share of the resamples that the interval holds.
        resamples, seed: How many to draw, and from which seed.
    """
    if not isinstance(method, Method):
        raise TypeError(f"method must be a torchvfa method, such as LSTD, got {type(method).__name__}.")
    confidence, resamples = (
        check_number("confidence", confidence, 0, 1, strict=True),
        check_count("resamples", resamples),
    )
    generator = torch.Generator().manual_seed(check_count("seed", seed, 0))
    with method._all_or_nothing():
        rows = _by_episode(method._batches(data).whole())
        first = _first_rows(rows) if start_states is None else None
        size = rows.state.shape[1]
        starts = rows.state[first] if start_states is None else as_states("start_states", start_states, size)
        starts = starts.reshape(-1, size).to(method.device)
        _check_coverage(rows, check_callable("policy", policy), starts)
        segment = segments(rows)
        if not segment.any():
            raise ValueError("A bootstrap needs at least two rows of data, got one.")
        method.fit(rows, policy)
    chances = action_probabilities(policy, starts, method.n_actions) if method.n_actions else 1

    def start_values(fitted: Method) -> Tensor:
        return (fitted(starts).view(len(starts), -1) * chances).sum(1)

    twin = copy.deepcopy(method, {id(part): part for part in (getattr(method, "features", None), method.model)})
    resampler = _summed if isinstance(twin, LeastSquaresMethod) and not getattr(twin, "doubled", False) else _refitted
    group, refits = resampler(twin, rows, policy, segment, generator)
    groups, values = int(group.max()) + 1, []
    draws = (torch.randint(groups, (groups,), generator=generator, device="cpu") for _ in range(resamples))
    for counts in refits(draw.bincount(minlength=groups).to(method.device) for draw in draws):
        shares = counts[group[first]] if first is not None and len(first) >= groups else torch.ones_like(starts[:, 0])
        values.append(start_values(twin) @ shares.double() / shares.sum())
    samples = torch.stack(values)
    low, high = samples.quantile(samples.new_tensor([1 - confidence, 1 + confidence]) / 2).tolist()
    return Estimate(float(start_values(method).mean()), low, high, samples)


# Each row's group, and a function that takes counts of the groups and yields each once the method is fitted to it.
Resampler = tuple[Tensor, Callable[[Iterator[Tensor]], Iterator[Tensor]]]


def _refitted(method: Any, data: Transitions, policy: Policy, segment: Tensor, _: torch.Generator) -> Resampler:
    if getattr(method, "doubled", False):
        raise ValueError("A bootstrap over trajectories would split doubled samples. Use LSTD.")

    def refits(draws: Iterator[Tensor]) -> Iterator[Tensor]:
        for counts in draws:
            copies = [data[counts[segment] > layer] for layer in range(int(counts.max()))]
            method.fit(Transitions.cat(copies, renumber=False), policy)  # copies share an id, and so a hold-out
            yield counts

    return segment, refits


def _summed(method: Any, data: Transitions, policy: Policy, segment: Tensor, generator: torch.Generator) -> Resampler:
    """Random groups of trajectories stand in for single ones, so that memory stays bounded."""
    size = sum(total.numel() for total in method._totals())
    groups = min(int(segment.max()) + 1, _MOST_GROUPS, max(_GROUP_ROOM // size, _FEWEST_GROUPS))
    check_memory("The bootstrap", (groups + 2 * _DRAWS_AT_ONCE) * size, "Use fewer features.", device=method.device)
    group, sums = deal(segment, groups, generator), data.reward.new_empty(groups, size)
    for i in range(groups):
        method._accumulate(FeatureTable(method._phi, [data[group == i]]), policy)
        sums[i] = torch.cat([total.flatten() for total in method._totals()])

    def refits(draws: Iterator[Tensor]) -> Iterator[Tensor]:
        totals = method._totals()
        while batch := list(itertools.islice(draws, _DRAWS_AT_ONCE)):
            for counts, resampled in zip(batch, torch.stack(batch).double() @ sums, strict=True):
                for total, part in zip(totals, resampled.split([total.numel() for total in totals]), strict=True):
                    total.copy_(part.view_as(total))
                method._set_weights(method._solve().view(-1, len(method.weights)).T)
                yield counts

    return group, refits


def _by_episode(data: Transitions) -> Transitions:
    return data if data.episode is None else data[data.episode.argsort(stable=True)]


def _first_rows(data: Transitions) -> Tensor:
    if data.episode is None:
        raise ValueError("data has no episode column, so its start states are unknown. Pass start_states.")
    begins = data.episode.diff(prepend=data.episode[:1] - 1) != 0
    if not (begins | data.continues.roll(1)).all():
        raise ValueError(
            "The rows of an episode do not follow on from each other, so its start is unknown. Pass start_states."
        )
    return begins.nonzero()[:, 0]


def _check_coverage(data: Transitions, policy: Policy, starts: Tensor) -> None:
    if not len(starts):
        raise ValueError("start_states must hold at least one state, got none.")
    if data.action is None or data.spaces.n_actions is None:
        raise ValueError("Evaluating a policy needs data with an action column.")
    states = torch.cat([starts.to(data.state), data.next_state[~data.terminated]])
    wanted = (
        action_probabilities(policy, states, data.spaces.n_actions).any(0).index_fill(0, data.action.unique(), False)
    )
    if wanted.any():
        raise ValueError(
            f"policy takes action {int(wanted.nonzero()[0])}, and the data never do. They cannot value it."
        )
