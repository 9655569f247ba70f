"""Tells lasting traffic from stray packets. Each change of mind costs a trial, so it changes seldom."""

import math
from dataclasses import dataclass

# Rates are clipped at the full rate before they are averaged, so that a burst counts by its length and
# not by its size. Traffic at the full rate is busy after 3 s, and idle 15 s after it ends.
_BUSY_LEVEL = 0.4
_IDLE_LEVEL = 0.05
_MEMORY_S = 5.0
_SHORTEST_FIRST_SAMPLE_S = 0.2


@dataclass
class Activity:
    full_hz: float
    read_at_s: float
    busy: bool = False
    rate_hz: float | None = None
    _level: float = 0.0

    def add(self, events: int, now_s: float) -> None:
        """Count what has happened since the last call."""
        elapsed_s = now_s - self.read_at_s
        if elapsed_s <= 0:
            return
        first = self.rate_hz is None and elapsed_s >= _SHORTEST_FIRST_SAMPLE_S
        weight = 1.0 if first else -math.expm1(-elapsed_s / _MEMORY_S)
        self.read_at_s = now_s
        self.rate_hz = events / elapsed_s
        self._level += weight * (min(self.rate_hz / self.full_hz, 1.0) - self._level)
        self.busy = self._level >= (_IDLE_LEVEL if self.busy else _BUSY_LEVEL)
