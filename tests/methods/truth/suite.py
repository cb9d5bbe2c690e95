"""How a method takes part in the truth suite. A trial is named ``role/states/arrival``, as in ``Q/finite/shuffled``."""

import fnmatch
import inspect
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.methods.truth.cases import ARRIVALS, CELLS, case
from torchvfa.methods import ConvergenceWarning, policy_iteration

ROLES = {
    "V": "V of the logged policy",
    "Q": "Q of a given policy",
    "logged Q": "Q of the logged policy, as GPSARSA learns it",
    "control": "Q*, by `fit` or, for an evaluator, by `policy_iteration`",
}


class Bound(NamedTuple):
    """The most of each of `Errors` that passes, and why."""

    reason: str
    value: float = 0.1
    shape: float = 0.3
    regret: float = 0.1


USUAL = Bound("about twice the sampling error of an exact solve on features that represent the values")


class Refusal(NamedTuple):
    """An error that passes, words from its message, and why. A `ConvergenceWarning` counts as an error."""

    error: type[Exception]
    match: str
    reason: str


@dataclass(frozen=True)
class Truth:
    """A method under its defaults.

    Attributes:
        method: The class. It gets ``gamma``, any ``features`` that it takes, and ``n_actions`` if it evaluates Q.
        roles: By default "control" for a control method, and otherwise "V", "Q" and "control".
        options: From a `Case` to further arguments that the method cannot do without.
        refusals, bounds: By a pattern of trial names, such as ``"*/gamma 1"``. The first that matches holds.
        slow: Whether the tests take finite and continuous states in turn. The table in the docs takes both.
    """

    method: type
    roles: tuple[str, ...] = ()
    options: Callable = lambda case: {}
    refusals: dict[str, Refusal] = field(default_factory=dict)
    bounds: dict[str, Bound] = field(default_factory=dict)
    slow: bool = False

    @property
    def all_roles(self):
        return self.roles or (("control",) if self.method.controls else ("V", "Q", "control"))

    def trials(self, *, every=False):
        grid = itertools.product(enumerate(self.all_roles), enumerate(CELLS), enumerate(ARRIVALS))
        return [
            f"{role}/{states}/{arrival}"
            for (i, role), (j, states), (k, arrival) in grid
            if every or not self.slow or (i + j + k) % 2
        ]

    def fitted(self, case, role):
        """The method after learning from a case. It raises if that did not converge."""
        options = {"gamma": case.gamma}
        if "features" in inspect.signature(self.method).parameters:
            options["features"] = case.features
        if role != "V" and not self.method.controls:
            options["n_actions"] = case.n_actions
        method = self.method(**options | self.options(case))
        with warnings.catch_warnings(action="error", category=ConvergenceWarning):
            if role == "control" and not method.controls:
                policy_iteration(method, case.data)
            else:
                method.fit(case.data, case.policy if role == "Q" else None)
        return method

    def errors(self, trial):
        """The trial's `Errors`, or None if the method refuses it as `refusals` say."""
        role, *names = trial.split("/")
        refusal = _first_match(self.refusals, trial)
        try:
            method = self.fitted(case(*names), role)
        except Exception as error:
            if refusal and isinstance(error, refusal.error) and refusal.match in str(error):
                return None
            raise
        return case(*names).errors(method, role)

    def bound(self, trial):
        return _first_match(self.bounds, trial) or USUAL

    def excess(self, trial, errors):
        """The errors that are beyond their bounds, by name."""
        bound = self.bound(trial)
        return {name: round(error, 3) for name, error in errors._asdict().items() if not error <= getattr(bound, name)}

    def unfounded(self):
        """The patterns that lack a reason or match no trial, and the refusals that would excuse ordinary data."""
        trials = self.trials(every=True)
        entries = [*self.refusals.items(), *self.bounds.items()]
        idle = [pattern for pattern, entry in entries if not (entry.reason and fnmatch.filter(trials, pattern))]
        plain = fnmatch.filter(trials, "*/finite/in order")
        return idle + [pattern for pattern in self.refusals if fnmatch.filter(plain, pattern)]


def _first_match(patterns, trial):
    return next((entry for pattern, entry in patterns.items() if fnmatch.fnmatchcase(trial, pattern)), None)
