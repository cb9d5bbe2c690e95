"""``torchvfa fit``: a LightningCLI with shortcuts for the usual options."""

import argparse
import contextlib
import itertools
import logging
import re
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from torchvfa import storage
from torchvfa.catalog import find_config
from torchvfa.command import configs, logs
from torchvfa.command.options import FIT_OPTIONS, NOTHING_TO_LEARN, fit_parser, given
from torchvfa.command.progress import RoundProgress
from torchvfa.data.recipes import EnvRecipe
from torchvfa.data.shards import read_data
from torchvfa.distributed import leave_process_group
from torchvfa.methods import default_agent
from torchvfa.methods.offline import report
from torchvfa.training.loop import Loop
from torchvfa.training.policy_iteration import PolicyIteration
from torchvfa.training.scoring import EPISODES

DEFAULT_STEPS = 20_000
_DEFAULTS = {"seed": 0, "logdir": "logs"}
_ROUND_LIMITS = ("--trainer.max_steps", "--trainer.max_epochs")
_HARMLESS = ".*(LeafSpec|LightningCLI's args parameter|available but not used|Be aware that when using `ckpt_path`)"


def run(arguments: Sequence[str]) -> None:
    """Train as the arguments say, then print the greedy return and the paths of the checkpoint and the logs."""
    cli = train(arguments)
    if not cli.trainer.is_global_zero:
        return
    if (score := cli.score()) is not None:
        print(f"Greedy return: {score:.2f} over {EPISODES} episodes")
    if cli.checkpoint_path:
        print(f"Checkpoint:    {cli.checkpoint_path}")
    print(f"TensorBoard:   tensorboard --logdir {shlex.quote(cli.config.logdir)}", flush=True)
    loop = cli.model
    if isinstance(loop, PolicyIteration) and loop.data is not None and not loop.grow and loop.method.can_act:
        print(report(loop.method, loop.data, learned=True))


def train(arguments: Sequence[str]) -> "FitCLI":
    """Build the loop and train it, with Lightning's informational messages and harmless warnings silenced."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="jsonargparse|lightning", category=DeprecationWarning)
        warnings.filterwarnings("ignore", _HARMLESS)
        try:
            cli = FitCLI(arguments)
        except (argparse.ArgumentError, ValueError) as error:
            raise ValueError(configs.gist(str(error))) from error
        cli.train()
    if cli.trainer.world_size > 1:
        leave_process_group()
    return cli


class FitCLI(LightningCLI):
    """Builds ``model``, the loop, and ``trainer`` from the arguments of ``torchvfa fit``.

    A flag overrides a config, and a config overrides the settings of a resumed run.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        typed, dotted = fit_parser().parse_known_args(arguments)
        paths, self._flags = [find_config(name) for name in typed.config], given(typed, FIT_OPTIONS)
        self._rounds_typed = any(argument.startswith(_ROUND_LIMITS) for argument in dotted)
        self._options: dict[str, Any] = {}
        for path in paths:
            self._options |= configs.read_config(path)
            sys.path += {str(path.absolute().parent)} - set(sys.path)  # for the modules that it names
        self._options |= self._flags
        resumed = self._options.get("ckpt_path")
        self._resumed = resumed and storage.find(resumed)
        self._contents = storage.read(self._resumed) if self._resumed else {}
        self._saved = self._contents.get(storage.HEADER, {})
        self._sources = self._open_sources()
        self._checkpoint: ModelCheckpoint | None = None
        layers = [*self._base_arguments(), *(f"--config={path}" for path in paths), configs.inline(self._flags)]
        super().__init__(
            Loop,
            args=["--help"] if typed.full_help else layers + configs.with_nested_nulls(dotted),
            run=False,
            subclass_mode_model=True,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=configs.ConfigParser,
            parser_kwargs={
                "prog": "torchvfa fit",
                "description": "Train a method.",
                "exit_on_error": False,
                "allow_abbrev": False,
                "parser_mode": configs.PARSER_MODE,
            },
        )

    def train(self) -> None:
        """Run the loop. However that ends, the checkpoint holds the last complete round."""
        try:
            self.trainer.fit(self.model, ckpt_path=self._resumed, weights_only=True)
        except BaseException as error:
            if self.checkpoint_path and self.trainer.is_global_zero:
                cause = "Interrupted" if isinstance(error, SystemExit | KeyboardInterrupt) else "Failed"
                advice = f"To resume, add --ckpt_path {shlex.quote(self.checkpoint_path)}"
                print(f"{cause} after round {self.trainer.global_step}. {advice}", file=sys.stderr)
            if isinstance(error.__context__, KeyboardInterrupt):  # which Lightning turns into exit status 1
                raise error.__context__ from None
            raise

    def score(self) -> float | None:
        """The greedy return, or None if it cannot be measured."""
        return self.model.greedy_return() if self.model.can_score else None

    @property
    def checkpoint_path(self) -> str | None:
        """The run's checkpoint once it exists, or else the one that it resumed from."""
        paths = self._checkpoint.best_model_path if self._checkpoint else None, self._resumed
        return next((str(path) for path in paths if path and Path(path).exists()), None)

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, option in FIT_OPTIONS.items():
            annotation = option.annotation if name in _DEFAULTS else option.annotation | None
            parser.add_argument(f"--{name}", type=annotation, default=_DEFAULTS.get(name), help=option.help)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Loop, "model", subclass_mode=True)
        parser.add_lightning_class_args(pl.Trainer, "trainer")
        parser.set_defaults({"trainer.accelerator": "cpu", "trainer.enable_model_summary": False})
        parser.add_instantiator(lambda cls, **arguments: cls(**arguments | self._sources), Loop)

    def before_instantiate_classes(self) -> None:
        """Copy top-level flags, such as ``--env`` and ``--seed``, into the arguments of the loop and its method."""
        config, loop = self.config, self.config.model.init_args
        pl.seed_everything(config.seed, verbose=False)
        config.logdir = str(Path(config.logdir).expanduser())
        if config.data is not None and "data" not in loop:
            raise ValueError(f"The option --data needs the PolicyIteration loop, got {config.model.class_path}.")
        if isinstance(loop.env, str) and self._options.get("env") is None:
            self._sources["env"] = self._recipe(loop.env)
        if "env" in self._sources:
            config.env = self._sources["env"].id
        elif config.env_kwargs:
            raise ValueError("The option --env_kwargs needs --env ID.")
        for key in ("env", "data", "steps", "grid_points"):
            if config[key] is not None:
                loop[key] = config[key]
        if loop.env is None and loop.get("data") is None:
            raise ValueError(NOTHING_TO_LEARN)
        self._settle_limits()
        for arguments in (loop, loop.method.get("init_args", {})):
            if "seed" in arguments and (config.seed or "seed" in self._flags or arguments["seed"] is None):
                arguments["seed"] = config.seed

    def after_instantiate_classes(self) -> None:
        """Restore a resumed method's dtypes. A config does not record them, and ``load_state_dict`` casts them away."""
        saved = self._contents.pop("state_dict", {})
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            if name in saved:
                tensor.data = tensor.data.to(saved[name].dtype)

    def instantiate_trainer(self, **overrides: Any) -> pl.Trainer:
        options, loop = self.config_init.trainer, self.model
        name = re.sub(r"[^\w-]+", "_", f"{loop.env_id or 'data'}_{type(loop.method).__name__}")
        folder = _new_folder(Path(self.config.logdir) / name) or Path(self.config.logdir)
        callbacks = options.callbacks or []
        callbacks = list(callbacks) if isinstance(callbacks, list) else [callbacks]
        if options.enable_progress_bar is not False and not any(isinstance(one, ProgressBar) for one in callbacks):
            callbacks.append(RoundProgress())
        if options.enable_checkpointing is not False:
            self._checkpoint = _RunCheckpoint(folder / "checkpoints", "last", enable_version_counter=False)
            callbacks.append(self._checkpoint)
        if options.logger in (None, True):
            overrides["logger"] = TensorBoardLogger(self.config.logdir, name, folder.name, default_hp_metric=False)
        return super().instantiate_trainer(callbacks=callbacks, default_root_dir=folder, **overrides)

    def _open_sources(self) -> dict[str, Any]:
        """The loop's arguments that a config cannot hold: the environment's recipe, and the logged data."""
        sources: dict[str, Any] = {}
        env = self._options.get("env")
        if env is not None or (self._saved and self._saved.get("env") and "model" not in self._options):
            sources["env"] = self._recipe(env)
        if self._options.get("data") is not None:
            columns = logs.reading_arguments(self._options, self._saved)
            sources |= {"data": read_data(self._options["data"], columns), "columns": columns}
            rank_zero_only(logs.announce)(sources["data"])
        elif unused := logs.reading_arguments(self._options, {}).keys() - {"grid_points"}:
            raise ValueError(f"The option --{min(unused)} needs --data FILE.")
        return sources

    def _recipe(self, env: Any) -> EnvRecipe:
        kwargs = self._options.get("env_kwargs") or {}
        if not isinstance(env, str | None) or not isinstance(kwargs, dict):
            raise ValueError(f"env must be an id and env_kwargs a mapping, got {env!r} and {kwargs!r}.")
        return storage.recorded_env(self._saved, env, kwargs) if self._saved else EnvRecipe(env, kwargs)

    def _base_arguments(self) -> list[str]:
        """The arguments of lowest priority: a resumed run's own settings, or else the default agent."""
        if "model" in self._options:
            return []
        if self._saved:
            return [configs.inline(configs.saved_config(self._saved))]
        source = self._sources.get("data", self._sources.get("env"))
        agent = "AdaptiveQ" if source is None else _default_agent_name(source, self._options.get("grid_points"))
        method = f"--model.method=torchvfa.methods.{agent}"
        if "data" in self._sources:  # an environment is then only for evaluation, unless --steps is given
            return [
                "--model=torchvfa.training.PolicyIteration",
                method,
                f"--model.grow={bool(self._options.get('steps'))}",
            ]
        return ["--model=torchvfa.training.TrajectoryTD", method]

    def _settle_limits(self) -> None:
        """Let a limit on the command line replace all others. A resumed fit to logs has none: it ends by itself."""
        config, loop, trainer = self.config, self.config.model.init_args, self.config.trainer
        if self._rounds_typed and "steps" not in self._flags:
            loop.steps = config.steps = None
        elif not self._rounds_typed and (
            "steps" in self._flags or (self._saved and config.data and not (loop.env and loop.grow))
        ):
            trainer.max_steps = trainer.max_epochs = -1
        trainer.max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        if loop.env and loop.steps is None and trainer.max_steps == trainer.max_epochs == -1 and not trainer.max_time:
            loop.steps = DEFAULT_STEPS

    def _set_seed(self) -> None:
        """Do nothing, because ``--seed`` replaces Lightning's ``--seed_everything``."""


class _RunCheckpoint(ModelCheckpoint):
    """A ``ModelCheckpoint`` that saves no state of its own, because a resumed run writes to a new folder."""

    def state_dict(self) -> dict[str, Any]:
        return {}


def _default_agent_name(source: Any, grid_points: int | None) -> str:
    with source() if isinstance(source, EnvRecipe) else contextlib.nullcontext(source) as opened:
        agent = default_agent(opened, grid_points=grid_points)
    return type(agent).__name__


@rank_zero_only
def _new_folder(parent: Path) -> Path:
    """Claim the first free ``version_N``, even if other runs are starting at the same moment."""
    parent.mkdir(parents=True, exist_ok=True)
    for version in itertools.count():
        with contextlib.suppress(FileExistsError):
            (parent / f"version_{version}").mkdir()
            break
    return parent / f"version_{version}"
