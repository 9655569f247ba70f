"""A look at the machine's real-time threads and busy processes, from which tasks can be proposed."""

import os
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from rtaffinity.model.members import Thread
from rtaffinity.tasks.cgroups import parse_cgroups
from rtaffinity.tasks.containers import ContainerNames
from rtaffinity.tasks.procfs import REAL_TIME_POLICIES, Procfs, cpu_time_ns
from rtaffinity.tasks.reserved import real_time_threads

_BUSY_CPUS = 0.05


@dataclass(frozen=True)
class SurveyedThread:
    thread: Thread
    cpus: frozenset[int]
    running: float
    """CPUs' worth of run time."""
    wakeups_per_s: float
    why_unmovable: str | None

    @property
    def is_real_time(self) -> bool:
        return self.thread.policy in REAL_TIME_POLICIES


@dataclass(frozen=True)
class SurveyedProcess:
    pid: int
    name: str
    exe: str
    """Empty for a kernel thread, and where we may not look."""
    argv: tuple[str, ...]
    unit: str | None
    """The innermost: a user's own unit, not the `user@.service` around it."""
    container: str | None
    is_kernel: bool
    running: float
    threads: tuple[SurveyedThread, ...]

    @property
    def is_real_time(self) -> bool:
        return any(thread.is_real_time for thread in self.threads)


def survey(seconds: float = 1.0, root: Path = Path("/")) -> list[SurveyedProcess]:
    """Watch for `seconds`, blocking. Processes with real-time threads come first, then the busiest."""
    procfs = Procfs(root)
    real_time_pids = {thread.pid for thread, _ in real_time_threads(procfs)}
    spent_ns = {pid: (time.monotonic(), cpu_time_ns(pid)) for pid in procfs.pids() - {os.getpid()}}
    marks = {(pid, tid): _mark(procfs, pid, tid) for pid in spent_ns for tid in procfs.tids(pid)}
    time.sleep(seconds)

    running = {}
    for pid, (then, before_ns) in spent_ns.items():
        if before_ns is not None and (after_ns := cpu_time_ns(pid)) is not None:
            rate = (after_ns - before_ns) / 1e9 / (time.monotonic() - then)
            if rate >= _BUSY_CPUS or pid in real_time_pids:
                running[pid] = rate
    threads = defaultdict(list)
    for (pid, tid), mark in marks.items():
        if pid in running and mark and (thread := _survey_thread(procfs, pid, tid, mark)):
            threads[pid].append(thread)

    cgroups = {pid: parse_cgroups(procfs.cgroups(pid)) for pid in threads}
    containers = ContainerNames(root)
    containers.refresh(cgroups.values())
    found = [
        SurveyedProcess(
            pid,
            stat.name,
            procfs.exe(pid),
            procfs.argv(pid),
            next(reversed(cgroups[pid].units), None),
            next(iter(containers.names.get(cgroups[pid].container_id or "", ())), None),
            stat.is_kernel,
            running[pid],
            tuple(sorted(threads[pid], key=lambda each: each.thread.tid)),
        )
        for pid in threads
        if (stat := procfs.stat(pid, pid))
    ]
    return sorted(found, key=lambda process: (not process.is_real_time, -process.running, process.pid))


_Mark = tuple[float, int, int]


def _mark(procfs: Procfs, pid: int, tid: int) -> _Mark | None:
    """The time, and a thread's run time and sleeps so far."""
    counters, status = procfs.schedstat(pid, tid), procfs.sleeps(pid, tid)
    return (time.monotonic(), counters.run_ns, status[0]) if counters and status else None


def _survey_thread(procfs: Procfs, pid: int, tid: int, before: _Mark) -> SurveyedThread | None:
    after, stat = _mark(procfs, pid, tid), procfs.stat(pid, tid)
    try:
        cpus = frozenset(os.sched_getaffinity(tid))
    except OSError:
        return None
    if after is None or stat is None or stat.is_dead:
        return None
    span_s, run_ns, sleeps = (end - start for start, end in zip(before, after, strict=True))
    return SurveyedThread(
        stat.thread(pid, tid), cpus, run_ns / 1e9 / span_s, sleeps / span_s, stat.why_unmovable
    )
