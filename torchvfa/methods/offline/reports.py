"""The report on a policy: its return and gain, how often it departs from the logs, and which columns it uses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchvfa.data import Data, Transitions
from torchvfa.data.names import source_columns
from torchvfa.data.sampling import shuffled, spread_rows
from torchvfa.methods.base import Method
from torchvfa.methods.offline.base import CautiousMethod
from torchvfa.methods.offline.estimate import CannotEstimateError, Estimate
from torchvfa.methods.offline.judge import Judge, first_rows

_MAX_ROWS = 1_000_000  # read from a stream: ten times what an estimate uses
_SAMPLE = 4000  # states: enough to estimate a share to within two percentage points
_MIN_EPISODES = 10  # the starts of fewer say little about where the policy will be used
_NAMED_COLUMNS = 8


@dataclass(frozen=True)
class Report:
    """What logs say about a policy. ``print`` shows it as text.

    Attributes:
        estimate: Its return and gain, or None if the logs cannot tell.
        basis: The discount and the start states of the returns, or else why the logs cannot tell.
        departures: The share of the logged steps at which it takes another action.
        importance: Permutation importance: the share of the policy's actions that change when a column is shuffled.
    """

    estimate: Estimate | None
    basis: str
    departures: float
    importance: dict[str, float]

    def __str__(self) -> str:
        ranked = sorted(self.importance.items(), key=lambda item: -item[1])
        columns = ", ".join(f"{name} {share:.0%}" for name, share in ranked[:_NAMED_COLUMNS])
        lines = self._returns() | {
            "Departures": f"it takes another action at {self.departures:.0%} of the logged steps",
            "Columns": f"{columns}{', …' * (len(ranked) > _NAMED_COLUMNS)} (actions that change when each is shuffled)",
        }
        return "\n".join(f"{f'{label}:':15}{text}" for label, text in lines.items())

    def _returns(self) -> dict[str, str]:
        if (found := self.estimate) is None:
            return {"Return": f"cannot tell. {self.basis}"}
        verdict = "better" if found.gain_low > 0 else "worse" if found.gain_high < 0 else "no clear difference"
        gain, low, high = (round(number, 9) + 0.0 for number in (found.gain, found.gain_low, found.gain_high))
        return {
            "Logged return": f"{found.logged:.4g}, {self.basis}",
            "Policy return": f"{found.value:.4g} (95% interval {found.low:.4g} to {found.high:.4g})",
            "Gain": f"{gain:+.3g} (95% interval {low:+.3g} to {high:+.3g}): {verdict}",
        }


@torch.no_grad()
def report(method: Method, data: Data, *, learned: bool = False, seed: int = 0) -> Report:
    """Evaluate a method's policy from logs.

    Args:
        method: Any fitted method that can act.
        data: Transitions, or a re-iterable of them, of which it reads about a million.
        learned: Whether the method learned from these logs, so that it must be cross-fitted. `AdaptiveQ` and
            `TabularQ` know that themselves.
        seed: For the features, the folds and the shuffles.
    """
    method.bound_spaces  # noqa: B018  (raises if it has not learned)
    rows = _leading_rows(method, data)
    sample = rows[spread_rows(len(rows), _SAMPLE, method.device)]
    actions = method.policy(sample.state, sample.action_mask)
    departures = _changed(actions, sample.action if actions.ndim == 1 else sample.action_vector, sample)
    importance = _importance(method, sample, actions, torch.Generator().manual_seed(seed))
    by_episode = _has_starts(rows)
    try:
        if actions.ndim > 1:
            raise CannotEstimateError("Its actions are continuous, so no logged action matches them.")
        judge = Judge(rows, None if by_episode else sample.state, gamma=method.gamma, seed=seed)
        unaware = learned and not isinstance(method, CautiousMethod)
        estimate = judge.cross_fitted(method) if unaware else judge.estimate(method.policy)
    except CannotEstimateError as error:
        return Report(None, str(error), departures, importance)
    starts = "the start of an episode" if by_episode else "a logged state at random"
    return Report(estimate, f"discounted by {method.gamma:g} a step, from {starts}", departures, importance)


def _leading_rows(method: Method, data: Data) -> Transitions:
    parts: list[Transitions] = []
    for batch in method.checked_batches(data):
        parts.append(batch)
        if sum(map(len, parts)) >= _MAX_ROWS:
            break
    return parts[0] if len(parts) == 1 else Transitions.cat(parts)


def _has_starts(data: Transitions) -> bool:
    try:
        return data.episode is not None and len(first_rows(data[data.episode.argsort(stable=True)])) >= _MIN_EPISODES
    except ValueError:
        return False


def _importance(method: Method, data: Transitions, actions: Tensor, generator: torch.Generator) -> dict[str, float]:
    spaces, importance = method.bound_spaces, {}
    plain = ["observation" if spaces.one_hot else f"state[{place}]" for place in range(spaces.state_size)]
    owners = source_columns(spaces.state_names or plain, spaces.categories)
    for column in dict.fromkeys(owners):
        own = torch.tensor([owner == column for owner in owners], device=method.device)
        state = data.state[shuffled(len(data), generator, method.device)].where(own, data.state)
        importance[column] = _changed(method.policy(state, data.action_mask), actions, data)
    return importance


def _changed(actions: Tensor, others: Tensor | None, data: Transitions) -> float:
    """The share of actions that differ. Continuous actions must differ by a twentieth of their range."""
    assert others is not None
    if actions.ndim == 1:
        return float((actions != others).double().mean())
    low, high = data.spaces.actions.bounds
    return float(((actions - others).abs().cpu() > (high - low) / 20).any(1).double().mean())
