"""The base class of the training loops: collection, logging and checkpoints."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium as gym
import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from torchvfa import storage
from torchvfa.data import Collector, Exploration, Transitions
from torchvfa.data.actions import NO_GRID
from torchvfa.data.environments import Environment
from torchvfa.data.normalizers import Statistics
from torchvfa.data.recipes import EnvRecipe
from torchvfa.distributed import ALONE, Communicator
from torchvfa.inputs import check_count
from torchvfa.methods import Method
from torchvfa.methods.core import Diagnostics
from torchvfa.migrations import upgrade_header
from torchvfa.serialization import Serializable, describe
from torchvfa.training import rounds
from torchvfa.training.checkpoints import KeepLatest
from torchvfa.training.dashboard import Dashboard
from torchvfa.training.interrupts import InterruptBetweenRounds
from torchvfa.training.resuming import check_same_parts, check_same_task
from torchvfa.training.rounds import GREEDY_RETURN, RETURN
from torchvfa.training.scoring import EPISODES, Scorer

_EXTRA_STATE = "_extra_state"  # torch's key for what `get_extra_state` gives
_IN_PROGRESS_BAR = {RETURN: "return", "basis/n_active": "units"}


class _Position(NamedTuple):
    """The collector's state after the last complete round. Checkpoints save this, so they never hold half a round."""

    env_steps: int
    collector: dict[str, Any] | None
    statistics: Statistics


class Loop(Serializable, pl.LightningModule, abstract=True):
    """A training loop that works in rounds. A round collects transitions, updates the method and logs.

    Lightning sees a round as one step and one epoch, so ``max_steps`` and ``max_epochs`` both count rounds. Every round
    is logged, with environment steps on the x axis. A subclass implements `run_round`.

    Args:
        method: The method to train.
        env: An id, an environment, a vector environment, or a function that makes one.
        steps: Stop after this many environment steps, summed over all processes.
        exploration: How random actions are mixed in. By default the method decides.
        evaluate_every: Log ``policy/greedy_return`` over 20 episodes at this interval in rounds, or never if it is 0.
            By default it is measured on 5 episodes, as often as about a tenth of the run time allows, or in every round
            if a callback monitors it. Evaluation episodes do not count as steps, and the method never learns from them.
        eval_env: The environment for evaluation: an id, a single environment, or a function that makes one. By default
            it is a copy of ``env``, if one can be made.
        grid_points: For Box actions, the number of grid values per dimension.
        seed: Seeds the environment and exploration. By default it is drawn from torch's generator on construction.

    Attributes:
        env_steps: The number of environment steps taken so far.
        rounds_run: The number of rounds that this object has completed. Those before a resume do not count.
        latest, metrics: The transitions of the latest round, and the values that it logged.
        collector, recipe: The `Collector` that steps the environment, and the `EnvRecipe` that can rebuild it. They are
            None if there is no environment.
    """

    def __init__(
        self,
        method: Method,
        env: Environment | None = None,
        *,
        steps: int | None = None,
        exploration: Exploration | None = None,
        evaluate_every: int | None = None,
        eval_env: Environment | None = None,
        grid_points: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(method, Method):
            raise TypeError(f"method must be a torchvfa method, got {type(method).__name__}.")
        if grid_points and method.grid_points == NO_GRID:
            raise ValueError(
                f"grid_points does not apply to {type(method).__name__}, which needs no grid. Use AdaptiveQ."
            )
        self.method = method
        self.env, self.eval_env = env, eval_env
        self.grid_points = grid_points
        self.steps = None if steps is None else check_count("steps", steps)
        self.evaluate_every = None if evaluate_every is None else check_count("evaluate_every", evaluate_every, 0)
        self.seed = int(torch.randint(2**31, ())) if seed is None else check_count("seed", seed, 0)
        self._seed_given = seed is not None
        self._exploration = exploration
        self.env_steps = self.rounds_run = 0
        self.latest: Transitions | None = None
        self.metrics: Diagnostics = {}
        self.collector = None if env is None else self._open(rank=0)
        self.recipe = self._find_recipe()
        self._scorer = self._find_scorer()
        if self.collector:
            with method.transaction():
                method.bind(self.collector.spaces)
                if evaluate_every or eval_env is not None:
                    self._scorer.check(method, self.collector)
        self._mark_complete()
        self._frozen: list[nn.Parameter] = []
        # Lightning counts optimiser steps and DDP wants a gradient, so each round steps an optimiser on this.
        self.tick = nn.Parameter(torch.zeros(()))
        self.register_load_state_dict_post_hook(_do_without_extra_state)

    def run_round(self) -> Diagnostics:
        """Do one round's work and return what to log."""
        raise NotImplementedError

    def gather(self, *, steps: int, episodes: int | None = None) -> tuple[Transitions, Diagnostics]:
        """Collect with the method's exploring policy in every process. Returns the transitions, and their mean return.

        ``steps`` is divided among the processes, and capped at what is left of the loop's budget. ``episodes`` is per
        copy of the environment. If the method cannot act, the actions are uniformly random.
        """
        assert self.collector is not None
        collector, world = self.collector, self.trainer.world_size
        steps = steps if self.steps is None else min(steps, self.steps - self.env_steps)
        share = len(range(self.global_rank, steps, world))
        policy = self.method.exploring_policy if self.method.can_act else None
        exploration = self.exploration if policy else None
        if exploration and self.env_steps == 0 and self.method.n_actions:  # Q is untrained, so act at random
            exploration = Exploration(1.0, max_hold=exploration.max_hold)
        mine = None
        if share:
            data = collector.collect(
                policy, steps=share, episodes=episodes and episodes * collector.copies, exploration=exploration
            )
            mine = data, collector.returns
        parts = [part for part in self.ranks.gather(mine) if part]
        for rank, (data, _) in enumerate(parts):
            assert data.episode is not None
            data.episode = data.episode * world + rank
        self.latest = Transitions.cat((data for data, _ in parts), renumber=False)
        self.env_steps += len(self.latest)
        returns = [total for _, totals in parts for total in totals]
        return self.latest, {RETURN: sum(returns) / len(returns)} if returns else {}

    def held_data(self) -> Iterable[Transitions]:
        """All the transitions that the loop has kept."""
        return [] if self.latest is None else [self.latest]

    def greedy_return(self, episodes: int = EPISODES) -> float:
        """The greedy policy's mean return, in ``eval_env`` or else in a fresh copy of the environment."""
        return self._scorer.score(self.method, self.collector, episodes)

    @property
    def can_score(self) -> bool:
        """Whether `greedy_return` can be measured."""
        return self.method.can_act and self._scorer.env is not None

    @property
    def env_id(self) -> str | None:
        """The id that the environment was made from, if any."""
        return self.recipe.id if self.recipe else None

    @property
    def finished(self) -> bool:
        """Whether the loop has nothing left to do, whatever the Trainer's limits."""
        return self.steps is not None and self.env_steps >= self.steps

    @property
    def ends_by_itself(self) -> bool:
        """Whether the loop will become `finished` without a limit from the Trainer."""
        return self.steps is not None

    @property
    def exploration(self) -> Exploration:
        """The exploration that was given, or else the method's own, which may change as it learns."""
        return self._exploration or self.method.exploration

    @property
    def ranks(self) -> Communicator:
        """The processes of this run."""
        return Communicator.of() if self.trainer.world_size > 1 else ALONE

    @property
    def log_step(self) -> int:
        """The x axis of the logs: environment steps, or rounds when there is no environment."""
        return self.env_steps or self.global_step

    @pl.LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: pl.Trainer | None) -> None:
        """Adjust the Trainer as it is attached. By the time of the first hook, Lightning has fixed its limits."""
        self._trainer = trainer
        if trainer is not None:
            rounds.prepare(trainer, ends_by_itself=self.ends_by_itself)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.tick], lr=0)

    def configure_callbacks(self) -> list[pl.Callback]:
        given = getattr(self.trainer, "callbacks", [])
        needed = Dashboard, InterruptBetweenRounds, rounds.WatchFreshMetrics, KeepLatest
        return [kind() for kind in needed if not any(isinstance(callback, kind) for callback in given)]

    def train_dataloader(self) -> range:
        return range(1)

    def setup(self, stage: str) -> None:
        if self.collector and self.global_rank:
            self.collector.close()
            self.collector = self._open(self.global_rank)
            self._mark_complete()
        watched = any(callback.monitor == GREEDY_RETURN for callback in rounds.monitors(self.trainer))
        self._score_every = (self.evaluate_every or 1) if watched else self.evaluate_every
        if self._score_every or self.eval_env is not None:
            self._scorer.check(self.method, self.collector)
        # No gradient reaches the method, and DDP would wait for one.
        self._frozen += [parameter for parameter in self.method.parameters() if parameter.requires_grad]
        self.method.requires_grad_(False)

    def on_train_start(self) -> None:
        self._first_round = self.global_step - self.rounds_run
        if self.finished:  # the run that it resumed had already finished
            rounds.stop(self.trainer)

    def training_step(self, *_: Any) -> Tensor:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):  # too coarse for least squares
            self.metrics = dict(self.run_round())
            self.rounds_run += 1
            self._mark_complete()
            if self.finished:
                rounds.stop(self.trainer)
            if (score := self._score_if_due()) is not None:
                self.metrics[GREEDY_RETURN] = score
        self._log_round()
        return 0 * self.tick

    def on_fit_end(self) -> None:
        while self._frozen:
            self._frozen.pop().requires_grad_(True)

    def get_extra_state(self) -> dict[str, Any]:
        """The state that ``ddp_spawn`` returns to the main process. A checkpoint keeps it in its header instead."""
        return {"env_steps": self._position.env_steps, "collector": self._position.collector}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.env_steps = state["env_steps"]
        if self.collector and state["collector"]:
            self.collector.load_state_dict(state["collector"])
        self._mark_complete()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        env_steps, collector, statistics = self._position
        checkpoint["state_dict"].pop(_EXTRA_STATE, None)
        if self.rounds_run:  # Lightning has not yet counted a round that failed during evaluation
            checkpoint["global_step"] = self._first_round + self.rounds_run
        checkpoint[storage.HEADER] = storage.header(self.method) | {
            "loop": self._describe(),
            "env": self.env_id,
            "recipe": self.recipe and dataclasses.replace(self.recipe, statistics=statistics).as_record(),
            "seed": self.seed,
            "max_steps": self.trainer.max_steps,
            "env_steps": env_steps,
            "scoring_steps": self._scorer.steps,
            "collectors": self.ranks.gather(collector) if collector else [],
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint[storage.HEADER] = upgrade_header(checkpoint[storage.HEADER])
        check_same_parts(saved["method"], describe(self.method))
        check_same_task(saved, self.recipe)
        if self._seed_given and saved["seed"] != self.seed:
            raise ValueError(f"seed must be {saved['seed']}, as in the checkpoint, got {self.seed}.")
        self.seed = saved["seed"]
        self._scorer.steps = saved.get("scoring_steps", 0)
        collector = dict(enumerate(saved["collectors"])).get(self.global_rank)
        self.set_extra_state({"env_steps": saved["env_steps"], "collector": collector})
        rounds.place_between_rounds(checkpoint)

    def _score_if_due(self) -> float | None:
        done = self.global_step + 1
        if self._score_every is None:
            last = rounds.is_last(self.trainer, done)
            return self._scorer.paced(self.method, self.collector, self.env_steps, last=last)
        return self.greedy_return() if self._score_every and done % self._score_every == 0 else None

    def _log_round(self) -> None:
        if self.trainer.barebones:
            return
        # Lightning takes a metric named "step" as the x axis, also of what a subclass or a callback logs.
        for key, value in (self.metrics | {"step": self.env_steps or self.global_step + 1}).items():
            self.log(key, torch.tensor(float(value), dtype=torch.float64), batch_size=1)
        for key, name in _IN_PROGRESS_BAR.items():
            if key in self.metrics:
                self.trainer.progress_bar_metrics[name] = self.metrics[key]

    def _describe(self) -> dict[str, Any]:
        """The loop's own arguments, for a checkpoint. The exploration is recorded only if the caller gave one."""
        tree = describe(self, without=("method", "env", "eval_env", "data", "columns", "exploration"))
        return tree | {"arguments": tree.get("arguments", {}) | {"exploration": describe(self._exploration)}}

    def _mark_complete(self) -> None:
        collector = self.collector
        state, statistics = (collector.state_dict(), collector.normalizers.read()) if collector else (None, {})
        self._position = _Position(self.env_steps, state, statistics)

    def _open(self, rank: int) -> Collector:
        assert self.env is not None
        seed = self.seed + rank * 2**32
        grid_points = self.method.grid_points if self.grid_points is None else self.grid_points
        return Collector(self.env, seed=seed, grid_points=grid_points, policy=self.method.policy)

    def _find_recipe(self) -> EnvRecipe | None:
        if self.collector is None:
            return None
        if isinstance(self.env, str | EnvRecipe):
            return EnvRecipe(self.env) if isinstance(self.env, str) else self.env
        return EnvRecipe.of(self.collector.env)

    def _find_scorer(self) -> Scorer:
        if self.eval_env is not None:
            return Scorer(self.eval_env)
        if self.collector is None or self.recipe is None:
            return Scorer(None, "the loop has no environment")
        if self.env is not self.collector.env and isinstance(self.collector.env, gym.Env):
            return Scorer(self.env)  # an id or a factory
        return Scorer(None if self.recipe.obstacle else self.recipe, self.recipe.obstacle)


def _do_without_extra_state(_: nn.Module, incompatible: Any) -> None:
    """Let a loop load a checkpoint's ``state_dict``, from which the extra state was removed."""
    if _EXTRA_STATE in incompatible.missing_keys:
        incompatible.missing_keys.remove(_EXTRA_STATE)
