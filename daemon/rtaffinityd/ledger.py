"""How often each placement missed in each phase, as seen around the changes between phases."""

from collections import Counter, deque
from itertools import pairwise, takewhile
from typing import NamedTuple

from rtaffinity.node.memory import Held
from rtaffinity.phases.timing import CUE_MISSES
from rtaffinity.phases.track import Track
from rtaffinity.phases.tracker import SHOWN_WITHIN_S, Phase

_TICKS_KEPT = 300
_RATES_KEPT = 256
_BLUR_S = 0.2  # Misses this near a change may belong to either phase.
_TAIL_S = 5.0


class Entry(NamedTuple):
    """One tick."""

    time_s: float
    misses: int
    held: Held | None
    """What was in force; None under a search's trial."""


class Ledger:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=_TICKS_KEPT)
        self._rates: dict[tuple[Phase, object], float] = {}
        self._phase: Phase | None = None

    def add(self, entry: Entry, track: Track[Phase] | None) -> None:
        self.entries.append(entry)
        if track and track.label is not self._phase:
            if self._phase:
                self._book(self._phase, track.start_s - _TAIL_S, track.start_s - _BLUR_S)
            self._book(track.label, track.start_s + _BLUR_S, entry.time_s)
            self._phase = track.label

    def misses_per_s(self, phase: Phase, held: Held | None, if_unknown: float = 0.0) -> float:
        return self._rates.get((phase, _key(held)), if_unknown) if held else if_unknown

    def missed_since(self, time_s: float) -> list[Entry]:
        """The latest first."""
        recent = takewhile(lambda entry: entry.time_s > time_s, reversed(self.entries))
        return [entry for entry in recent if entry.misses]

    def _book(self, phase: Phase, from_s: float, until_s: float) -> None:
        seconds: dict[object, float] = {}
        misses: Counter[object] = Counter()
        for before, at in pairwise(self.entries):
            if at.held and at.held is before.held and from_s <= before.time_s and at.time_s <= until_s:
                key = _key(at.held)
                seconds[key] = seconds.get(key, 0.0) + at.time_s - before.time_s
                misses[key] += at.misses
        for key, span_s in seconds.items():
            # A moment without misses does not clear a placement, nor do one or two condemn it.
            if misses[key] >= CUE_MISSES or span_s > SHOWN_WITHIN_S:
                self._rates.pop((phase, key), None)
                self._rates[phase, key] = misses[key] / span_s if misses[key] >= CUE_MISSES else 0.0
        while len(self._rates) > _RATES_KEPT:
            del self._rates[next(iter(self._rates))]


def _key(held: Held) -> object:
    return frozenset(held.placement.items())
