"""The loop that refits a method on all of its data, which may be fixed or growing."""

import itertools
import os
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchvfa import storage
from torchvfa.data import Batches, Data, Exploration, Spaces, Transitions
from torchvfa.data.environments import Environment
from torchvfa.data.records import describe_arguments
from torchvfa.data.shards import read_data
from torchvfa.data.states import row_hashes
from torchvfa.inputs import check_count
from torchvfa.methods import Method
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.core.diagnostics import warn_unless_converged
from torchvfa.methods.iteration import MAX_ITERATIONS, Iteration, warn_if_uninformative
from torchvfa.methods.offline import without_caution
from torchvfa.training.loop import Loop

ROUND_STEPS = 1000


class PolicyIteration(Loop):
    """A training loop that refits the method on all the data so far in each round.

    For a method that evaluates Q, such as `LSTD` with ``n_actions``, a round is one step of policy iteration. With an
    environment, each round first collects more transitions with the exploring policy. On fixed data the loop ends by
    itself, as `policy_iteration` does. A control method, or one that learns V, then needs only one round.

    Args:
        method, env, steps, exploration, evaluate_every, eval_env, grid_points, seed: As for `Loop`.
        data: Transitions, a re-iterable of them, a file, or a folder of ``.npz`` files. With ``env``, these are the
            initial data. If a run on fixed data is resumed with different data, it learns from the new ones.
        columns: The arguments with which `Transitions.load` reads a file. Checkpoints record them for the command line.
        round_steps: The number of steps to collect in each round. By default the method decides; most take 1,000.
        grow: Whether to collect in every round. If not, the data are fixed: ``data``, or else ``round_steps`` steps of
            random actions.
        max_iterations: The maximum number of rounds on fixed data.

    Attributes:
        gathered: The batches that were collected from the environment. Checkpoints include them.
    """

    def __init__(
        self,
        method: Method,
        env: Environment | None = None,
        *,
        data: str | os.PathLike | Data | None = None,
        columns: dict[str, Any] | None = None,
        steps: int | None = None,
        round_steps: int | None = None,
        grow: bool = True,
        max_iterations: int = MAX_ITERATIONS,
        exploration: Exploration | None = None,
        evaluate_every: int | None = None,
        eval_env: Environment | None = None,
        grid_points: int | None = None,
        seed: int | None = None,
    ) -> None:
        if env is None and data is None:
            raise ValueError("PolicyIteration needs env, or data, or both. It got neither.")
        round_steps = None if round_steps is None else check_count("round_steps", round_steps)
        max_iterations = check_count("max_iterations", max_iterations)
        super().__init__(
            method,
            env,
            steps=steps,
            exploration=exploration,
            evaluate_every=evaluate_every,
            eval_env=eval_env,
            grid_points=grid_points,
            seed=seed,
        )
        self.columns = columns or {}
        self.data = read_data(data, self.columns) if isinstance(data, str | os.PathLike) else data
        self.round_steps = round_steps or method.round_steps or ROUND_STEPS
        self.grow = grow and env is not None
        self.max_iterations = max_iterations
        self.gathered: list[Transitions] = []
        self._iteration: Iteration | None = None
        self._progress: dict[str, Any] | None = None
        self._adding = False  # whether the next round adds the data to what the method learned before
        if self.data is not None:
            with method.transaction():
                self.latest = next(iter(method.checked_batches(self.data)))

    def run_round(self) -> Diagnostics:
        if self._adding and self.data is not None:
            metrics = self.method.update(self.data)
            self._adding, self._progress = False, {"progress": {"finished": True}}
            return metrics
        metrics = {}
        if self.grow:
            batch, metrics = self.gather(steps=self.round_steps)
            self.gathered.append(batch)
        try:
            if self.grow and self._iteration:
                self._iteration.extend(batch)
            self._iteration = self._iteration or self._begin()
            with without_caution(self.method) if self.gathered else nullcontext():
                metrics |= self._iteration.step()
        except BaseException:
            if self.grow:  # a checkpoint never holds half a round
                self.gathered.pop()
                self._iteration = None
            raise
        if self._iteration.finished and not (self.grow or self.method.controls):  # a control method warns itself
            warn_unless_converged("Policy iteration", metrics)
        return metrics

    @property
    def finished(self) -> bool:
        if self.grow:
            return super().finished
        if self._iteration:
            return self._iteration.finished
        return bool(self._progress and self._progress["progress"]["finished"])

    @property
    def ends_by_itself(self) -> bool:
        return not self.grow or super().ends_by_itself

    def held_data(self) -> Iterable[Transitions]:
        return itertools.chain(() if self.data is None else Batches(self.data), self.gathered)

    def on_train_end(self) -> None:
        if self.grow and self.gathered and self.method.can_act:
            warn_if_uninformative(self.held_data())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[storage.HEADER]["gathered"] = [(batch.columns(), batch.spaces.as_dict()) for batch in self.gathered]
        checkpoint[storage.HEADER]["iteration"] = self._state()
        checkpoint[storage.HEADER] |= {"columns": describe_arguments(self.columns), "digest": self._digest}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved = checkpoint[storage.HEADER]
        self.gathered = [Transitions(**columns, spaces=Spaces(**spaces)) for columns, spaces in saved["gathered"]]
        self._iteration, self._progress = None, saved["iteration"]
        if self.data is None and saved.get("digest") is not None:
            raise ValueError(
                "The run learned from logs, and a checkpoint does not record which. Pass them again, as --data."
            )
        if not self.grow and self.data is not None and saved.get("digest") != self._digest:
            self._take_other_data(checkpoint["global_step"], known=saved.get("digest") is not None)

    def _take_other_data(self, rounds: int, *, known: bool) -> None:
        """Prepare to ``update`` the method with new data, or else to restart policy iteration from the current policy.

        ``known`` says whether the data are certainly new. It is false if the checkpoint has no digest of its data.
        """
        if not (known or self.finished):
            return
        if known and any(0 <= limit <= rounds for limit in (self.trainer.max_steps, self.trainer.max_epochs or -1)):
            raise ValueError(f"The data are new, but the run has had its {rounds} rounds. Raise the Trainer's limit.")
        fits_once = self.method.controls or self.method.n_actions is None
        self._adding = known and fits_once and self.method.supports_update
        self._progress = None

    @cached_property
    def _digest(self) -> int | None:
        """A hash of ``data`` that does not depend on the order of the transitions or on how they are batched."""
        if self.data is None:
            return None
        with torch.random.fork_rng(devices=[]):  # a loader may shuffle
            return sum(int(row_hashes(_as_matrix(batch)).sum()) for batch in Batches(self.data)) % 2**63

    def _begin(self) -> Iteration:
        """Start iterating, once the method is on its device and any checkpoint has been read."""
        if self.data is None and not self.gathered:
            assert self.collector is not None
            steps = min(self.round_steps, self.steps or self.round_steps)
            play = Exploration(1.0, max_hold=(self.exploration or self.method.exploration).max_hold)
            mine = self.collector.collect(steps=steps, exploration=play)
            self.gathered = self.ranks.gather(mine)[:1]
        first, *later = self.gathered if self.data is None else [self.data, *self.gathered]
        if not self.grow and self.ranks.size > 1:  # each rank then takes a share of the work, if the method can
            first = Batches(first, communicator=self.ranks)
        iteration = Iteration(self.method, first, max_iterations=self.max_iterations)
        for batch in later:
            assert isinstance(batch, Transitions)
            iteration.extend(batch)
        if not self.grow:
            self.latest = next(iter(iteration.evaluator.batches))
            if self._progress:
                iteration.load_state_dict(self._progress)
            elif self.method.n_actions:
                warn_if_uninformative(iteration.evaluator.batches)
        return iteration

    def _state(self) -> dict[str, Any] | None:
        if self.grow:
            return None
        return self._iteration.state_dict() if self._iteration else self._progress


def _as_matrix(batch: Transitions) -> Tensor:
    columns = batch.state, batch.action, batch.action_vector, batch.reward, batch.next_state
    return torch.column_stack([column.double() for column in columns if column is not None])
