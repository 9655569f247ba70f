"""Chooses a trace's signal among the columns of a table with one row for each interval."""

import re
from pathlib import Path

import numpy as np

from rtaffinity.errors import InputError
from rtaffinity.phases.replay import Trace
from rtaffinity.phases.table import REMEDY, Table, key

_CLOCK = re.compile(
    r"(time|timestamp|date|datetime|elapsed|epoch|uptime|t|ts|seconds|sec|s|ms"
    r"|index|row|step|interval|sample|iteration|id|unnamed)?(_.*)?"
)


def read_trace(path: Path, column: str | None = None) -> Trace:
    """The signal is that column, or else cache misses per instruction, or else the CPU's, or the first."""
    table = Table(path)
    if column is not None:
        if (name := key(column)) not in table.keys:
            raise InputError(
                f"{table.header_place}: there is no column {column!r}", f"it has {', '.join(table.keys)}"
            )
    else:
        counts = [name for name in table.numeric_keys() if not _CLOCK.fullmatch(name)]
        if not counts:
            raise InputError(f"{table.header_place}: no column but the time holds numbers", REMEDY)
        misses = [name for name in counts if "miss" in name and "branch" not in name]
        instructions = [name for name in counts if name.startswith("instr")]
        if misses and instructions:
            work, traffic = table.numbers(instructions[0], misses[0])
            ratio = np.divide(traffic, work, out=np.zeros_like(work), where=work > 0)
            return Trace(f"{misses[0]} / {instructions[0]}", ratio, work, traffic)
        name = next((name for name in counts if "cpu" in name), counts[0])
    [signal] = table.numbers(name)
    return Trace(name, signal, np.ones_like(signal), signal)
