"""Durations as people write and read them."""

import re
import unicodedata
from decimal import Decimal

MAX_DURATION_US = 366 * 86_400 * 10**6

_UNITS_US = {
    spelling: Decimal(size)
    for size, spellings in {
        "0.001": "ns nsec nsecs nanosecond nanoseconds",
        "1": "us μs usec usecs μsec microsecond microseconds",
        "1e3": "ms msec msecs millisecond milliseconds",
        "1e6": "s sec secs second seconds",
        "60e6": "m min mins minute minutes",
        "3600e6": "h hr hrs hour hours",
        "86400e6": "d day days",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:e[-+]?[0-9]{1,2})?"
_TERM = re.compile(rf"({_NUMBER}) *([^\W\d_]+) *")
_LONGEST_TEXT = 100


def parse_duration_us(text: str) -> float:
    """Read `250us`, `250 µs`, `0.25ms` or `1min 30s`. Raises ValueError for anything else, zero included."""
    # NFKC makes one letter of the micro sign and the Greek mu, and a space of a no-break space.
    plain = unicodedata.normalize("NFKC", text).strip().lower()
    if re.fullmatch(_NUMBER, plain):
        raise ValueError(f"{text!r} has no unit")
    if re.search(r"[0-9],[0-9]", plain):
        raise ValueError(f"the comma in {text!r} could mark decimals or thousands")
    if len(plain) > _LONGEST_TEXT or not re.fullmatch(f"(?:{_TERM.pattern})+", plain):
        raise ValueError(f"{text!r} is not a positive duration")
    total_us = Decimal()  # Exact, so that 0.07ms and 70us are the same float.
    for number, unit in _TERM.findall(plain):
        if unit not in _UNITS_US:
            raise ValueError(f"{unit!r} in {text!r} is not one of ns, us, ms, s, min, h and d")
        total_us += Decimal(number) * _UNITS_US[unit]
    if not 0 < total_us <= MAX_DURATION_US:
        raise ValueError(f"{text!r} is not a duration above zero and within a year")
    return float(total_us)


def format_duration(us: float) -> str:
    """Write `87.5 µs`, `1.25 ms` or `30 s`: three significant digits, which `parse_duration_us` reads."""
    for unit, size_us, limit in (("µs", 1, 1000), ("ms", 1e3, 1000), ("s", 1e6, 120), ("min", 6e7, 120)):
        if (rounded := float(f"{us / size_us:.3g}")) < limit:
            return f"{rounded:g} {unit}"
    return f"{float(f'{us / 36e8:.3g}'):g} h" if us < float("inf") else "∞"


def show_us(us: float | None) -> str | None:
    return None if us is None else format_duration(us)
