"""One thread's scheduler events, folded into activations: woken, ran, slept. Times are in nanoseconds."""

from collections.abc import Iterable
from dataclasses import dataclass

WAKE, WAKE_IN_INTERRUPT, RUN, TIMER, SLEEP, BLOCK, EXIT = range(7)
"""BLOCK is a sleep in state D: for a page, a disk or, on PREEMPT_RT, a kernel lock."""

Event = tuple[int, int, int]
"""Kind, time, and for TIMER the expiry of a timer that the thread has armed."""

_MAX_TIMERS = 8
_ARMING_NS = 100_000  # A timer may expire between being armed and the switch that follows.


@dataclass(slots=True)
class Activation:
    release: int
    """The expiry of the timer that woke it; otherwise when it was woken."""
    woken: int
    ran: int
    slept: int
    timed: bool
    """Its own timer woke it."""
    alarm: int
    """The expiry of the timer that it had slept with, whether or not that woke it; 0 without one."""
    pause: int
    """How long a sleep that timer asked for."""
    blocked: bool
    """It ended in state D."""


class Activations:
    """Events that arrive twice, as they do while filters are exchanged, change nothing."""

    def __init__(self) -> None:
        self.woken = 0
        """When the unfinished activation began; 0 while the thread sleeps."""
        self.ran = 0
        self.slept = 0
        self.exited = False
        self._timers: list[tuple[int, int]] = []
        self._alarm = (0, 0, False)
        self._woken_again = False

    def feed(self, events: Iterable[Event]) -> list[Activation]:
        """The activations that these events finish."""
        done = []
        # This loop runs for every event, so its state is held in local names.
        woken, ran, slept, timers = self.woken, self.ran, self.slept, self._timers
        (alarm, pause, timed), woken_again = self._alarm, self._woken_again
        for kind, time, expiry in events:
            if kind == RUN:
                if not woken:
                    # A wake-up is traced before the sleep that it ends, if the two race.
                    woken = slept if woken_again and slept else time
                    alarm, pause, timed = 0, 0, False
                    timers.clear()
                ran = ran or time
            elif kind == TIMER:
                if len(timers) == _MAX_TIMERS:
                    del timers[0]
                timers.append((expiry, expiry - time))
            elif kind < RUN:
                woken_again = bool(woken)
                if not woken:
                    woken, alarm, pause = time, 0, 0
                    for timer in timers:  # The scheduler may have armed a later one in the thread's name.
                        if timer[0] >= slept - _ARMING_NS and (not alarm or timer[0] < alarm):
                            alarm, pause = timer
                    timed = kind == WAKE_IN_INTERRUPT and 0 < alarm <= time
                    timers.clear()
            elif kind == EXIT:
                self.exited, woken, ran = True, 0, 0
                break
            else:
                if woken:
                    release = alarm if timed else woken
                    done.append(
                        Activation(release, woken, ran or woken, time, timed, alarm, pause, kind == BLOCK)
                    )
                woken, ran, slept = 0, 0, time
        self.woken, self.ran, self.slept = woken, ran, slept
        self._alarm, self._woken_again = (alarm, pause, timed), woken_again
        return done
