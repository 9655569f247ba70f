"""The machine's processes, kept current by reading little.

A process that has not run cannot have exec'd, renamed itself or made a thread, and its CPU clock says
so for a fraction of the cost of a file. What others do to a sleeping process is found by a slow sweep.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from rtaffinity.tasks.cgroups import Cgroups, parse_cgroups
from rtaffinity.tasks.procfs import Census, Procfs, Stat, cpu_time_ns
from rtaffinity.tasks.rota import Rota

_BUSY_PER_REFRESH = 64
_SWEPT_PER_REFRESH = 8
_MOST_IDS_TRACED = 200
_IDS_IN_FLIGHT = 4
YOUNG_REFRESHES = 3
"""Programs are moved, named and given their policy just after birth, so newcomers skip the queues."""

_NOWHERE = Cgroups()
_OWN_NAMES = ("rtaffinity", "rtaffinityd")


@dataclass(frozen=True, slots=True)
class Process:
    """What selectors see. Facts that none of them asks for are left empty."""

    pid: int
    start_ticks: int
    name: str
    exe: str = ""
    argv: tuple[str, ...] = ()
    cgroups: Cgroups = _NOWHERE
    is_helper: bool = False
    """It is an rtaffinity command, or descends from this one."""


class Wanted(NamedTuple):
    """The facts that cost a read of their own."""

    exe: bool
    argv: bool
    cgroups: bool


class News(NamedTuple):
    changed: set[int]
    """Processes that came, went or have other facts."""
    ran: set[int]
    """Processes that used a CPU since the last refresh."""
    read: set[int]
    """Processes whose stat is fresh."""
    swept: set[int]
    spawned: Collection[int]
    """Processes that may have new threads."""


class ProcessTable:
    def __init__(self, procfs: Procfs, wanted: Wanted, own_pid: int) -> None:
        self.processes: dict[int, Process] = {}
        self.stats: dict[int, Stat] = {}
        self._procfs = procfs
        self._wanted = wanted
        self._own_pid = own_pid
        self._census: Census | None = None
        self._cpu_times_ns: dict[int, int | None] = {}
        self._young: dict[int, int] = {}
        self._busy = Rota[int]()
        self._sweep = Rota[int]()

    def refresh(self) -> News:
        born, spawned = self._births()
        before = self._cpu_times_ns
        self._cpu_times_ns = now = {pid: cpu_time_ns(pid) for pid in (*before, *born)}
        ran = {pid for pid, spent_ns in now.items() if spent_ns != before.get(pid)}
        gone = {pid for pid in ran | born if now[pid] is None}
        # A clock that went back belongs to another process.
        reused = {pid for pid in ran if (now[pid] or 0) < (before.get(pid) or 0)}

        self._busy.add(ran - born, living=now)
        if not self._sweep:
            self._sweep.add(now)
        swept = self._sweep.take(_SWEPT_PER_REFRESH)
        due = {*born, *gone, *reused, *self._young, *swept, *self._busy.take(_BUSY_PER_REFRESH)}
        self._young = {pid: left - 1 for pid, left in self._young.items() if left > 1}
        if before:
            self._young.update(dict.fromkeys(born, YOUNG_REFRESHES))
        due &= now.keys()
        return News({pid for pid in due if self._reread(pid)}, ran, due, set(swept), spawned)

    def _births(self) -> tuple[set[int], Collection[int]]:
        """The new processes, and those that may have new threads."""
        then, now = self._census, self._procfs.census()
        self._census = now
        if now and now == then:
            return set(), ()
        pids = self._procfs.pids()
        born = pids - self._cpu_times_ns.keys() - {self._own_pid}
        if not (then and now and 0 <= now.last_id - then.last_id <= _MOST_IDS_TRACED):
            return born, pids
        # Ids are given out in order. The last few may have been taken, but not yet in use, the last time.
        ids = set(range(max(then.last_id - _IDS_IN_FLIGHT, 0) + 1, now.last_id + 1)) - pids
        return born, {pid for tid in ids if (pid := self._procfs.process_of(tid))}

    def _reread(self, pid: int) -> bool:
        stat = self._procfs.stat(pid, pid)
        if stat is None:
            self._cpu_times_ns.pop(pid, None)
            self.stats.pop(pid, None)
            return self.processes.pop(pid, None) is not None
        known = self.processes.get(pid)
        if known and known.start_ticks != stat.start_ticks:
            known = None
        # A main thread that has exited tells nothing more, but the other threads may run on.
        process = known if known and stat.is_dead else self._read(pid, stat, known)
        self.processes[pid], self.stats[pid] = process, stat
        return process is not known and process != known

    def _read(self, pid: int, stat: Stat, known: Process | None) -> Process:
        if known and stat.is_kernel and stat.name == known.name:
            return known
        procfs, wanted = self._procfs, self._wanted
        cgroups = parse_cgroups(procfs.cgroups(pid)) if wanted.cgroups else _NOWHERE
        # Reading the arguments takes the process's memory-map lock, which its page faults need too.
        if (
            known
            and (stat.image, stat.name) == (self.stats[pid].image, known.name)
            and pid not in self._young
        ):
            return known if cgroups == known.cgroups else replace(known, cgroups=cgroups)
        return Process(
            pid,
            stat.start_ticks,
            stat.name,
            procfs.exe(pid) if wanted.exe else "",
            procfs.argv(pid) if wanted.argv else (),
            cgroups,
            stat.name in _OWN_NAMES or self._own_pid in self.ancestors(stat),
        )

    def ancestors(self, stat: Stat | None) -> list[int]:
        line: list[int] = []
        while stat and stat.parent and stat.parent not in line:
            line.append(stat.parent)
            stat = self.stats.get(stat.parent) or self._procfs.stat(stat.parent, stat.parent)
        return line
