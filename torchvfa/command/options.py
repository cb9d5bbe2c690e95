"""The options of the subcommands. This module does not import torch, so help and usage errors appear at once."""

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn

FIT_HELP = """\
usage: torchvfa fit (--env ID | --data FILE | --config FILE | --ckpt_path RUN)

Learn in an environment
  --env ID            a Gymnasium id, or module:Name-v0 for your own
  --env_kwargs JSON   its arguments, such as '{"is_slippery": false}'
  --steps N           environment steps in all (default: 20,000)
  --grid_points N     discretise continuous actions: N values per dimension
Learn from logs
  --data FILE         .csv, .parquet, .npz or a folder; add --env to evaluate
  --state A,B  --action A  --reward R      a table's columns; it may also have
  --episode E  --time T  --terminated C  --truncated C, and --decimal ,
  --keys KEY=NAME     an .npz file's unusual keys, such as next_state=obs2
  --action_space S    its continuous actions: '[low, high]', or an env's id
Either way
  --config FILE       a YAML file, or a name that `torchvfa configs` lists
  --ckpt_path RUN     resume from a run's folder or checkpoint
  --seed N            seeds the environment and the method (default: 0)
  --seeds N           run N seeds in parallel, and print the median and range
  --logdir FOLDER     each run gets a new folder in this one (default: logs)
  --model.method.gamma=0.9, --trainer.max_steps=5 and so on set any other key
  --full_help         list all of those keys
"""
NOTHING_TO_LEARN = "There is nothing to learn from. Pass --env ID, --data FILE or --config FILE."


class Option(NamedTuple):
    """A flag that is also a config key: its command-line parser, its type in a config, and its help text."""

    read: Callable[[str], Any]
    annotation: Any
    help: str


class Parser(argparse.ArgumentParser):
    """A parser that raises instead of exiting, so that a usage error is reported in one line like any other."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def whole_number(text: str) -> int:
    """Read 5000, 5_000 or 5e3."""
    with suppress(ArithmeticError, ValueError):
        if (number := Decimal(text)) % 1 == 0:
            return int(number)
    raise argparse.ArgumentTypeError(f"must be a whole number, got {text!r}")


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""must be a JSON object, such as '{{"is_slippery": false}}', got {text!r}""")


def _pairs(text: str) -> dict[str, str]:
    pairs = [[word.strip() for word in pair.split("=", 1)] for pair in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise argparse.ArgumentTypeError(f"must be like next_state=obs2,truncated=cut, got {text!r}")
    return dict(pairs)


def _bounds_or_id(text: str) -> Any:
    try:
        return json.loads(text) if text.startswith("[") else text
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be like '[-2, 2]' or '[[-1, 0], [1, 5]]', got {text!r}") from None


ENV_OPTIONS = {
    "env": Option(str, str, "a Gymnasium id, or module:Name-v0 for your own"),
    "env_kwargs": Option(_json_object, dict[str, Any], "its arguments, as a JSON object"),
}
READING_OPTIONS = {  # the arguments of `Transitions.load`
    "state": Option(str, str | list[str], "a table's state columns, separated by commas"),
    "action": Option(str, str | list[str], "its action column, or the columns of a continuous action"),
    "reward": Option(str, str, "its reward column"),
    "episode": Option(str, str, "the column of episode ids"),
    "time": Option(str, str, "the column that orders an episode's steps"),
    "terminated": Option(str, str, "the column that marks a terminal state"),
    "truncated": Option(str, str, "the column that marks where an episode was cut short"),
    "decimal": Option(str, str, "the decimal mark, if it is a comma"),
    "keys": Option(_pairs, dict[str, str], "an .npz file's unusual keys, such as next_state=obs2"),
    "action_space": Option(_bounds_or_id, str | list[Any], "its continuous actions: '[low, high]', or an env's id"),
    "grid_points": Option(whole_number, int, "discretise continuous actions, with this many values per dimension"),
}
DATA_OPTIONS = {"data": Option(str, str, "logs: a table, an .npz file or a folder of those"), **READING_OPTIONS}
FIT_OPTIONS = {
    **ENV_OPTIONS,
    "steps": Option(whole_number, int, "environment steps in all: 20,000 if there is no limit"),
    **DATA_OPTIONS,
    "ckpt_path": Option(str, str, "a checkpoint, or a run's folder, to resume from"),
    "seed": Option(whole_number, int, "seeds the environment, exploration and the method"),
    "logdir": Option(str, str, "each run gets a new folder in this one"),
}


def main_parser() -> Parser:
    """The parser of every subcommand but ``fit``, whose arguments it leaves alone."""
    parser = Parser(prog="torchvfa", description="Value functions that build their own features.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fit", help="train a method; see `torchvfa fit --help`", add_help=False)
    run = "a run's folder, a checkpoint or a saved method"
    scoring = commands.add_parser("evaluate", help="evaluate a trained method in an environment, or from logs")
    scoring.add_argument("path", help=run)
    scoring.add_argument("--episodes", type=whole_number, default=20, help="how many episodes to run (default: 20)")
    scoring.add_argument("--seed", type=whole_number, default=0, help="the first episode's seed (default: 0)")
    scoring.add_argument(
        "--max_steps", type=whole_number, help="cut episodes here (default: the time limit, or 10,000)"
    )
    scoring.add_argument("--render", action="store_true", help="show the episodes in a window")
    _add(scoring.add_argument_group("evaluate in an environment (default: the run's own environment)"), ENV_OPTIONS)
    _add(scoring.add_argument_group("evaluate from logs (default column names: the run's own)"), DATA_OPTIONS)
    exporting = commands.add_parser("export", help="write a trained policy as an .onnx or .pt2 file")
    exporting.add_argument("path", help=run)
    exporting.add_argument("target", help="the file to write")
    commands.add_parser("configs", help="list the shipped configs, which `fit --config` takes by name")
    return parser


def fit_parser() -> Parser:
    """Reads the flags in `FIT_HELP`, and leaves the dotted ones to Lightning."""
    parser = Parser(prog="torchvfa fit", add_help=False, allow_abbrev=False)
    _add(parser, FIT_OPTIONS)
    # This dotted flag is read here too, because it affects which agent is the default.
    parser.add_argument("--model.grid_points", "--model.init_args.grid_points", type=whole_number, dest="grid_points")
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--seeds", type=whole_number)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--full_help", action="store_true")
    return parser


def given(namespace: argparse.Namespace, options: dict[str, Option]) -> dict[str, Any]:
    """The values of those ``options`` that were given on the command line."""
    return {name: value for name in options if (value := getattr(namespace, name)) is not None}


def _add(parser: Any, options: dict[str, Option]) -> None:
    for name, option in options.items():
        parser.add_argument(f"--{name}", type=option.read, help=option.help)
