"""Reading one column of a table as numbers, flags, times or labels, whichever way its cells are spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np

from torchvfa.data.names import folded

_BLANK = {"", "nan", "nat", "<na>", "n/a", "#n/a", "null"}
_NO_NUMBER = _BLANK | {"na", "none", "-", "--", "?", "."}  # in a column of text these may be labels
_FLAGS = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)
_DECORATION = re.compile(r"[\s'’$€£¥]")
_NUMBERS = {  # by decimal mark. The other mark may group thousands
    mark: re.compile(rf"[+-]?((\d+|[1-9]\d{{0,2}}(\{other}\d{{3}})+)(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?")
    for mark, other in (".,", ",.")
}
_DAYS = [mark.join(order) for mark in "-/." for order in (("%Y", "%m", "%d"), ("%Y", "%m"))]
_DAYS += [mark.join((*order, year)) for year in ("%Y", "%y") for mark in "/.-" for order in permutations(("%d", "%m"))]
_DAYS += [day.format(month) for day in ("%d {} %Y", "{} %d %Y", "%d-{}-%Y", "%d-{}-%y") for month in ("%b", "%B")]
_CLOCKS = [clock + half for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f") for half in ("", "%z")]
_CLOCKS += ["%I:%M %p", "%I:%M:%S %p"]
_SAMPLE = 200  # cells that are inspected to infer a column's type


class Column:
    """A named column. Each method returns an array with an entry for each row, and raises on an unreadable cell.

    Args:
        name: For messages.
        cells: Numbers, booleans, times or text. None and NaN are missing.
        place: A function from a row's index to its location, such as "line 12".
        decimal: The decimal mark of numbers in text, if the user gave it.
    """

    def __init__(self, name: str, cells: np.ndarray, place: Callable[[int], str], decimal: str | None = None) -> None:
        self.name, self._cells, self._place, self._decimal = name, cells, place, decimal

    def error(self, row: int, cause: str) -> ValueError:
        """The error for one cell."""
        cell = self._cells[row : row + 1].tolist()[0]
        shown = "is empty" if self.blank[row] else f"holds {cell!r}"
        return ValueError(f"Column {self.name!r}, {self._place(int(row))}, {shown}: {cause}.")

    @cached_property
    def blank(self) -> np.ndarray:
        """Which cells are missing."""
        if self._plain is not None:
            return np.isnan(self._plain)
        return np.isnat(self._cells) if self._cells.dtype.kind in "mM" else self._each(_is_blank).astype(bool)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column holds numbers or flags. The majority decides, so one stray word is an error."""
        if self._plain is not None:
            return True
        texts = [text for text in self._sample if text.lower() not in _NO_NUMBER]
        numbers = sum(any(_number(text, mark) is not None for mark in ".,") for text in texts)
        return 2 * numbers > len(texts) or self.is_flags

    @cached_property
    def is_flags(self) -> bool:
        """Whether every cell is a word for true or false."""
        if self._cells.dtype.kind != "O" or self._plain is not None:
            return self._cells.dtype.kind == "b"
        return all(text.lower() in _FLAGS or _is_blank(text) for text in self._distinct[0])

    def numbers(self) -> np.ndarray:
        """Float64, with NaN for a missing cell."""
        values = self._parsed_numbers() if self._plain is None else self._plain
        if (infinite := np.isinf(values)).any():
            raise self.error(infinite.argmax(), "it must be a finite number")
        return values

    def flags(self) -> np.ndarray:
        """Zero or one, with NaN for a missing cell."""
        values = self.numbers()
        if (other := (values != 0) & (values != 1) & ~np.isnan(values)).any():
            raise self.error(other.argmax(), "it must be true or false, or 1 or 0")
        return values

    def labels(self) -> tuple[list[str], np.ndarray]:
        """The distinct texts in order, and each cell's index among them, or NaN. A label's spellings count as one."""
        texts, codes = self._distinct
        keys = [folded(text) for text in texts]
        counts = Counter(dict(enumerate(np.bincount(codes).tolist())))
        usual = {keys[code]: texts[code] for code, _ in reversed(counts.most_common()) if not _is_blank(texts[code])}
        labels = sorted(usual.values())
        index = {label: place for place, label in enumerate(labels)}
        return labels, np.array([index.get(usual.get(key, ""), np.nan) for key in keys], float)[codes]

    def ids(self) -> np.ndarray:
        """A number for each distinct value, in order. Long ids stay distinct, though float64 would merge them."""
        if self._cells.dtype.kind != "O":
            return np.unique(self._cells, return_inverse=True)[1]
        texts, codes = self._distinct
        return np.unique([text.rjust(40) for text in texts], return_inverse=True)[1][codes]

    def times(self) -> np.ndarray:
        """Numbers that order the cells in time, and whose differences are durations."""
        if self._cells.dtype.kind in "mMiu":
            return self._cells.astype(np.int64)
        if self.is_numeric:
            return self.numbers()
        try:
            return self._each(lambda text: 0 if _is_blank(text) else _seconds(datetime.fromisoformat(text)))
        except ValueError:
            return self._spelled_times()

    @cached_property
    def _plain(self) -> np.ndarray | None:
        """The cells as numbers, if Python reads them all. That is the usual case, and needs no loop."""
        text = self._cells.dtype.kind == "O"
        if self._cells.dtype.kind in "mM" or (text and self._decimal == ","):
            return None
        try:
            return None if text and any("_" in cell for cell in self._sample) else self._cells.astype(np.float64)
        except (TypeError, ValueError):
            return None

    @cached_property
    def _sample(self) -> list[str]:
        return [_text(cell) for cell in self._cells[:: max(len(self._cells) // _SAMPLE, 1)]]

    @cached_property
    def _distinct(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells as text, and each cell's index among them."""
        index: dict[str, int] = {}
        codes = np.array([index.setdefault(_text(cell), len(index)) for cell in self._cells], np.int64)
        return list(index), codes

    def _each(self, read: Callable[[str], Any]) -> np.ndarray:
        texts, codes = self._distinct
        return np.array([read(text) for text in texts])[codes]

    def _parsed_numbers(self) -> np.ndarray:
        readings = [self._each(lambda text: _cell_number(text, mark)) for mark in self._decimal or ".,"]  # noqa: B023
        readings.sort(key=lambda values: np.count_nonzero(np.isinf(values)))
        best, other = readings[0], readings[-1]
        if (unread := np.isinf(best)).any():
            raise self.error(unread.argmax(), "it must be a number, spelled like the others")
        if not np.isinf(other).any() and (differs := (best != other) & ~np.isnan(best)).any():
            raise self.error(
                differs.argmax(), "its mark may be a decimal point or group thousands. Give decimal as . or ,"
            )
        return best

    def _spelled_times(self) -> np.ndarray:
        """Times in any usual spelling. Where day and month could be swapped, both readings must give one order."""
        first = int(self.blank.argmin())
        days = [day for day in ["", *_DAYS] if _time(_text(self._cells[first]), _forms(day)) is not None]
        readings = []
        for forms in map(_forms, days):
            readings.append(self._each(lambda text: 0 if _is_blank(text) else _time(text, forms)).astype(float))  # noqa: B023
        whole = [times for times in readings if not np.isnan(times).any()]
        if not whole:
            row = max((int(np.isnan(times).argmax()) for times in readings), default=first)
            raise self.error(row, "it must be a number, or a date spelled like the others, such as 2024-03-31 14:00")
        ranks = [np.unique(times, return_inverse=True)[1] for times in whole]
        if (differs := ranks[0] != ranks[-1]).any():
            raise self.error(differs.argmax(), "the day or the month may come first. Write dates as 2024-03-31")
        return min(whole, key=np.ptp)


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).replace("\0", "").strip()  # fixed-width exports pad with NUL


def _is_blank(text: str) -> bool:
    return text.lower() in _BLANK


def _number(text: str, mark: str) -> float | None:
    text = _DECORATION.sub("", unicodedata.normalize("NFKC", text)).lower().replace("−", "-")
    text = f"-{text[:-1]}" if text.endswith("-") else text
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    digits = text.removesuffix("%")
    if not _NUMBERS[mark].fullmatch(digits):
        return None
    return float(digits.replace("," if mark == "." else ".", "").replace(",", ".")) / (1 if digits == text else 100)


def _cell_number(text: str, mark: str) -> float:
    """NaN for a missing cell, and infinity for one that cannot be read."""
    number = _FLAGS.get(text.lower(), np.nan if text.lower() in _NO_NUMBER else _number(text, mark))
    return np.inf if number is None else number


def _forms(day: str) -> list[str]:
    return [f"{day} {clock}".strip() for clock in ["", *_CLOCKS]]


def _time(text: str, forms: list[str]) -> float | None:
    """The seconds of ``text`` in the first of ``forms`` that fits, which moves to the front for the next cell."""
    text = " ".join(text.removesuffix(" UTC").replace(",", " ").split())
    for place, form in enumerate(forms):
        try:
            moment = datetime.strptime(text, form)
        except ValueError:
            continue
        forms.insert(0, forms.pop(place))
        return _seconds(moment)
    return None


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
