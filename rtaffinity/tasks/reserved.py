"""The CPU time that real-time threads outside every task take."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Set

from rtaffinity.model.members import Thread
from rtaffinity.tasks.procfs import REAL_TIME_POLICIES, Procfs, age_s

_SHORTEST_SPAN_S = 0.5


class ReservedShares:
    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        self._marks: dict[Thread, tuple[float, int, float]] = {}
        """When each thread was read, its run time then, and its rate up to then."""

    def measure(self, managed_tids: Set[int]) -> dict[int, float]:
        """A thread's use is spread evenly over its mask. At first sight it is the mean over its life."""
        now = time.monotonic()
        shares: dict[int, float] = defaultdict(float)
        marks = {}
        for thread, cpus in real_time_threads(self._procfs):
            counters = self._procfs.schedstat(thread.pid, thread.tid)
            if counters is None or thread.tid in managed_tids:
                continue
            then, run_ns, rate = mark = self._marks.get(thread) or (now - age_s(thread.start_ticks), 0, 0.0)
            if now - then >= _SHORTEST_SPAN_S or thread not in self._marks:
                rate = (counters.run_ns - run_ns) / 1e9 / max(now - then, _SHORTEST_SPAN_S)
                mark = now, counters.run_ns, rate
            marks[thread] = mark
            for cpu in cpus:
                shares[cpu] += rate / len(cpus)
        self._marks = marks
        return {cpu: min(share, 1.0) for cpu, share in sorted(shares.items()) if share}


def real_time_threads(procfs: Procfs) -> Iterator[tuple[Thread, set[int]]]:
    """Every real-time thread of the machine, with its mask."""
    for pid in procfs.pids():
        for tid in procfs.tids(pid):
            try:
                if os.sched_getscheduler(tid) & ~os.SCHED_RESET_ON_FORK not in REAL_TIME_POLICIES:
                    continue
                cpus = os.sched_getaffinity(tid)
            except OSError:
                continue
            if (stat := procfs.stat(pid, tid)) and not stat.is_dead:
                yield stat.thread(pid, tid), cpus
