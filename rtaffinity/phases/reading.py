"""Reads a trace from CSV: a header, then one row for each interval, in the order of time."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtaffinity.errors import InputError
from rtaffinity.phases.forecast import Floats
from rtaffinity.phases.replay import Trace
from rtaffinity.text import read_text

MAX_BYTES = 64 << 20
_FEWEST_ROWS = 4
_LARGEST = 1e30
_HEAD_LINES = 50
_DELIMITERS = ",;\t|"
_CLOCK = re.compile(r"(time|timestamp|date|datetime|t|ts|index|row|step|interval|seconds|sec|s|ms)?(_.*)?")
_GROUPING = str.maketrans("", "", " '’%")  # noqa: RUF001
_FORMS = {
    ".": re.compile(r"\+?(\d{1,3}(,\d{3})+|\d*)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"\+?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d+)?"),
}
_SUMMARIES = {"total", "totals", "sum", "mean", "average", "min", "max"}
_REMEDY = "give a header, and then one row of rates or counts for each interval"


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def read_trace(path: Path, column: str | None = None) -> Trace:
    """The signal is that column, or else cache misses per instruction, or else the CPU's, or the first."""
    header, rows = _table(path)
    keys = [_key(name) for name in header.cells]

    def values(at: int) -> Floats:
        if keys.count(keys[at]) > 1:
            raise InputError(f"{path}:{header.line}: two columns are named {keys[at]}", "rename one")
        return _numbers(path, keys[at], at, rows)

    if column is not None:
        if _key(column) not in keys:
            raise InputError(
                f"{path}:{header.line}: there is no column {column!r}", f"it has {', '.join(keys)}"
            )
        at = keys.index(_key(column))
    else:
        counts = [at for at, key in enumerate(keys) if not _CLOCK.fullmatch(key) and _is_numeric(at, rows)]
        if not counts:
            raise InputError(f"{path}:{header.line}: no column but the time holds numbers", _REMEDY)
        misses = [at for at in counts if "miss" in keys[at] and "branch" not in keys[at]]
        instructions = [at for at in counts if keys[at].startswith("instr")]
        if misses and instructions:
            work, traffic = values(instructions[0]), values(misses[0])
            ratio = np.divide(traffic, work, out=np.zeros_like(work), where=work > 0)
            return Trace(f"{keys[misses[0]]} / {keys[instructions[0]]}", ratio, work, traffic)
        at = next((at for at in counts if "cpu" in keys[at]), counts[0])
    signal = values(at)
    return Trace(keys[at], signal, np.ones_like(signal), signal)


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _table(path: Path) -> tuple[_Row, list[_Row]]:
    lines = unicodedata.normalize("NFKC", read_text(path, "trace", MAX_BYTES)).split("\n")
    try:
        delimiter = max(_DELIMITERS, key=lambda one: _fit(list(islice(_rows(lines, one), _HEAD_LINES)), one))
        rows = list(_rows(lines, delimiter))
    except csv.Error as error:
        raise InputError(f"{path}: it is not CSV: {error}", "look for a quote that is never closed") from None
    # Titles and notes may stand above the header, and a row of units below it.
    widest = max((row.filled for row in rows[:_HEAD_LINES]), default=0)
    first = next((at for at, row in enumerate(rows) if _is_data(row, widest)), len(rows))
    if len(rows) - first < _FEWEST_ROWS:
        raise InputError(
            f"{path}: it has {len(rows) - first} rows of numbers, and needs {_FEWEST_ROWS}", _REMEDY
        )
    if first == 0:
        raise InputError(f"{path}:{rows[0].line}: it has no header", _REMEDY)
    has_units = first > 1 and rows[first - 2].filled >= max(widest, 2)
    header = rows[first - 1 - has_units]
    body = [row for row in rows[first:] if row.cells != header.cells]
    while body and any(_key(cell) in _SUMMARIES for cell in body[-1].cells):
        body.pop()
    for row in body:
        if any(row.cells[len(header.cells) :]):
            raise InputError(
                f"{path}:{row.line}: it has {len(row.cells)} fields, and the header has {len(header.cells)}",
                "quote numbers that hold a comma",
            )
    return header, body


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[_Row]:
    uncommented = ("" if line.startswith(("# ", "##", "```")) else line for line in lines)
    reader = csv.reader(uncommented, delimiter=delimiter, skipinitialspace=True)
    rows = (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return (row for row in rows if row.filled)


def _fit(rows: list[_Row], delimiter: str) -> tuple[int, bool]:
    """How many rows it cuts alike. A comma loses a tie, as it may be a number's."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    count = max(widths.values(), default=0)
    return count, bool(count) and delimiter != ","


def _is_data(row: _Row, widest: int) -> bool:
    numbers = sum(map(_is_number, row.cells))
    return numbers > 0 and (numbers == row.filled or row.filled > widest / 2)


def _is_number(cell: str) -> bool:
    return any(_parse(cell.removeprefix("-"), point) is not None for point in _FORMS)


def _is_numeric(at: int, rows: list[_Row]) -> bool:
    return any(_is_number(row.cells[at]) for row in rows[:_HEAD_LINES] if at < len(row.cells))


def _parse(cell: str, point: str) -> float | None:
    text = cell.translate(_GROUPING)
    if not _FORMS[point].fullmatch(text):
        return None
    try:
        return float(text.replace("," if point == "." else ".", "").replace(",", "."))
    except ValueError:
        return None


def _numbers(path: Path, name: str, at: int, rows: list[_Row]) -> Floats:
    """One column has one decimal mark: the point, unless only the comma fits all its cells."""
    cells = [row.cells[at] if at < len(row.cells) else "" for row in rows]
    faults = []
    for point in _FORMS:
        numbers = np.array([_parse(cell, point) for cell in cells], dtype=np.float64)
        if not len(bad := np.flatnonzero(~(numbers < _LARGEST))):
            return numbers
        faults.append(int(bad[0]))
    fault = max(faults)
    found = f"{cells[fault][:40]!r} is not a rate or a count" if cells[fault] else "the value is missing"
    raise InputError(
        f"{path}:{rows[fault].line}: {name}: {found}", "give a number of 0 or more, or remove the row"
    )
