"""A simulated accelerator, so that device handling is tested where there is no GPU.

Its tensors hold CPU data but report another device. As on CUDA, they refuse to meet a CPU tensor (other than a scalar
or an index) or a CPU generator, and refuse to become NumPy arrays.
"""

import contextlib
import functools

import torch
from torch.overrides import TorchFunctionMode

SIMULATED = torch.device("mtia")  # any name that torch parses, and that the library does not treat specially
CPU = torch.device("cpu")
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "reshape_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}


def _owner(tensor):
    """What carries the mark. Views share their storage, and so their device."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _is_remote(tensor):
    return hasattr(_owner(tensor), "simulated")


def _leaves(items):
    for item in items:
        if isinstance(item, torch.Tensor | torch.Generator):
            yield item
        elif isinstance(item, list | tuple):
            yield from _leaves(item)


def _mark(result):
    for tensor in _leaves([result]):
        _owner(tensor).simulated = True
    return result


def _move(tensor, name, args, kwargs):
    if name == "cpu":
        device, dtype = CPU, None
    elif args and isinstance(args[0], torch.Tensor):
        device, dtype = SIMULATED if _is_remote(args[0]) else CPU, args[0].dtype
    else:
        device, dtype = torch._C._nn._parse_to(*args, **{key: kwargs[key] for key in kwargs.keys() - {"copy"}})[:2]
    remote = _is_remote(tensor) if device is None else device == SIMULATED
    moved = tensor.to(dtype or tensor.dtype, copy=kwargs.get("copy", False) or remote != _is_remote(tensor))
    return _mark(moved) if remote else moved


class _Accelerator(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("to", "cpu"):
            return _move(args[0], name, args[1:], kwargs)
        if name == "__get__":
            if _is_remote(args[0]) and function.__self__.__name__ in ("device", "is_cpu"):
                return function.__self__.__name__ == "device" and SIMULATED
            return _mark(function(*args)) if _is_remote(args[0]) else function(*args)
        leaves = list(_leaves([*args, *kwargs.values()]))
        marks = [isinstance(leaf, torch.Tensor) and _is_remote(leaf) for leaf in leaves]
        target = kwargs.get("device")
        remote = any(marks) if target is None else torch.device(target) == SIMULATED
        if target is not None:
            kwargs = kwargs | {"device": CPU}
            if name == "as_tensor" and remote != any(marks):
                function = functools.partial(torch.asarray, copy=True)
        if remote and name not in _MAY_MIX:
            self._check(name, args, kwargs, leaves, marks)
        result = function(*args, **kwargs)
        return _mark(result) if remote and name != "copy_" else result

    def _check(self, name, args, kwargs, leaves, marks):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("A tensor on the device cannot become a NumPy array.")
        if name in _INDEXING and marks[0]:
            return
        for leaf, mark in zip(leaves, marks, strict=True):
            if isinstance(leaf, torch.Generator) or not (mark or leaf.ndim == 0 or "device" in kwargs):
                raise RuntimeError(f"{name} got a CPU {type(leaf).__name__} beside tensors on the device.")


@contextlib.contextmanager
def using(name):
    """Yield the device that ``pytest --device`` names."""
    with _Accelerator() if name == "simulated" else contextlib.nullcontext():
        yield SIMULATED if name == "simulated" else torch.device(name)
