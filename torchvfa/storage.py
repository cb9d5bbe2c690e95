"""Saving and loading methods. A file holds tensors and plain data only, and never chooses what is imported."""

import dataclasses
import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

import torchvfa.envs  # noqa: F401  (a file may name their models and features)
from torchvfa.data.files import atomic_write
from torchvfa.data.normalizers import Normalizers, wrappers_of
from torchvfa.data.recipes import EnvRecipe, bare_id
from torchvfa.methods import Method
from torchvfa.migrations import FORMAT, check_format, upgrade_header
from torchvfa.serialization import build, describe

HEADER = "torchvfa"
_PREFIX = "method."  # where a loop's state_dict keeps its method


def header(method: Method) -> dict[str, Any]:
    """What a saved method and a Lightning checkpoint hold under `HEADER`, beside their ``state_dict``."""
    return {"format": FORMAT, "method": describe(method)}


def save(method: Method, path: str | os.PathLike[str]) -> None:
    """Write ``method`` to ``path``. An existing file is replaced only once the new one is complete."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be a torchvfa method, got {type(method).__name__}.")
    write({HEADER: header(method), "state_dict": method.state_dict(prefix=_PREFIX)}, path)


def write(contents: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """``torch.save``, atomically."""
    torch.save(contents, buffer := io.BytesIO())  # writing to a file, torch would report a full disk as "enforce fail"
    try:
        with atomic_write(Path(path).expanduser()) as file:
            file.write(buffer.getbuffer())
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}, so nothing was written to", str(path)) from None


def load(path: str | os.PathLike[str], *, into: Method | None = None) -> Method:
    """Read a method from a saved method, a Lightning checkpoint, or the newest checkpoint under a folder.

    Args:
        path: The file or folder.
        into: A method, built as for training, to load the learned state into. It is needed when the method or a part of
            it, such as its features, is not one of torchvfa's classes.
    """
    return restore(read(find(path)), into=into)


def load_env(path: str | os.PathLike[str], env: str | None = None, **kwargs: Any) -> gym.Env:
    """Rebuild a run's environment, with its arguments, its wrappers and its final normalisation statistics.

    Args:
        path: A checkpoint or a run's folder.
        env, kwargs: As for `recorded_env`.
    """
    return for_scoring(recorded_env(read(find(path))[HEADER], env, kwargs))


def for_scoring(recipe: EnvRecipe) -> gym.Env:
    """Make a recorded environment for evaluation, with its normalisation statistics frozen."""
    env = recipe()
    Normalizers(env).hold({})
    return env


def recorded_env(saved: dict[str, Any], env: str | None = None, kwargs: dict[str, Any] | None = None) -> EnvRecipe:
    """The recipe of the environment that a checkpoint's header records, or a ValueError if it cannot be rebuilt.

    Args:
        env: The id, which is required if it names a module to import. With the id of a different environment, the run's
            wrappers are kept, since they determine the method's input, and its arguments are dropped.
        kwargs: Arguments that replace the recorded ones.
    """
    recorded = saved.get("env")
    if env is None and recorded is None:
        raise ValueError("The file names no environment. Pass one as --env ID.")
    if env is None and ":" in str(recorded):  # a file must not choose what gets imported
        raise ValueError(
            f"The run's environment names a module, and a file is not trusted to import one: pass --env {recorded}."
        )
    recipe = (
        EnvRecipe.from_record(env or recorded, saved["recipe"]) if saved.get("recipe") else EnvRecipe(env or recorded)
    )
    if env and bare_id(env) != bare_id(recorded):
        with EnvRecipe(env, kwargs or {})() as other:
            built_in = {type(one).__name__ for one in wrappers_of(other)}
        known = tuple(one for one in recipe.wrappers if one.name not in built_in and not one.obstacle)
        recipe = dataclasses.replace(recipe, kwargs={}, wrappers=known)
    recipe = dataclasses.replace(recipe, kwargs=recipe.kwargs | (kwargs or {}))
    if recipe.obstacle:
        raise ValueError(
            f"The run's environment cannot be made from the file: {recipe.obstacle}. Build it in Python, or register "
            "it under an id of its own and pass --env MODULE:ID."
        )
    return recipe


def find(path: str | os.PathLike[str]) -> Path:
    """``path`` if it is a file, or else the newest checkpoint under it."""
    path = Path(path).expanduser()
    if path.is_file():
        return path
    checkpoints = list(path.rglob("*.ckpt"))
    if not checkpoints:
        found = "a folder with no .ckpt file" if path.exists() else "which does not exist"
        raise FileNotFoundError(f"path must be a saved method, a checkpoint or a run's folder, got {path}, {found}.")
    return max(checkpoints, key=lambda checkpoint: checkpoint.stat().st_mtime_ns)


def read(path: Path) -> dict[str, Any]:
    """The contents of a file that this library wrote, with its header upgraded to the current format."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            intact = archive.testzip() is None
        contents = torch.load(path, map_location="cpu", weights_only=True) if intact else None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError):
        contents = None
    if not isinstance(contents, dict) or not isinstance(contents.get(HEADER), dict) or "state_dict" not in contents:
        raise ValueError(f"{path} is not a torchvfa method or checkpoint, or it is truncated or damaged.")
    check_format(str(path), contents[HEADER].get("format"))
    return contents | {HEADER: upgrade_header(contents[HEADER])}


def restore(contents: dict[str, Any], *, into: Method | None = None) -> Method:
    """Rebuild the method from the contents that `read` returned."""
    tree = contents[HEADER]["method"]
    state = {
        key.removeprefix(_PREFIX): value for key, value in contents["state_dict"].items() if key.startswith(_PREFIX)
    }
    if into is None:
        with torch.random.fork_rng(devices=[]):  # layers draw initial weights, which the saved ones replace
            method = build(tree)
        if not isinstance(method, Method):
            raise ValueError(f"The file must describe a method, got {type(method).__name__}.")
        method.load_state_dict(state, assign=True)  # assigning keeps the saved dtypes
        return method
    if not isinstance(into, Method) or tree.get("class") not in (None, *(cls.__name__ for cls in type(into).__mro__)):
        raise TypeError(f"into must be a {tree.get('class', 'method')}, like the saved one, got {type(into).__name__}.")
    try:
        with into.transaction():
            into.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"into must be built like the saved method. {' '.join(str(error).split())}") from None
    return into
