"""Reading ``--data``."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from torchvfa.command.options import READING_OPTIONS
from torchvfa.data import Data
from torchvfa.data.environments import make_env
from torchvfa.data.records import rebuild_arguments
from torchvfa.data.table_files import SUFFIXES


def reading_arguments(options: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Transitions.load` from a command's options, with a checkpoint's as the defaults."""
    arguments = {name: options[name] for name in READING_OPTIONS if options.get(name) is not None}
    for name in arguments.keys() & {"state", "action"}:
        if isinstance(arguments[name], str):
            arguments[name] = [column.strip() for column in arguments[name].split(",")]
    if "action_space" in arguments:
        arguments["action_space"] = _action_space(arguments["action_space"])
    recorded = rebuild_arguments(saved.get("columns") or {})
    is_table = Path(options.get("data") or "").suffix.lower() in SUFFIXES
    return (recorded if ("state" in recorded) == is_table else {}) | arguments


def announce(data: Data) -> None:
    """Print how many transitions a table made, and which rows were left out."""
    if origin := getattr(data, "origin", None):
        print(f"Data:          {origin}")


def _action_space(source: Any) -> gym.Space:
    if isinstance(source, str):
        env = make_env(source)
        env.close()
        return env.action_space
    try:
        low, high = np.array(source, np.float32).reshape(len(source), -1)
        return gym.spaces.Box(low, high)
    except ValueError:
        raise ValueError(f"action_space must be [low, high], each a number or a list of them, got {source}.") from None
