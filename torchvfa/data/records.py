"""Gymnasium's spaces, and the arguments of environments, as plain data that files can hold."""

from dataclasses import dataclass
from typing import Any

import gymnasium.spaces as gym
import numpy as np

Record = dict[str, Any]


def describe_space(space: gym.Space) -> Record:
    """The record of a space."""
    match space:
        case gym.Box():
            return {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": str(space.dtype)}
        case gym.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case gym.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case gym.MultiBinary():
            return {"type": "MultiBinary", "shape": list(space.shape)}
        case gym.Tuple():
            return {"type": "Tuple", "parts": [describe_space(part) for part in space.spaces]}
        case gym.Dict():
            return {
                "type": "Dict",
                "keys": list(space.spaces),
                "parts": [describe_space(part) for part in space.values()],
            }
    raise ValueError(
        f"env's observation space must be Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict, got {space}."
    )


def rebuild_space(record: Any) -> Any:
    """The space of a record."""
    match record["type"]:
        case "Box":
            low, high = (np.array(record[side], dtype=record["dtype"]) for side in ("low", "high"))
            return gym.Box(low, high, dtype=record["dtype"])
        case "Discrete":
            return gym.Discrete(record["n"], start=record["start"])
        case "MultiDiscrete":
            return gym.MultiDiscrete(record["nvec"], start=record["start"])
        case "MultiBinary":
            return gym.MultiBinary(record["shape"])
        case "Tuple":
            return gym.Tuple([rebuild_space(part) for part in record["parts"]])
    return gym.Dict([(key, rebuild_space(part)) for key, part in zip(record["keys"], record["parts"], strict=True)])


def show_space(record: Record) -> str:
    """A space's record as text, for an error message."""
    text = " ".join(str(rebuild_space(record)).split())
    return text + (f" on a grid of {record['points']} points" if "points" in record else "")


@dataclass(frozen=True)
class Unsaved:
    """A placeholder for an argument that a file could not hold, such as a function."""

    kind: str


def describe_arguments(kwargs: dict[str, Any]) -> Record:
    """Keyword arguments as plain data that ``==`` can compare. One that cannot be saved becomes its type's name."""
    record = {}
    for key, value in kwargs.items():
        try:
            record[key] = _describe(value)
        except TypeError:
            record[key] = {"unsaved": value.kind if isinstance(value, Unsaved) else type(value).__name__}
    return record


def rebuild_arguments(record: Record) -> dict[str, Any]:
    """The arguments of a record."""
    return {key: _rebuild(value) for key, value in record.items()}


def _describe(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_describe, value))
    if type(value) is dict:
        return {"items": _describe(list(value.items()))}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return {"array": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number)):
        return {"dtype": np.dtype(value).str}
    if isinstance(value, gym.Box | gym.Discrete):
        return {"space": describe_space(value)}
    raise TypeError


def _rebuild(record: Any) -> Any:
    match record:
        case list() | tuple():
            return type(record)(map(_rebuild, record))
        case {"items": items}:
            return dict(_rebuild(items))
        case {"array": numbers, "dtype": dtype}:
            return np.array(numbers, dtype)[()]
        case {"dtype": dtype}:
            return np.dtype(dtype).type
        case {"space": space}:
            return rebuild_space(space)
        case {"unsaved": kind}:
            return Unsaved(kind)
    return record
