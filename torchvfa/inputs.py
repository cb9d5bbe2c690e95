"""Conversion and checking of arguments. Every public function validates its input with these."""

import math
import numbers
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

# Where a container states its limit, under cgroup v2 and v1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def as_tensor(name: str, value: Any, *, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
    """Convert a tensor, array, list, data frame or SciPy sparse matrix to a floating-point tensor.

    Without ``dtype``, float32 stays float32 and every other type becomes float64. The result may share memory with
    ``value``, so callers must not write to it.
    """
    if not isinstance(value, Tensor):
        value = _from_scipy(name, value) if hasattr(value, "tocoo") else _from_array(name, value)
    if value.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}.")
    return value.to(device, dtype or (torch.float32 if value.dtype == torch.float32 else torch.float64))


def _from_array(name: str, value: Any) -> Tensor:
    try:
        array = np.asarray(value)
        if value is None or array.dtype.kind not in "biufO":
            raise ValueError(f"found {'None' if value is None else array.dtype.name}")
        array = array.astype(np.float32 if array.dtype == np.float32 else np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of real numbers: {error}.") from None
    shareable = array.flags.writeable and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return torch.from_numpy(array if shareable else array.copy())


def _from_scipy(name: str, value: Any) -> Tensor:
    matrix = value.tocoo()
    indices = torch.from_numpy(np.stack(matrix.coords).astype(np.int64))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch's notice about invariant checks
        return torch.sparse_coo_tensor(indices, _from_array(name, matrix.data), matrix.shape).coalesce()


def as_matrix(
    name: str,
    value: Any,
    *,
    rows: int | None = None,
    columns: int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Convert to a finite matrix with at least one row. A vector is read as one column."""
    matrix = as_tensor(name, value, dtype=dtype, device=device)
    found = tuple(matrix.shape)
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    if matrix.ndim != 2 or rows not in (None, matrix.shape[0]) or columns not in (None, matrix.shape[1]):
        raise ValueError(f"{name} must have shape ({rows or 'n'}, {columns or 'd'}), got {found}.")
    if 0 in matrix.shape:
        raise ValueError(f"{name} must have at least one row and one column, got shape {found}.")
    return check_finite(name, matrix)


def as_vector(
    name: str,
    value: Any,
    *,
    length: int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Convert to a finite vector. An ``(n, 1)`` column is read as ``(n,)``, so that it can never broadcast."""
    vector = as_tensor(name, value, dtype=dtype, device=device)
    found = tuple(vector.shape)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1 or length not in (None, len(vector)):
        raise ValueError(f"{name} must have shape ({'n' if length is None else length},), got {found}.")
    return check_finite(name, vector)


def as_flags(name: str, value: Any, *, length: int | None = None, device: torch.device | None = None) -> Tensor:
    """Convert booleans, or zeros and ones, to a boolean vector."""
    vector = as_vector(name, value, length=length, device=device)
    check_entries(name, vector, (vector == 0) | (vector == 1), "booleans, or 0 and 1")
    return vector.bool()


def as_indices(
    name: str, value: Any, *, length: int | None = None, below: int | None = None, device: torch.device | None = None
) -> Tensor:
    """Convert whole numbers in ``[0, below)`` to an int64 vector."""
    vector = as_vector(name, value, length=length, dtype=torch.float64, device=device)
    valid = (vector >= 0) & (vector < (2.0**63 if below is None else below)) & (vector == vector.round())
    check_entries(name, vector, valid, "whole numbers from 0" + ("" if below is None else f" to {below - 1}"))
    return vector.long()


def as_states(name: str, value: Any, size: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Convert to a finite ``(..., size)`` tensor. States with one variable may leave out the last axis."""
    states = as_tensor(name, value, dtype=dtype)
    if size == 1 and states.shape[-1:] != (1,):
        states = states[..., None]
    if states.shape[-1:] != (size,):
        raise ValueError(f"{name} must have shape (..., {size}), got {tuple(states.shape)}.")
    return check_finite(name, states)


def check_entries(name: str, tensor: Tensor, valid: Tensor, expected: str) -> None:
    """Raise a ValueError that quotes the first invalid entry, unless ``valid`` holds for every entry."""
    if _has_values(valid) and not valid.all():
        index = (~valid).nonzero()[0].tolist()
        place = f" at index {index[0] if len(index) == 1 else tuple(index)}" if index else ""
        raise ValueError(f"{name} must hold {expected}, got {tensor[tuple(index)].item():g}{place}.")


def check_finite(name: str, tensor: Tensor) -> Tensor:
    """Return a dense or sparse ``tensor`` if it holds no NaN or infinity."""
    if not _has_values(tensor):
        return tensor
    values = (tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()).detach()
    if not math.isfinite(values.sum()):  # the sum is the fast test, but finite values can overflow it
        check_entries(name, values, values.isfinite(), "finite numbers (no NaN or infinity)")
    return tensor


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False
) -> float:
    """Return ``value`` as a finite float in ``[low, high]``, or in ``(low, high]`` if ``strict``."""
    number = _scalar(value)
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    number = float(number)
    if not (math.isfinite(number) and low <= number <= high) or (strict and number == low):
        interval = f"{'(' if strict or low == -math.inf else '['}{low:g}, {high:g}{')' if high == math.inf else ']'}"
        raise ValueError(f"{name} must be a finite number in {interval}, got {number:g}.")
    return number


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` as an int that is at least ``minimum``."""
    count = _scalar(value)
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if int(count) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {count}.")
    return int(count)


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    """Return ``value`` if it is one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def check_callable(name: str, value: Any) -> Any:
    """Return ``value`` if it can be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a module or a function, got {type(value).__name__}.")
    return value


def total_memory() -> int:
    """The bytes of main memory that this process may use: the machine's, or its container's limit if that is less."""
    limits = (path.read_text().strip() for path in _MEMORY_LIMITS if os.access(path, os.R_OK))
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def check_memory(what: str, entries: int, remedy: str, *, device: torch.device | None = None) -> None:
    """Raise a MemoryError if ``entries`` float64 numbers would take over 80% of the device's memory."""
    if device is not None and device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = total_memory()
    if 8 * entries > 0.8 * total:
        raise MemoryError(
            f"{what} needs {8 * entries / 1e9:,.1f} GB, and the total memory is {total / 1e9:,.1f} GB. {remedy}"
        )


def input_dtype(function: Any, default: torch.dtype = torch.float64) -> torch.dtype:
    """The dtype in which to pass states to a user's callable: a module's own, or else ``default``."""
    if isinstance(function, torch.nn.Module):
        for tensor in (*function.parameters(), *function.buffers()):
            if tensor.is_floating_point():
                return tensor.dtype
    return default


def _has_values(tensor: Tensor) -> bool:
    """False under tracing or ``vmap``, where code may not branch on a tensor's values."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor).ndim == tensor.ndim


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | np.ndarray) and value.ndim == 0 else value
