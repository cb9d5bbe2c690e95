"""Checks that a resumed run has the same environment and the same kind of method as its checkpoint."""

import math
from typing import Any

from torch import Tensor

from torchvfa.data.recipes import EnvRecipe, bare_id


def check_same_task(saved: dict[str, Any], present: EnvRecipe | None) -> None:
    """Raise unless the environment is the one in a checkpoint's header."""
    recorded = saved.get("recipe") and EnvRecipe.from_record(saved["env"], saved["recipe"])
    same_id = bare_id(saved["env"]) == bare_id(present.id if present else None)
    if not same_id or (present and recorded and present.task != recorded.task):
        raise ValueError(f"env must be {recorded or saved['env']}, as in the checkpoint, got {present}.")


def check_same_parts(saved: Any, present: Any) -> None:
    """Raise if the method differs from the checkpoint's in a way that loading the checkpoint would silently undo.

    Plain options, such as ``lam``, may change on resume. The class, the capacity and submodules such as the features
    may not, because their state is loaded.
    """
    names = [tree.get("class") or tree.get("foreign") for tree in (saved, present)]
    if names[0] != names[1]:
        raise ValueError(f"The checkpoint holds a {names[0]}, but the loop's method is a {names[1]}.")
    for key, part in saved.get("arguments", {}).items():
        if (isinstance(part, dict) or key == "capacity") and not _same(part, present["arguments"][key]):
            raise ValueError(f"The method's {key} differs from the checkpoint's, and cannot change on resume.")


def _same(first: Any, second: Any) -> bool:
    first, second = (tree.tolist() if isinstance(tree, Tensor) else tree for tree in (first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, float) and isinstance(second, float):  # float32 widths do not survive inversion exactly
        return math.isclose(first, second, rel_tol=1e-6)
    return first == second
