"""Find the period of a thread, and which of its activations start a cycle. Times are in nanoseconds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from rtaffinity.latency.trace.activations import Activation

_MIN_EXACT_CYCLES = 8
_MIN_CYCLES = 24  # Random wake-ups do not keep a beat for this long.
_MAX_EXACT_STEPS = 24
_MAX_STEPS = 8
_MOST = 0.8
_NEAR_MISS_NS = 2000
_WORST_OVERRUN = 5  # Periods. A thread that is slower still is more likely idling on a heartbeat.
PAUSE_TOLERANCE = 0.1

_Times = NDArray[np.int64]


class Pace(Enum):
    EXACT = auto()
    """Absolute timers, whole periods apart: clock_nanosleep(TIMER_ABSTIME), timerfd."""
    TIMED = auto()
    """Timers that aim at a beat: sleep(next - now)."""
    PAUSED = auto()
    """The same pause after each cycle, as in a usleep loop. There is no beat to be late for."""
    DRIVEN = auto()
    """Woken by something else, such as packets, whose clock may drift against ours."""


@dataclass(frozen=True, slots=True)
class Rhythm:
    pace: Pace
    period: int
    tolerance: int
    steps: int = 1
    """The activations in a cycle that blocks no more than usual."""
    pause: int = 0

    @classmethod
    def assumed(cls, period: int) -> "Rhythm":
        """For a thread that should have this period, but does not show it."""
        return cls(Pace.DRIVEN, period, period // 10)

    @property
    def own_beat(self) -> bool:
        return self.pace in (Pace.EXACT, Pace.TIMED)

    def on_beat(self, elapsed: int) -> bool:
        """Whether `elapsed` is one or more whole periods."""
        periods, rest = divmod(elapsed + self.tolerance, self.period)
        return periods > 0 and rest <= 2 * self.tolerance

    def is_overrun_of(self, earlier: "Rhythm") -> bool:
        """A loop that is behind skips the sleep between its cycles, and seems driven by what it blocks on."""
        lost_a_sleep = earlier.own_beat or self.steps < earlier.steps
        is_slower = 1.01 < self.period / earlier.period < _WORST_OVERRUN
        return self.pace is Pace.DRIVEN and earlier.pace is not Pace.PAUSED and lost_a_sleep and is_slower

    def fits(self, period: int) -> bool:
        """Whether this is what the operator means by `period`."""
        if self.pace is Pace.PAUSED:  # Such a loop always takes longer than its author says.
            return self.pause <= 1.02 * period and (
                self.pause >= 0.9 * period or 0.9 < self.period / period < 1.25
            )
        return abs(self.period - period) <= (0.02 if self.pace is Pace.EXACT else 0.1) * period


def detect(history: Sequence[Activation]) -> tuple[Rhythm, list[int]] | None:
    """The rhythm, and the indices of the activations that start its cycles."""
    if len(history) <= _MIN_EXACT_CYCLES:
        return None
    columns = np.array([(a.release, a.slept, a.pause, a.timed, a.late) for a in history])
    release, slept, pause, timed, late = columns.T
    asleep = release - np.concatenate([release[:1], slept[:-1]])
    asked, by_timer, woken = (np.flatnonzero(chosen) for chosen in (timed | late, timed, 1 - late))

    def found(pace: Pace, starts: _Times, period: int, tolerance: int) -> tuple[Rhythm, list[int]] | None:
        if slept[starts[-1]] - slept[starts[0]] < (slept[-1] - slept[0]) / 2:
            return None  # It held for a part of the history only.
        steps = int(np.sort(np.diff(starts))[len(starts) // 10])
        rhythm = Rhythm(pace, period, min(tolerance, period // 4), steps, _median(pause[starts]))
        return rhythm, starts.tolist()

    if exact := _exact_beat(release[asked], asleep[asked]):
        return found(Pace.EXACT, asked[exact[0]], exact[1], 0)
    beat = _loose_beat(release[by_timer], asleep[by_timer])
    pauses = _same_pause(pause[by_timer])
    if beat and not (pauses is not None and _spread(pause[by_timer[beat[0]]]) < beat[2]):
        return found(Pace.TIMED, by_timer[beat[0]], beat[1], max(beat[1] // 20, 6 * beat[2]))
    driven = _loose_beat(release[woken], asleep[woken])
    # A fixed pause within a driven cycle is shorter than the wait for the next one.
    if pauses is not None and not (driven and np.mean(timed[woken[driven[0]]]) < 0.5):
        starts = by_timer[pauses]
        period = _median(np.diff(release[starts]))
        return found(Pace.PAUSED, starts, period, period // 10)
    return driven and found(Pace.DRIVEN, woken[driven[0]], driven[1], max(driven[1] // 10, 6 * driven[2]))


def _exact_beat(times: _Times, asleep: _Times) -> tuple[_Times, int] | None:
    """The times that are whole periods apart to the nanosecond, however many periods were skipped."""
    if len(times) <= _MIN_EXACT_CYCLES:
        return None
    gaps = np.concatenate([times[lag:] - times[:-lag] for lag in range(1, _MAX_EXACT_STEPS + 1)])
    values, counts = np.unique(gaps[gaps > 0], return_counts=True)
    for period in values[counts >= max(3, counts.max(initial=0) // 4)][:_MAX_EXACT_STEPS].tolist():
        phases, sizes = np.unique(times % period, return_counts=True)
        beats = [
            np.flatnonzero(times % period == phase) for phase in phases[sizes >= _MOST * sizes.max()][:8]
        ]
        starts = max(beats, key=lambda beat: _median(asleep[beat]))
        # A true beat is only skipped by a thread that is busy, and a sleep does not outlast a period.
        filled = np.mean(np.diff(times[starts]) == period) if len(starts) > 1 else 0
        plausible = len(starts) > max(_MIN_EXACT_CYCLES, len(times) / _MAX_EXACT_STEPS) and filled >= 0.2
        # On a coarse clock, timers that merely aim at a beat often hit it too.
        near = (times - times[starts[0]] + _NEAR_MISS_NS) % period <= 2 * _NEAR_MISS_NS
        if plausible and len(starts) >= 0.95 * near.sum() and np.mean(asleep[starts] <= period) >= _MOST:
            return starts, period
    return None


def _loose_beat(times: _Times, asleep: _Times) -> tuple[_Times, int, int] | None:
    """The starts, period and jitter of the steadiest beat that most of the time keeps to."""
    beats = []
    for period in _likely_periods(times):
        for starts in _chains(times, period):
            gaps = np.diff(times[starts])
            beats.append((starts, _median(gaps), _spread(gaps)))
    if not beats:
        return None
    # Multiples of the period are as steady as it is. Halves of a cycle that blocks midway are not.
    steadiest = min(jitter for _, _, jitter in beats)
    shortest = min(period for _, period, jitter in beats if jitter <= 4 * steadiest + 2000)
    beats = [beat for beat in beats if abs(beat[1] - shortest) < 0.1 * shortest]
    # Each step of a cycle adds jitter of its own to that of the start.
    steadiest = min(jitter for _, _, jitter in beats)
    steady = [beat for beat in beats if beat[2] <= 1.5 * steadiest]
    return max(steady, key=lambda beat: _median(asleep[beat[0]]))


def _likely_periods(times: _Times) -> list[int]:
    lags = range(1, min(_MAX_STEPS, (len(times) - 1) // _MIN_CYCLES) + 1)
    periods = [_median(times[lag:] - times[:-lag]) for lag in lags]
    if periods:
        periods.append(int(np.sort(np.diff(times))[int(len(times) * _MOST)]))  # If only some cycles block.
    return [period for period in periods if period > 0]


def _chains(times: _Times, period: int) -> Iterator[_Times]:
    """For each step of a cycle, its occurrences, if most of them are followed by the next a period on."""
    tolerance = min(period, 2 * _median(np.diff(times)), int(np.diff(times).mean())) / 10
    nearest = np.searchsorted((times[1:] + times[:-1]) // 2, times + period)
    linked = np.abs(times[nearest] - times - period) <= tolerance
    if linked.mean() < 0.4:
        return
    following = np.maximum(nearest, np.arange(len(times)) + 1).tolist()
    for first in range(following[0]):
        chain = [first]
        while times[chain[-1]] + period <= times[-1] + tolerance and following[chain[-1]] < len(times):
            chain.append(following[chain[-1]])
        if len(chain) > _MIN_CYCLES and linked[chain[:-1]].mean() >= _MOST:
            yield np.array(chain[int(linked[chain].argmax()) :])  # It may have begun on an occasional step.


def _same_pause(pauses: _Times) -> _Times | None:
    """The sleeps of the longest usual length, if nearly all lengths are usual."""
    if len(pauses) <= _MIN_CYCLES:
        return None
    alike = np.abs(pauses[:, None] - pauses) <= np.maximum(3000, pauses // 500)
    usual = alike.sum(axis=1) > max(_MIN_CYCLES // 2, len(pauses) / (2 * _MAX_STEPS))
    if usual.mean() < _MOST * _MOST:
        return None
    longest = pauses[usual].max()
    if np.mean(pauses > (1 + PAUSE_TOLERANCE) * longest) > 0.05:
        return None  # It is a wait within cycles that sleep longer.
    return np.flatnonzero(np.abs(pauses - longest) <= PAUSE_TOLERANCE * longest)


def _median(values: _Times) -> int:
    return int(np.sort(values)[len(values) // 2])


def _spread(values: _Times) -> int:
    """How far three quarters of the values are from the median. A half would overlook alternation."""
    return int(np.sort(np.abs(values - _median(values)))[len(values) * 3 // 4])
