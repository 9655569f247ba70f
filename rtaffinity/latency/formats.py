"""What system tests print: plain samples, cyclictest's histogram and JSON, and rtla's histogram."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from rtaffinity.model.batch import Batch

MAX_SAMPLES = 10**15
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_SAMPLE = re.compile(rf"(\+?{_NUMBER}|inf)\s*(ns|us|µs|μs|ms|s)?", re.IGNORECASE)
_BARE_NUMBERS = re.compile(rb"(?:[0-9]{1,20}+(?:\.[0-9]{1,20}+)?+\r?\n)*+")
_PIECE_BYTES = 1 << 16
_HISTOGRAM_OPTION = re.compile(r" (?:-[A-Za-z]{0,9}[hH]|--histo)")
_UNIT_US = {"ns": 1e-3, "ms": 1e3, "s": 1e6}
_RTLA_HEADER = re.compile(r"^[ \t]*Index[ \t]+(?:IRQ|Thr|Usr|CPU)-", re.MULTILINE)
_CYCLICTEST_HEADER = re.compile(r"^# (?:Histogram|Max Latencies:)", re.MULTILINE)
_JSON_START = re.compile(r"^[ \t]*\{", re.MULTILINE)

_Buckets = Iterator[tuple[float, int]]


def parse_in_steps(text: str) -> Iterator[Batch | None]:
    """None after each short piece of work, and at last all threads or CPUs, pooled. Raises ValueError."""
    if "{" in text and (start := _JSON_START.search(text)):
        return _from_buckets(_cyclictest_json(text[start.start() :]))
    if "Index" in text and (start := _RTLA_HEADER.search(text)):
        return _from_buckets(_rtla(text[start.start() :].splitlines(), "Time unit is nanoseconds" in text))
    if "# " in text and _CYCLICTEST_HEADER.search(text):
        return _from_buckets(_cyclictest_histogram(text.splitlines()))
    return _from_samples(_plain(text))


def _from_samples(pieces: Iterable[NDArray[np.float64]]) -> Iterator[Batch | None]:
    samples = [np.empty(0)]
    for piece in pieces:
        samples.append(piece)
        yield None
    yield _result(*np.unique(np.concatenate(samples), return_counts=True))


def _from_buckets(buckets: _Buckets) -> Iterator[Batch | None]:
    counts: Counter[float] = Counter()
    for latency_us, count in buckets:
        if count < 0 or latency_us < 0:
            raise ValueError("its counts or latencies are negative or do not add up")
        counts[latency_us] += count
        yield None
    if counts.total() > MAX_SAMPLES:
        raise ValueError("it holds impossibly many samples")
    yield _result(np.array(list(counts), np.float64), np.array(list(counts.values()), np.int64))


def _result(latency_us: NDArray[np.float64], counts: NDArray[np.int64]) -> Batch:
    if not counts.any():
        raise ValueError("it holds no samples")
    return Batch(latency_us[counts > 0], counts[counts > 0])


def _plain(text: str) -> Iterator[NDArray[np.float64]]:
    """In pieces, so that a million samples never exist as Python objects at once."""
    stream, lines_before = io.BytesIO(text.encode()), 0
    while lines := stream.readlines(_PIECE_BYTES):
        piece = b"".join(lines)
        if _BARE_NUMBERS.fullmatch(piece):
            yield np.array(piece.split(), np.float64)
        else:
            samples = (_sample(line.decode(), lines_before + i) for i, line in enumerate(lines, 1))
            yield np.array([sample for sample in samples if sample is not None], np.float64)
        lines_before += len(lines)


def _sample(line: str, number: int) -> float | None:
    if not (sample := line.partition("#")[0].strip()):
        return None
    if not (match := _SAMPLE.fullmatch(sample)):
        raise ValueError(
            f"line {number} is {sample[:60]!r}, not a latency in µs; "
            "print one sample a line, or the histogram of `cyclictest -q -h` or of rtla"
        )
    return float(match[1]) * _UNIT_US.get((match[2] or "").lower(), 1)


def _cyclictest_json(text: str) -> _Buckets:
    try:
        report, _ = json.JSONDecoder().raw_decode(text.lstrip())
        if report.get("return_code", 0):
            raise ValueError(f"cyclictest reports the return code {report['return_code']}")
        unit_us = 1e-3 if report.get("resolution_in_ns") else 1
        for thread in report["thread"].values():
            histogram = {int(bucket) * unit_us: int(count) for bucket, count in thread["histogram"].items()}
            if (
                thread["cycles"]
                and not histogram
                and not _HISTOGRAM_OPTION.search(report.get("cmdline:", ""))
            ):
                raise ValueError("it has no histogram; run cyclictest with -h")
            yield from histogram.items()
            yield math.inf, int(thread["cycles"]) - sum(histogram.values())
    except (json.JSONDecodeError, RecursionError, OverflowError) as error:
        raise ValueError(f"its JSON is broken: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("its JSON is not what `cyclictest --json` writes") from error


def _cyclictest_histogram(lines: list[str]) -> _Buckets:
    footer = {name: values for name, _, values in (line.partition(":") for line in lines if line[:1] == "#")}
    if "# Histogram Overflows" not in footer or "# Min Latencies" not in footer:
        raise ValueError("the histogram ends before its count of overflows")
    threads = len(footer["# Min Latencies"].split())  # -H adds a column of sums, but not to this line.
    total = 0
    for line in lines:
        if line[:1].isdigit():
            bucket, *counts = _integers(line.split(), threads + 1)
            total += sum(counts[:threads])
            yield bucket, sum(counts[:threads])
    if "# Total" in footer and total != sum(_integers(footer["# Total"].split(), threads)[:threads]):
        raise ValueError("the histogram's rows do not add up to its total")
    yield math.inf, sum(_integers(footer["# Histogram Overflows"].split(), threads)[:threads])


def _rtla(lines: list[str], in_ns: bool) -> _Buckets:
    columns = lines[0].split()[1:]
    # Each activation is counted at every stage that it passes. The last stage is what a task would feel.
    stage = next(s for s in ("Usr", "Thr", "IRQ", "CPU") if any(name.startswith(s) for name in columns))
    chosen = [i for i, name in enumerate(columns) if name.startswith(stage)]
    rows: dict[str, int] = {}
    for label, *cells in filter(None, map(str.split, lines[1:])):
        if label == "ALL:":
            break
        if label.isdecimal() or label in ("over:", "count:"):
            counts = _integers(cells, len(columns))
            rows[label] = sum(counts[i] for i in chosen)
    if "over:" not in rows:
        raise ValueError("the histogram ends before its `over:` line; run rtla without --no-summary")
    overflows, count = rows.pop("over:"), rows.pop("count:", None)
    # Whether `count:` includes the overflows differs between rtla's tools and versions.
    if count not in (None, sum(rows.values()), sum(rows.values()) + overflows):
        raise ValueError("the histogram's rows do not add up to its count")
    width = math.gcd(*map(int, rows)) if len(rows) > 2 else 1  # rtla does not print it.
    for start, samples in rows.items():
        yield (int(start) + width - 1) * (1e-3 if in_ns else 1), samples  # The top of a wide bucket.
    yield math.inf, overflows


def _integers(words: Iterable[str], at_least: int) -> list[int]:
    words = list(words)
    if len(words) < at_least or not all(word.isdecimal() and len(word) < 19 for word in words):
        raise ValueError(f"{' '.join(words)[:60]!r} is not a row of {at_least} counts")
    return list(map(int, words))
