"""LC-MPI: policy iteration along the path of L1 penalties."""

import copy
from typing import Any

import torch

from torchvfa.data import Data
from torchvfa.inputs import as_vector, check_count, check_entries
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.core.diagnostics import warn_unless_converged
from torchvfa.methods.iteration import Iteration, warn_if_uninformative
from torchvfa.methods.sparse import selection
from torchvfa.methods.sparse.l1 import LCTD
from torchvfa.nn.features import Features


class PolicyPath(tuple[LCTD, ...]):
    """The result of `lc_mpi`: a fitted `LCTD` for each penalty, in the order given.

    Attributes:
        histories: For each penalty, the diagnostics of its policy evaluations.
    """

    histories: list[list[Diagnostics]]

    @torch.no_grad()
    def choose(self, held_out: Data) -> LCTD:
        """The member whose values best fit its own greedy policy on ``held_out``, by the cross-validation's test."""
        methods = sorted(self, key=lambda method: -(method.penalty or 0))
        data, gamma, values, errors = methods[0].checked_batches(held_out).whole(), methods[0].gamma, [], []
        for method in methods:
            now, after = method(data.state), method(data.next_state)
            backup = Backup.greedy(data, after, gamma=gamma, lam=selection.LAM)
            value, error = selection.values_and_errors(now[..., None], after[..., None], data.reward, backup)
            values.append(value)
            errors.append(backup.lambda_errors(error))
        return methods[selection.choose(torch.cat(values, 1), torch.cat(errors, 1), gamma)[0]]


def lc_mpi(
    features: Features,
    data: Data,
    *,
    gamma: float,
    n_actions: int,
    penalties: Any,
    standardize: bool = True,
    ridge: float | None = None,
    max_iterations: int = 15,
) -> PolicyPath:
    """LC-MPI (Johns, Painter-Wakefield & Parr, 2010): a policy for each of several L1 penalties, from one run.

    It goes from the largest penalty to the smallest. At each it runs `policy_iteration` with `LCTD`, starting from the
    previous penalty's policy and weights, so that few features change.

    Args:
        features, gamma, n_actions, standardize, ridge: As for `LCTD`.
        data: Transitions, or a re-iterable of them.
        penalties: The L1 penalties, in any order.
        max_iterations: The most policy evaluations at one penalty.
    """
    levels = as_vector("penalties", penalties, dtype=torch.float64)
    check_entries("penalties", levels, levels >= 0, "non-negative numbers")
    if not len(levels):
        raise ValueError("penalties must hold at least one number, got none.")
    method = LCTD(
        features, gamma=gamma, standardize=standardize, ridge=ridge, n_actions=check_count("n_actions", n_actions)
    )
    method.penalty = float(levels.max())
    iteration = Iteration(method, data, max_iterations=max_iterations)
    warn_if_uninformative(iteration.evaluator.batches)
    results = {}
    for penalty in sorted(set(levels.tolist()), reverse=True):
        method.penalty = penalty
        iteration.restart()
        history = iteration.run()
        warn_unless_converged(f"Policy iteration at the penalty {penalty:g}", history[-1])
        results[penalty] = copy.deepcopy(method, {id(features): features}), history
    path = PolicyPath(results[penalty][0] for penalty in levels.tolist())
    path.histories = [results[penalty][1] for penalty in levels.tolist()]
    return path
