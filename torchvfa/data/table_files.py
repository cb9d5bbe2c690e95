"""Reading the named columns of a CSV file, a Parquet file or a data frame."""

import csv
import difflib
import glob
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".txt", *_PARQUET)

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50  # the header is looked for among these


class Table(NamedTuple):
    """The cells of some columns, by name, and a function from a row's index to its location in the source."""

    cells: dict[str, np.ndarray]
    place: Callable[[int], str]


def read_frame(frame: Any, names: Sequence[str]) -> Table:
    """Columns of a pandas or Polars frame, or of a dict of arrays."""
    if not hasattr(frame, "columns") and not isinstance(frame, dict):
        raise TypeError(f"frame must be a pandas or Polars data frame, got {type(frame).__name__}.")
    found = list(frame if isinstance(frame, dict) else frame.columns)
    cells = {name: np.asarray(frame[found[place]]) for name, place in zip(names, _find(names, found), strict=True)}
    if len({column.shape for column in cells.values()}) > 1 or cells[names[0]].ndim != 1:
        raise ValueError("The columns must each hold one cell a row, and be of one length.")
    cells = {name: column.astype(object) if column.dtype.kind in "UT" else column for name, column in cells.items()}
    return Table(cells, "row {} (from 0)".format)


def read_file(path: Path, names: Sequence[str]) -> Table:
    """Columns of a CSV or Parquet file. Those of a CSV file are text."""
    try:
        import duckdb
    except ImportError as error:
        raise ImportError(f"CSV and Parquet files need an extra ({error}): pip install 'torchvfa[tables]'") from None
    pattern = glob.escape(str(path.resolve(strict=True)))
    try:
        with duckdb.connect() as connection:
            if path.suffix.lower() in _PARQUET:
                return _read_parquet(connection.read_parquet(pattern), names)
            return _read_csv(connection, path, pattern, names)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (duckdb.Error, csv.Error) as error:
        raise ValueError(" ".join(str(error).split("Possible")[0].split())) from None


def _read_parquet(relation: Any, names: Sequence[str]) -> Table:
    places = _find(names, relation.columns)
    # DuckDB needs a further package to hand over times with their zones.
    zoned = [str(relation.types[place]) == "TIMESTAMP WITH TIME ZONE" for place in places]
    selectors = [
        f"epoch_us(#{place + 1})" if zone else f"#{place + 1}" for place, zone in zip(places, zoned, strict=True)
    ]
    return Table(_fetch(relation, names, selectors), "row {} (from 0)".format)


def _read_csv(connection: Any, path: Path, pattern: str, names: Sequence[str]) -> Table:
    skip, separator, header = _find_header(path, names)
    places, columns = _find(names, header), {f"c{place}": "VARCHAR" for place in range(len(header) + 1)}
    # With one column to spare, a row with too many cells shows itself, and a separator at its end does no harm.
    options = {"header": False, "auto_detect": False, "null_padding": True, "parallel": False, "strict_mode": False}
    relation = connection.read_csv(
        pattern, skiprows=skip + 1, sep=separator, quotechar='"', escapechar='"', columns=columns, **options
    )

    def place(row: int) -> str:
        return f"line {next(itertools.islice(_lines_of_rows(path, skip, separator), row, None), '?')}"

    surplus = _fetch(relation, ["surplus"], [f"coalesce(trim(c{len(header)}), '') <> ''"])["surplus"]
    if surplus.any():
        raise ValueError(
            f"{place(int(surplus.argmax()))} has more cells than the header's {len(header)}. "
            f"A cell that holds {separator!r} must be in quotes."
        )
    return Table(_fetch(relation, names, [f"c{place}" for place in places]), place)


def _fetch(relation: Any, names: Sequence[str], selectors: Sequence[str]) -> dict[str, np.ndarray]:
    """The cells of the selected columns. Selectors are positional, so no column name enters an SQL query."""
    found = relation.project(", ".join(f"{selector} AS v{i}" for i, selector in enumerate(selectors))).fetchnumpy()
    cells: dict[str, Any] = {}
    for name, column in zip(names, found.values(), strict=True):
        cells[name] = np.where(column.mask, None, column.data) if np.ma.is_masked(column) else np.asarray(column)
    return cells


def _find_header(path: Path, names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The index, separator and cells of the header: the first line that holds the most of ``names``."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(file, _TITLE_LINES))
    if not any(line.strip() for line in lines):
        raise ValueError("it is empty.")
    wanted = {_key(name) for name in names}
    readings = [
        (skip, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for (skip, line), separator in itertools.product(enumerate(lines), _SEPARATORS)
    ]
    return max(readings, key=lambda reading: (len(wanted & {*map(_key, reading[2])}), len(reading[2]) > 1))


def _lines_of_rows(path: Path, skip: int, separator: str) -> Iterator[int]:
    """The line on which each row ends. Blank lines are skipped."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(itertools.islice(file, skip + 1, None), delimiter=separator)
        yield from (skip + 1 + reader.line_num for row in reader if row)


def _find(names: Sequence[str], found: Sequence[Any]) -> list[int]:
    """The index of each name in ``found``, matched exactly or else ignoring case and spaces."""
    places = []
    for name in names:
        matches = [place for place, other in enumerate(found) if other == name]
        matches = matches or [place for place, other in enumerate(found) if _key(other) == _key(name)]
        if len(matches) > 1:
            raise ValueError(f"There are {len(matches)} columns named {name!r}.")
        if not matches:
            close = "".join(f" Is it {one!r}?" for one in difflib.get_close_matches(str(name), [*map(str, found)], 1))
            raise ValueError(f"There is no column {name!r}. The columns are {', '.join(map(repr, found))}.{close}")
        places += matches
    return places


def _key(name: Any) -> str:
    return " ".join(str(name).split()).casefold()
