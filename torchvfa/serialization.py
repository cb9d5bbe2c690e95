"""Objects that can be described as plain data and rebuilt from it, without pickle."""

import inspect
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_TORCH_CLASSES = "Sequential Linear Identity Flatten LayerNorm ReLU LeakyReLU ELU GELU SiLU Tanh Sigmoid Softplus"
_REGISTRY: dict[str, type] = {f"torch.nn.{name}": getattr(nn, name) for name in _TORCH_CLASSES.split()}


class Serializable:
    """Marks a class of this library as one that ``load`` may build.

    Such a class must keep each constructor argument in an attribute of the same name, where `describe` reads it.
    Subclasses defined outside torchvfa are never registered, so a file cannot choose what gets imported or called.
    Neither are base classes, which declare themselves with ``abstract=True``.
    """

    def __init_subclass__(cls, *, abstract: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if abstract or not cls.__module__.startswith("torchvfa."):
            return
        if _REGISTRY.get(cls.__name__, cls).__module__ != cls.__module__:
            raise TypeError(f"Saved files identify a class by its name alone, and the name {cls.__name__} is taken.")
        _REGISTRY[cls.__name__] = cls


class FittedModule(nn.Module):
    """A module whose buffers get their shapes from data. Loading a ``state_dict`` resizes them to the saved shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(FittedModule._before_load)

    def register_fitted(self, *names: str, dtype: torch.dtype = torch.float64) -> None:
        """Declare buffers that stay empty until a fit assigns to them."""
        for name in names:
            self.register_buffer(name, torch.empty(0, dtype=dtype))

    def _before_load(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        self._make_room(state, prefix)

    def _make_room(self, state: dict[str, Any], prefix: str) -> None:
        """Resize the buffers to the shapes in a ``state_dict`` that is about to be loaded."""
        for name, buffer in list(self.named_buffers(recurse=False, remove_duplicate=False)):
            if prefix + name in state:
                setattr(self, name, state[prefix + name].new_empty(state[prefix + name].shape, device=buffer.device))


def describe(value: Any, *, without: Collection[str] = ()) -> Any:
    """Turn ``value`` into a tree of class names and plain arguments that ``torch.load(weights_only=True)`` accepts.

    ``without`` names arguments of ``value`` itself to leave out.
    """
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return value
    if isinstance(value, Tensor | np.ndarray):
        return value.detach().cpu().clone() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
    if isinstance(value, list | tuple | nn.ModuleList):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {"items": {key: describe(item) for key, item in value.items()}}
    for name, cls in _REGISTRY.items():
        if type(value) is cls:
            arguments = {key: describe(item) for key, item in _arguments(value).items() if key not in without}
            return {"class": name, "arguments": arguments}
    return {"foreign": getattr(value, "__qualname__", type(value).__qualname__)}


def _arguments(part: Any) -> dict[str, Any]:
    if isinstance(part, nn.Sequential):
        return dict(part._modules)  # noqa: SLF001  (torch's `named_children` skips a repeated layer)
    names = [
        parameter.name
        for parameter in inspect.signature(type(part)).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    if isinstance(part, Serializable):
        return {name: getattr(part, name) for name in names}
    names = [name for name in names if name not in ("device", "dtype")]
    return {name: part.bias is not None if name == "bias" else getattr(part, name) for name in names}


def build(tree: Any) -> Any:
    """Rebuild what `describe` described, from registered classes only."""
    if isinstance(tree, list):
        return [build(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "items" in tree:
        return {key: build(item) for key, item in tree["items"].items()}
    cls = registered(tree)
    arguments = {key: build(item) for key, item in tree["arguments"].items()}
    return nn.Sequential(OrderedDict(arguments)) if cls is nn.Sequential else cls(**arguments)


def registered(tree: dict[str, Any]) -> type:
    """The class that a description names, or a ValueError if that class is not registered."""
    if tree.get("class") not in _REGISTRY:
        raise ValueError(
            f"The saved method uses {tree.get('foreign') or tree.get('class')}, which is not part of torchvfa. "
            "Build the method as you did for training and call load(path, into=method)."
        )
    return _REGISTRY[tree["class"]]
