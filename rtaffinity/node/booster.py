"""The helper of `TrialPriority`: `booster.py TIMER_FD PID CPU...`. It ends when its standard input does.

It sleeps until the guard's timer runs out. It is run by its path, and imports nothing that is slow to load.
"""

import os
import select
import sys
import time

LOWEST, HIGHEST = 1, 99
_GLANCE_NS = 500_000


def _is_runnable(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123
        return stat.read().rpartition(b") ")[2].startswith(b"R")


def _schedule(pid: int, policy: int, priority: int) -> None:
    os.sched_setscheduler(pid, policy | os.SCHED_RESET_ON_FORK, os.sched_param(priority))


def _is_kept_waiting(pid: int, priority: int) -> bool:
    """A guard that is merely busy must not get ahead of the tasks.

    Linux brings another process's CPU clock up to date only at a tick, or when its policy changes.
    """
    policy, twin = (os.SCHED_FIFO, os.SCHED_RR) if priority else (os.SCHED_OTHER, os.SCHED_BATCH)
    cpu_clock = ~pid << 3 | 2  # As clock_getcpuclockid makes it.
    _schedule(pid, twin, priority)
    before_ns = time.clock_gettime_ns(cpu_clock)
    time.sleep(_GLANCE_NS / 1e9)
    _schedule(pid, policy, priority)
    return time.clock_gettime_ns(cpu_clock) - before_ns < _GLANCE_NS / 2 and _is_runnable(pid)


def main(timer: int, pid: int, *cpus: int) -> None:
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(HIGHEST))
    os.write(1, b"\n")
    while 0 not in select.select([0, timer], [], [])[0]:
        try:
            os.read(timer, 8)
        except BlockingIOError:  # The guard has come just in time.
            continue
        priority = os.sched_getparam(pid).sched_priority
        if priority == HIGHEST:
            _schedule(pid, os.SCHED_FIFO, LOWEST)
        elif _is_runnable(pid) and _is_kept_waiting(pid, priority):
            os.sched_setaffinity(pid, cpus)
            _schedule(pid, os.SCHED_FIFO, HIGHEST if priority else LOWEST)
        elif priority:
            _schedule(pid, os.SCHED_OTHER, 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
