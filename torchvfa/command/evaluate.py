"""``torchvfa evaluate``."""

import argparse
from functools import partial
from typing import Any

from torchvfa import storage
from torchvfa.command import logs
from torchvfa.command.options import DATA_OPTIONS, given
from torchvfa.data import evaluate
from torchvfa.data.shards import read_data
from torchvfa.methods import Method
from torchvfa.methods.offline import report


def run(options: argparse.Namespace) -> None:
    """Evaluate a trained method and print the result: from logs, in an environment, or both if both are given."""
    reading = given(options, DATA_OPTIONS)
    if reading and options.data is None:
        raise ValueError(f"The option --{min(reading)} needs --data FILE.")
    path = storage.find(options.path)
    contents = storage.read(path)
    method, saved = storage.restore(contents), contents[storage.HEADER]
    if options.data is not None:
        data = read_data(options.data, logs.reading_arguments(reading, saved))
        logs.announce(data)
        print(report(method, data))
    if options.env or options.data is None:
        _play(method, saved, options)
    print(f"Checkpoint:    {path}")


def _play(method: Method, saved: dict[str, Any], options: argparse.Namespace) -> None:
    render = {"render_mode": "human"} if options.render else {}
    recipe = storage.recorded_env(saved, options.env, (options.env_kwargs or {}) | render)
    settings = {"episodes": options.episodes, "seed": options.seed, "max_steps": options.max_steps}
    returns = evaluate(method, partial(storage.for_scoring, recipe), **settings)
    print(f"Greedy return: {returns.mean():.2f} ± {returns.std(correction=0):.2f} over {len(returns)} episodes")
    print(f"Environment:   {recipe}")
