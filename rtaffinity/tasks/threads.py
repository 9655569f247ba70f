"""The threads of one process, kept current by reading little."""

import os

from rtaffinity.tasks.processes import YOUNG_REFRESHES
from rtaffinity.tasks.procfs import Procfs, Stat
from rtaffinity.tasks.rota import Rota


class ThreadTable:
    def __init__(self, procfs: Procfs, pid: int, start_ticks: int) -> None:
        self.start_ticks = start_ticks
        self.stats: dict[int, Stat] = {}
        """The living threads, by id."""
        self._procfs = procfs
        self._pid = pid
        self._zombies: set[int] = set()
        self._young: dict[int, int] = {}
        self._unchecked_names = Rota[int]()
        self._sweep = Rota[int]()
        self._reread(procfs.tids(pid))
        self._scheduling = self._expected_scheduling()

    @property
    def has_pending_names(self) -> bool:
        return bool(self._young or self._unchecked_names)

    def check_scheduling(self) -> bool:
        """Look for exits and new policies or priorities, with no file. Returns whether there were any."""
        policies, real_time, priorities = self._scheduling
        try:
            policies_now = list(map(os.sched_getscheduler, self.stats))
            priorities_now = [os.sched_getparam(tid).sched_priority for tid in real_time]
        except OSError:
            pass
        else:
            if (policies_now, priorities_now) == (policies, priorities):
                return False
            # The call adds SCHED_RESET_ON_FORK, which stat leaves out.
            self._scheduling = policies_now, real_time, priorities
        return self._update({tid for tid, stat in self.stats.items() if not _is_scheduled_as(tid, stat)})

    def check_births_and_exits(self, may_have_spawned: bool) -> bool:
        """An exit can hide a birth from the count of threads, but then `may_have_spawned` is set."""
        count = len(self.stats) + len(self._zombies)
        if not may_have_spawned and self._procfs.thread_count(self._pid) == count:
            return False
        tids = self._procfs.tids(self._pid)
        self._zombies &= tids
        born = tids - self.stats.keys() - self._zombies
        self._young.update(dict.fromkeys(born, YOUNG_REFRESHES))
        return self._update(born | (self.stats.keys() - tids))

    def check_names(self, has_run: bool, count: int) -> bool:
        """Look at the names of the young threads, and of `count` more."""
        if has_run:
            self._unchecked_names.add(self.stats, living=self.stats)
        due = {*self._young, *self._unchecked_names.take(count)} & self.stats.keys()
        self._young = {tid: left - 1 for tid, left in self._young.items() if left > 1}
        return self._update({tid for tid in due if self._procfs.name(self._pid, tid) != self.stats[tid].name})

    def check_leader(self, stat: Stat) -> bool:
        """Only its stat shows that the main thread is a zombie, or has been replaced by an exec."""
        known = self.stats.get(self._pid)
        if _essence(known) == _essence(None if stat.is_dead else stat):
            return False
        return self._update({self._pid})

    def sweep(self, count: int) -> bool:
        """Read the next few threads in full, for what the cheap checks cannot see: a reused id."""
        if not self._sweep:
            self._sweep.add(self.stats)
        return self._update(set(self._sweep.take(count)))

    def _update(self, tids: set[int]) -> bool:
        has_changed = self._reread(tids)
        if has_changed:
            self._scheduling = self._expected_scheduling()
        return has_changed

    def _reread(self, tids: set[int]) -> bool:
        has_changed = False
        for tid in tids:
            stat, known = self._procfs.stat(self._pid, tid), self.stats.get(tid)
            self._zombies.discard(tid)
            if stat and stat.is_dead:
                self._zombies.add(tid)
                stat = None
            if stat:
                self.stats[tid] = stat
            elif known:
                del self.stats[tid]
            has_changed |= _essence(stat) != _essence(known)
        return has_changed

    def _expected_scheduling(self) -> tuple[list[int], list[int], list[int]]:
        real_time = {tid: stat.priority for tid, stat in self.stats.items() if stat.priority}
        return [stat.policy for stat in self.stats.values()], list(real_time), list(real_time.values())


def _essence(stat: Stat | None) -> object:
    return stat and (stat.start_ticks, stat.name, stat.policy, stat.priority, stat.why_unmovable)


def _is_scheduled_as(tid: int, stat: Stat) -> bool:
    try:
        policy = os.sched_getscheduler(tid) & ~os.SCHED_RESET_ON_FORK
        return (policy, os.sched_getparam(tid).sched_priority) == (stat.policy, stat.priority)
    except OSError:
        return False
