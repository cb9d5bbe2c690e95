"""``torchvfa fit``: a LightningCLI with shortcuts for the usual options."""

import logging
import re
import shlex
import warnings
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger

from torchvfa import storage
from torchvfa.training.loop import Loop
from torchvfa.training.progress import RoundProgress

DEFAULT_STEPS = 20_000
_REPORTED_EPISODES = 20


def fit(arguments: Sequence[str]) -> None:
    """Train as the arguments say, then print the greedy return and where the results are."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="jsonargparse|lightning", category=DeprecationWarning)
        warnings.filterwarnings("ignore", ".*(LeafSpec|LightningCLI's args parameter|GPU available but not used)")
        cli = _FitCLI(list(arguments))
        loop, trainer, resumed = cli.model, cli.trainer, cli.config.ckpt_path
        trainer.fit(loop, ckpt_path=resumed and storage.find(resumed), weights_only=True)
    checkpoint = Path(trainer.log_dir or cli.config.logdir) / "checkpoints" / "last.ckpt"
    trainer.save_checkpoint(checkpoint, weights_only=False)
    if trainer.is_global_zero:
        if loop.env_id and loop.method.can_act:
            print(f"Greedy return: {loop.greedy_return(_REPORTED_EPISODES):.2f} over {_REPORTED_EPISODES} episodes")
        print(f"Checkpoint:    {checkpoint}")
        print(f"TensorBoard:   tensorboard --logdir {shlex.quote(cli.config.logdir)}")


class _FitCLI(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        super().__init__(
            Loop,
            args=arguments,
            run=False,
            subclass_mode_model=True,
            seed_everything_default=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            trainer_defaults={"accelerator": "cpu", "enable_model_summary": False, "max_epochs": -1},
            parser_kwargs={"prog": "torchvfa fit", "description": "Train a method.", "exit_on_error": False},
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--env", type=str | None, help="A Gymnasium id, or module:Name-v0 for your own.")
        parser.add_argument(
            "--steps", type=int | None, help="Environment steps to train for (20,000 if nothing limits it)."
        )
        parser.add_argument("--seed", type=int, default=0, help="Seeds the environment, exploration and the method.")
        parser.add_argument("--logdir", type=str, default="logs", help="Each run gets a new folder in this one.")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint, or a run's folder, to resume from.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Loop, "model", subclass_mode=True)
        parser.add_lightning_class_args(pl.Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in self.trainer_defaults.items()})

    def before_instantiate_classes(self) -> None:
        config = self.config
        pl.seed_everything(config.seed, verbose=False)
        loop = config.model.init_args
        for key in ("env", "steps"):
            loop[key] = loop[key] if config[key] is None else config[key]
        if loop.steps is None and config.trainer.max_steps < 0 and config.trainer.max_epochs == -1:
            loop.steps = None if config.trainer.max_time or not loop.env else DEFAULT_STEPS
        for arguments in (loop, loop.method.get("init_args", {})):
            if "seed" in arguments and not arguments["seed"]:
                arguments["seed"] = config.seed

    def instantiate_trainer(self, **overrides: Any) -> pl.Trainer:
        options = self.config_init.trainer
        callbacks = options.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        if options.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(RoundProgress())
        if options.enable_checkpointing is not False and not any(isinstance(c, ModelCheckpoint) for c in callbacks):
            every = timedelta(seconds=5)
            callbacks.append(ModelCheckpoint(filename="last", train_time_interval=every, enable_version_counter=False))
        if options.logger in (None, True):
            name = re.sub(r"[^\w-]+", "_", self.model.env_id or "data") + "_" + type(self.model.method).__name__
            overrides["logger"] = TensorBoardLogger(self.config.logdir, name, default_hp_metric=False)
        return super().instantiate_trainer(callbacks=callbacks, **overrides)

    def _set_seed(self) -> None:
        """``--seed`` stands in for ``--seed_everything``."""
