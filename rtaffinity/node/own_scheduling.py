"""Where our own threads run, and at what priority: out of the tasks' way, yet always able to undo a trial."""

import os
import struct
import subprocess
import sys
import time
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from rtaffinity.linux.libc import call
from rtaffinity.linux.procfs import Procfs
from rtaffinity.model.members import Members
from rtaffinity.tuning.runner import CLOSE_WATCH_S

_MOST_FAVOURED = -20
_GRACE_NS = 4_000_000  # A stall is seen 25 ms before its bound. A tick and twice this fit into that.
_LINGER_S = 0.8  # The helper must be gone before a search surveys the real-time threads again.
_ORDINARY = os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0)


class SelfAffinity:
    """Keeps our own threads off the CPUs of the critical tasks, but never where they could starve."""

    def __init__(self, isolated: Set[int], unshielded: frozenset[int] | None = None) -> None:
        """Before Linux 6.2, a service that starts while any cpuset exists is given the isolated CPUs too."""
        self.cpus = frozenset(os.sched_getaffinity(0))
        self.usable = (ours := unshielded or self.cpus) - isolated or ours
        self._may_differ = False
        self.widen()

    def avoid(self, critical: Iterable[Members], crowded: Set[int], children: Iterable[int] = ()) -> None:
        """A thread that may run wherever we may is not pinned, and there is no avoiding it.

        Real-time threads may fill the `crowded` CPUs. Confined to those, we could not undo a trial.
        """
        taken: set[int] = set()
        for thread in (thread for members in critical for thread in members.threads):
            with suppress(OSError):
                mask = os.sched_getaffinity(thread.tid)
                taken |= set() if mask >= self.usable else mask
        self._move(self.usable - taken if self.usable - taken - crowded else self.usable, children)

    def widen(self) -> None:
        """Before a move, which may put a real-time thread that never sleeps on our only CPU."""
        self._move(self.usable, ())

    @property
    def is_widened(self) -> bool:
        return os.sched_getaffinity(0) > self.cpus

    def restore(self) -> None:
        """After the booster has widened the main thread. `avoid` then narrows what it started meanwhile."""
        self._may_differ = True
        with suppress(OSError):
            os.sched_setaffinity(0, self.cpus)

    def _move(self, cpus: frozenset[int], children: Iterable[int]) -> None:
        if cpus != self.cpus or self._may_differ:
            spared = {os.getpid()} if cpus == self.cpus else set()  # It may be in the next boost by now.
            self.cpus, self._may_differ = cpus, False
            for tid in {*Procfs().tids(os.getpid()), *children} - spared:
                with suppress(OSError):  # It has ended, or those CPUs are offline.
                    os.sched_setaffinity(tid, cpus)


class TrialPriority:
    """In a trial, nothing must hold up the guard's next tick. Children do not inherit any of this.

    We run as a favoured ordinary thread, which real-time tasks do not feel. But if a real-time thread
    takes our CPU while the others are busy, the kernel may leave us waiting for a tenth of a second. So each
    tick winds up a timer. If that runs out while we wait for a CPU, a helper gives us the lowest real-time
    priority, which moves us to any CPU that ordinary work has. Where there is none, it gives us the highest.
    It takes either back after a few milliseconds, so that long work of ours starves no critical task.
    """

    def __init__(self, affinity: SelfAffinity) -> None:
        self._affinity, self._nice = affinity, os.getpriority(os.PRIO_PROCESS, 0)
        self._timer = call("timerfd_create", time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        self._booster: subprocess.Popen[bytes] | None = None
        self._in_trial = self._was_boosted = False
        self._changed_s = 0.0

    @property
    def child_pids(self) -> list[int]:
        return [self._booster.pid] if self._booster else []

    def hurry(self, in_trial: bool, may_favour: bool = True) -> None:
        self._in_trial, self._changed_s = in_trial, time.monotonic()
        with suppress(PermissionError):
            if in_trial and not self._booster and not os.sched_getparam(0).sched_priority:
                os.sched_setscheduler(0, *_ORDINARY)
                self._start_booster()
            os.setpriority(os.PRIO_PROCESS, 0, _MOST_FAVOURED if in_trial and may_favour else self._nice)
        self._wind_up(CLOSE_WATCH_S)

    def tick(self, is_pressed: bool = False) -> None:
        """A boost may come just before a tick, so it lasts until the one after.

        The timer runs for as long as the helper lives, or a poller could starve a boosted guard for good.
        """
        if not self._in_trial and time.monotonic() > self._changed_s + _LINGER_S:
            self._stop_booster()
        if self._booster:
            self._wind_up(0.0 if is_pressed else CLOSE_WATCH_S)
            if self._was_boosted:
                self._end_boost()
            self._was_boosted = bool(os.sched_getparam(0).sched_priority) or self._affinity.is_widened

    def close(self) -> None:
        self._stop_booster()
        os.close(self._timer)

    def _stop_booster(self) -> None:
        if booster := self._booster:
            self._booster, self._was_boosted = None, False
            self._end_boost()
            with booster:
                booster.kill()
            self._wind_up(0.0)
            self._end_boost()  # One may have come in between, or half of one.

    def _start_booster(self) -> None:
        """Where real-time priorities are refused, it ends at once."""
        numbers = map(str, (self._timer, os.getpid(), *self._affinity.usable))
        self._booster = subprocess.Popen(
            [sys.executable, "-IS", str(Path(__file__).with_name("booster.py")), *numbers],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._timer],
            process_group=0,
        )
        assert self._booster.stdout
        self._booster.stdout.readline()

    def _wind_up(self, due_s: float) -> None:
        first_ns = round(1e9 * due_s) + _GRACE_NS if self._booster else 0
        call("timerfd_settime", self._timer, 0, struct.pack("4l", 0, _GRACE_NS, 0, first_ns), None)

    def _end_boost(self) -> None:
        os.sched_setscheduler(0, *_ORDINARY)
        self._affinity.restore()
