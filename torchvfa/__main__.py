"""The ``torchvfa`` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import torchvfa
from torchvfa.catalog import shipped_configs


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand. Bad input ends it with a short message and a non-zero exit status."""
    parser = argparse.ArgumentParser(prog="torchvfa", description="Value functions that build their own features.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fit", help="train a method; see `torchvfa fit --help`", add_help=False)
    scoring = commands.add_parser("evaluate", help="run a trained method's greedy policy")
    scoring.add_argument("path", help="a run's folder, a checkpoint or a saved method")
    scoring.add_argument("--env", help="the environment, as ID or module:ID (default: the run's own)")
    scoring.add_argument("--episodes", type=int, default=20, help="how many episodes to run (default: 20)")
    scoring.add_argument("--seed", type=int, default=0, help="the first episode's seed (default: 0)")
    scoring.add_argument("--max_steps", type=int, help="cut episodes here (default: the time limit, or else 10,000)")
    scoring.add_argument("--render", action="store_true", help="show the episodes in a window")
    commands.add_parser("configs", help="list the shipped configs, which `fit --config` takes by name")
    options, rest = parser.parse_known_args(arguments)
    # Read when torch loads. Threads that spin while they wait make a run ten times slower if a core is busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        if options.command == "fit":
            from torchvfa.training.cli import fit  # Lightning takes seconds to import

            fit(rest)
        elif rest:
            raise ValueError(f"{options.command} does not take {' '.join(rest)}. See its --help.")
        elif options.command == "configs":
            for name, path in shipped_configs().items():
                print(f"{name:32}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('#')}")
        else:
            _evaluate(options)
    except Exception as error:
        if os.environ.get("TORCHVFA_TRACEBACK"):
            raise
        sys.exit(f"torchvfa: error: {_one_line(error)}")


def _evaluate(options: argparse.Namespace) -> None:
    from torchvfa import storage  # these import torch, which `--help` does without
    from torchvfa.data.environments import make_env

    path = storage.find(options.path)
    contents = storage.read(path)
    env_id = options.env or contents[storage.HEADER].get("env")
    if not env_id:
        raise ValueError(f"{path} names no environment. Pass one as --env ID.")
    if not options.env and ":" in env_id:  # a file must not choose what gets imported
        raise ValueError(f"{path} was trained on {env_id}. To import that module, pass --env {env_id}.")
    source: Any = make_env(env_id, render_mode="human") if options.render else contextlib.nullcontext(env_id)
    with source as env:
        settings = {"episodes": options.episodes, "seed": options.seed, "max_steps": options.max_steps}
        returns = torchvfa.evaluate(storage.restore(contents), env, **settings)
    print(f"Greedy return: {returns.mean():.2f} ± {returns.std(correction=0):.2f} over {len(returns)} episodes")
    print(f"Environment:   {env_id}\nCheckpoint:    {path}")


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    if not isinstance(error, ValueError | TypeError | OSError | argparse.ArgumentError):
        text = f"{type(error).__name__}: {text} (set TORCHVFA_TRACEBACK=1 to see where)"
    return text if len(text) <= 500 else f"{text[:250]} … {text[-250:]}"


if __name__ == "__main__":
    main()
