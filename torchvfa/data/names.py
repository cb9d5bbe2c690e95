"""Matching data frames and records to state variables by name."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Categories = dict[str, list[str]]


def names_of(value: Any) -> list[str] | None:
    """The column names of a data frame, or the keys of a record such as a dict or a pandas row, if they are text."""
    keys = getattr(value, "columns", None)
    if keys is None and hasattr(value, "keys"):
        keys = value.keys()
    names = [] if keys is None else list(keys)
    return names if names and all(isinstance(name, str) for name in names) else None


def match_names(wanted: Sequence[str], found: Sequence[str]) -> list[str] | None:
    """``wanted`` as ``found`` spells them, which may be with one prefix or suffix such as ``next_``, or else None."""
    affixes = [("", "")] + [name.rpartition(wanted[0])[::2] for name in found if len(found) == len(wanted)]
    spellings = ([f"{prefix}{name}{suffix}" for name in wanted] for prefix, suffix in affixes)
    return next((names for names in spellings if set(names) <= set(found)), None)


def folded(text: str) -> str:
    """The normal form of a label. Case matters only in codes of a letter or two, such as mW and MW."""
    text = " ".join(unicodedata.normalize("NFKC", text).split()).removesuffix(".")
    return text.casefold() if len(text) > 2 else text


def indicator_name(column: str, category: str) -> str:
    """The name of the state variable that is 1 where ``column`` holds ``category``."""
    return f"{column}={category}"


def source_columns(names: Sequence[str], categories: Categories | None) -> list[str]:
    """The column that each state variable comes from."""
    owners = {indicator_name(column, one): column for column, all_ in (categories or {}).items() for one in all_}
    return [owners.get(name, name) for name in names]


def by_name(value: Any, names: Sequence[str], categories: Categories | None) -> Any:
    """The ``(n, d)`` states of a frame, or the ``(d,)`` state of a record. Anything without names is unchanged."""
    columns = list(dict.fromkeys(source_columns(names, categories)))
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], Mapping):
            return np.stack([by_name(record, names, categories) for record in value])
        if len(value) == len(columns) and any(isinstance(cell, str) for cell in value):
            value = dict(zip(columns, value, strict=True))
    found = names_of(value)
    if found is None:
        return value
    spelled = match_names(columns, found)
    if spelled is None:
        missing = ", ".join(repr(column) for column in columns if column not in found)
        raise ValueError(f"The state lacks {missing}. It needs the columns {columns}, and has {found}.")
    parts = [
        _coordinates(column, np.asarray(value[key]), (categories or {}).get(column))
        for column, key in zip(columns, spelled, strict=True)
    ]
    return np.concatenate(parts, -1)


def _coordinates(column: str, cells: np.ndarray, categories: list[str] | None) -> np.ndarray:
    if categories is None:
        try:
            numbers = cells.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The state's {column!r} must hold numbers: {error}.") from None
        if not np.isfinite(numbers).all():
            raise ValueError(f"The state's {column!r} must hold finite numbers, got a missing value, NaN or infinity.")
        return numbers[..., None]
    texts, codes = np.unique(cells.astype(str), return_inverse=True)
    known = np.array([folded(text) for text in texts.tolist()], str)[:, None] == np.array([*map(folded, categories)])
    indicators = known[codes.reshape(cells.shape)]
    unknown = ~indicators.any(-1)
    if unknown.any():
        raise ValueError(f"The state's {column!r} must be one of {categories}, got {cells[unknown].tolist()[0]!r}.")
    return indicators.astype(np.float64)
