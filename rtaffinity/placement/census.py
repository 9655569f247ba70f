"""Keeps the record's threads true: who has ended, who was born, and what a newborn has from us."""

import os
from collections.abc import Iterable, Mapping, Set

from rtaffinity.model.members import Members
from rtaffinity.placement import irqs
from rtaffinity.placement.cgroups import Hierarchy
from rtaffinity.placement.kernel import (
    PROC,
    Mask,
    get_mask,
    has_exited,
    list_ids,
    now_ticks,
    online_cpus,
    read_birth,
    runs,
)
from rtaffinity.placement.record import Bequests, IrqEntry, Original, ProcessEntry, Record, ThreadEntry
from rtaffinity.tasks.procfs import Stat


def whole_pids(members: Members) -> frozenset[int]:
    """A cpuset would confine the threads that must be left alone as well."""
    return members.whole_pids - {thread.pid for thread, _ in members.left_alone}


def bequests_of(pid: int, process: ProcessEntry) -> Bequests:
    """Linux does not tell which thread made another, so the main thread is taken to have, if it fits."""
    bequests = {t.given: t.original for t in reversed(process.threads.values()) if t.given is not None}
    if main := process.threads.get(pid):
        if main.given is None:
            bequests.pop(main.original.cpus, None)
        else:
            bequests[main.given] = main.original
    return bequests


def _process_group(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return 0


class Census:
    def __init__(self, record: Record, hierarchy: Hierarchy | None) -> None:
        self._record = record
        self._hierarchy = hierarchy
        self._process_inodes: dict[int, int] = {}
        self._thread_inodes: dict[int, dict[int, int]] = {}

    def assign(self, members: Mapping[str, Members]) -> set[int]:
        """Note what these tasks now consist of. Returns the processes concerned."""
        processes = self._record.processes
        former = self.pids_of(members.keys())
        concerned = self.refresh(former.union(*(each.pids for each in members.values())))
        for process in (processes[pid] for pid in former if pid in processes):
            if process.whole in members:
                process.whole = None
            for entry in process.threads.values():
                if entry.task in members:
                    entry.task = None
        for task, each in members.items():
            self._assign_threads(task, each)
        self._assign_irqs(members)
        return concerned

    def refresh(self, pids: Iterable[int]) -> set[int]:
        """Bring these processes up to date, and enter all born from ours. Returns both."""
        births = {pid: read_birth(pid) for pid in pids}
        newborn = self._newborn_processes()
        # Parents come before their children, and the dead go last: their children may live.
        living = {pid: birth for pid, birth in births.items() if birth}
        for pid, birth in sorted((newborn | living).items(), key=lambda item: (item[1].start_ticks, item[0])):
            known = self._record.processes.get(pid)
            if known is None or known.start_ticks != birth.start_ticks:
                self.forget(pid)
                bequests = self._inheritance(pid, birth)
                if pid not in living and not bequests:
                    continue
                since_ticks = birth.start_ticks if bequests else now_ticks()
                self._record.processes[pid] = ProcessEntry(
                    birth.start_ticks, _process_group(pid), since_ticks, bequests=bequests
                )
            self._count_threads(pid, birth)
            births[pid] = birth
        for pid in births.keys() - living.keys() - newborn.keys():
            self.forget(pid)
        return set(births)

    def pids_of(self, tasks: Set[str]) -> set[int]:
        return {
            pid
            for pid, process in self._record.processes.items()
            if process.whole in tasks or not tasks.isdisjoint(t.task for t in process.threads.values())
        }

    def stirred(self) -> set[int]:
        """The processes that have ended, or whose number of threads has changed. One stat each."""
        counted = self._thread_inodes
        return {pid for pid in self._record.processes if PROC.thread_count(pid) != len(counted.get(pid, ()))}

    def forget(self, pid: int) -> None:
        self._record.processes.pop(pid, None)
        self._thread_inodes.pop(pid, None)

    def room_of(self, tid: int) -> Mask:
        """The CPUs of a thread's cpuset. A thread that has them all is not pinned."""
        if self._hierarchy and (cgroup := self._hierarchy.cgroup_of(tid)):
            return self._hierarchy.effective_cpus(cgroup)
        return online_cpus()

    def _assign_threads(self, task: str, members: Members) -> None:
        whole = whole_pids(members)
        confirmed = {}
        for thread in members.threads:
            process = self._record.processes.get(thread.pid)
            entry = process and process.threads.get(thread.tid)
            if process and entry and entry.start_ticks == thread.start_ticks:
                entry.task = task
                confirmed[thread.pid] = process
        for pid, process in confirmed.items():
            process.whole = task if pid in whole else None
            if pid in whole:
                for entry in process.threads.values():
                    entry.task = task

    def _assign_irqs(self, members: Mapping[str, Members]) -> None:
        entries = self._record.irqs
        for irq, entry in list(entries.items()):
            if not irqs.is_same(irq, entry):
                del entries[irq]
            elif entry.task in members:
                entry.task = None
        for task, each in members.items():
            for irq in each.irqs:
                if (cpus := irqs.affinity(irq)) is not None:
                    entries.setdefault(irq, IrqEntry(irqs.actions(irq), cpus)).task = task

    def _newborn_processes(self) -> dict[int, Stat]:
        before, self._process_inodes = self._process_inodes, list_ids("/proc")
        if not (self._record.processes or self._record.cpusets):
            return {}
        births = {pid: read_birth(pid) for pid, _ in self._process_inodes.items() - before.items()}
        return {
            pid: birth
            for pid, birth in births.items()
            if birth and not birth.is_kernel and birth.start_ticks >= self._record.since_ticks
        }

    def _inheritance(self, pid: int, birth: Stat) -> Bequests:
        """The masks that a process may have from us: through its cgroup, or from its parent."""
        record = self._record
        bequests: Bequests = {}
        cgroup = self._hierarchy.cgroup_of(pid) if self._hierarchy and record.cpusets else None
        if cgroup in record.cpusets:
            bequests |= record.cpusets[cgroup].bequests
        if birth.parent in record.processes:
            forebears = [record.processes[birth.parent]]
        elif birth.parent == 1 and (group := _process_group(pid)) > 1:
            # An orphan no longer names its parent, but is still in that one's process group.
            forebears = [p for p in record.processes.values() if p.process_group == group]
        else:
            forebears = []
        for forebear in forebears:
            if birth.start_ticks >= forebear.since_ticks:
                bequests |= forebear.bequests
        return bequests

    def _count_threads(self, pid: int, birth: Stat) -> None:
        process = self._record.processes[pid]
        before = self._thread_inodes.get(pid, {})
        now = self._thread_inodes[pid] = list_ids(f"/proc/{pid}/task")
        process.threads = {
            tid: entry
            for tid, entry in process.threads.items()
            if tid in now and (now[tid] == before.get(tid) or runs(tid, entry.start_ticks))
        }
        room = None
        for tid in sorted(now.keys() - process.threads.keys()):
            born, mask = read_birth(tid), get_mask(tid)
            if not born or has_exited(born) or mask is None:
                continue
            if mask in process.bequests:
                entry = ThreadEntry(born.start_ticks, process.bequests[mask], process.whole, given=mask)
            else:
                room = room or self.room_of(tid)
                entry = ThreadEntry(born.start_ticks, Original(mask, pinned=not mask >= room), process.whole)
            process.threads[tid] = entry
        if has_exited(birth):  # The main thread lingers as a zombie until the others end.
            process.threads.pop(pid, None)
