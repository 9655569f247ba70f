"""Latencies in fixed memory: buckets 1 % wide, from 0.1 µs to 100 s."""

import math

import numpy as np
from numpy.typing import NDArray

_LOWEST_US, _HIGHEST_US, _STEP = 0.1, 1e8, math.log(1.01)
_BEYOND = int(math.log(_HIGHEST_US / _LOWEST_US) / _STEP) + 1


class Histogram:
    """Each bucket also keeps its largest sample, so a percentile is a value that was really seen."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BEYOND + 1, np.int64)
        self._largest_us = np.zeros(_BEYOND + 1)

    def add(self, latency_us: NDArray[np.float64], counts: NDArray[np.int64] | None = None) -> None:
        steps = np.log(np.minimum(np.maximum(latency_us, _LOWEST_US), 2 * _HIGHEST_US) / _LOWEST_US) / _STEP
        buckets = np.minimum(steps, _BEYOND).astype(np.intp)
        np.add.at(self._counts, buckets, 1 if counts is None else counts)
        np.maximum.at(self._largest_us, buckets, latency_us)

    def merge(self, other: "Histogram") -> None:
        self._counts += other._counts
        np.maximum(self._largest_us, other._largest_us, out=self._largest_us)

    def largest_us(self, skipped: int = 0) -> float:
        """The largest sample that is left after skipping so many, or one at most 1 % above it."""
        from_top = np.cumsum(self._counts[::-1])
        return float(self._largest_us[::-1][np.argmax(from_top > skipped)])

    def buckets(self) -> tuple[tuple[float, int], ...]:
        """The largest sample and the count of each bucket in use; the last ends at 100 s."""
        used = self._counts > 0
        tops_us = np.minimum(self._largest_us[used], _HIGHEST_US)
        return tuple(zip(tops_us.tolist(), self._counts[used].tolist(), strict=True))
