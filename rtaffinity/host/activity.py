"""Tells lasting traffic from stray packets. Each change of mind costs a trial, so it changes seldom."""

import math
from dataclasses import dataclass

# Rates are clipped before they are averaged, so that a burst counts by its length and not by its size.
# Traffic of 100 Hz or more is busy after 3 s, and idle 15 s after it ends.
_CLIP_HZ = 100.0
_BUSY_HZ = 40.0
_IDLE_HZ = 5.0
_MEMORY_S = 5.0


@dataclass
class Activity:
    read_at_s: float
    busy: bool = False
    rate_hz: float | None = None
    _level_hz: float = 0.0

    def add(self, events: int, now_s: float) -> None:
        """Count what has happened since the last call."""
        elapsed_s = now_s - self.read_at_s
        if elapsed_s <= 0:
            return
        weight = 1.0 if self.rate_hz is None else -math.expm1(-elapsed_s / _MEMORY_S)
        self.read_at_s = now_s
        self.rate_hz = events / elapsed_s
        self._level_hz += weight * (min(self.rate_hz, _CLIP_HZ) - self._level_hz)
        self.busy = self._level_hz >= (_IDLE_HZ if self.busy else _BUSY_HZ)
