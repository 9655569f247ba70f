"""Questions about placing that need no lock and change nothing."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from rtaffinity.errors import Error
from rtaffinity.model.members import Members, Thread
from rtaffinity.model.problem import Placement
from rtaffinity.placement import irqs
from rtaffinity.placement.census import whole_pids
from rtaffinity.placement.cgroups import Hierarchy
from rtaffinity.placement.journal import Journal
from rtaffinity.placement.kernel import GONE, Mask, get_mask, online_cpus, read_file
from rtaffinity.placement.record import Original, Record
from rtaffinity.placement.sites import Site, Sites
from rtaffinity.placement.units import Systemd

_CAP_SYS_NICE = 23


class Inspector:
    """Answers from the undo record as it was when the inspector was made."""

    def __init__(self, run_dir: Path, masks_only: bool = False) -> None:
        self._masks_only = masks_only
        self._hierarchy = Hierarchy.find(run_dir)
        self._record = self._load(run_dir)
        self._moment: Sites | None = None

    def _load(self, run_dir: Path) -> Record:
        return Journal(run_dir).load().record

    @property
    def accepted(self) -> Placement | None:
        return self._record.accepted

    @property
    def in_force(self) -> Placement | None:
        return self._record.in_force

    @contextmanager
    def at_one_moment(self) -> Iterator[None]:
        """Questions about many tasks then read each cgroup once, and not once for each task."""
        self._moment = self._look()
        try:
            yield
        finally:
            self._moment = None

    def allowed(self, members: Members) -> frozenset[int]:
        """The online CPUs that the whole task can be put on, given its containers, cpusets and slices."""
        return online_cpus().intersection(*(site.reach for site in self._sites(members)))

    def original_cpus(self, members: Members) -> frozenset[int]:
        """Every CPU that some thread or interrupt of the task could use before we touched it."""
        of_irqs = (
            entry.original if (entry := self._record.irqs.get(irq)) and entry.given else irqs.affinity(irq)
            for irq in members.irqs
        )
        masks = {*self.original_masks(members).values(), *of_irqs}
        return frozenset().union(*filter(None, masks))

    def original_masks(self, members: Members) -> dict[Thread, frozenset[int]]:
        """The mask that each living thread had before we touched it."""
        return {thread: mask for thread in members.threads if (mask := self._original_mask(thread))}

    def own_pins(self, members: Members) -> dict[Thread, frozenset[int]]:
        """The threads that were given a narrower mask than they would have by default."""
        default = self.allowed(members) & (get_mask(1) or online_cpus())
        room = [site.reach for site in self._sites(members)]
        return {
            t: mask
            for t, mask in self.original_masks(members).items()
            if mask != default and mask not in room
        }

    def check(self, members: Mapping[str, Members]) -> None:
        """Raise an Error with a remedy if these tasks could not be placed."""
        if not self._masks_only:
            self._check_cpusets()
        may_move_others = _has_capability(_CAP_SYS_NICE)
        for task, each in members.items():
            for pid in () if may_move_others else each.pids:
                if not _is_mine(pid):
                    raise Error(
                        f"cannot move process {pid} of task {task}: it is another user's",
                        "run as root, with CAP_SYS_NICE",
                    )
            for irq in each.irqs:
                file = irqs.affinity_file(irq)
                if file.exists() and file.stat().st_mode & 0o200 and not os.access(file, os.W_OK):
                    raise Error(
                        f"cannot move IRQ {irq} of task {task}: {file} is not writable",
                        "run as root, and without ProtectKernelTunables=",
                    )
        with self.at_one_moment():
            has_units = any(
                site.mechanism == "unit" for each in members.values() for site in self._sites(each)
            )
        if has_units:
            with closing(Systemd()) as systemd:
                systemd.ping()

    def _check_cpusets(self) -> None:
        if os.geteuid() != 0:
            raise Error("placing tasks in cpusets needs root", "run it with sudo")
        if not self._hierarchy:
            raise Error(
                "no mounted cgroup hierarchy has the cpuset controller",
                "use a kernel with CONFIG_CPUSETS and mount cgroup2 at /sys/fs/cgroup",
            )
        if os.statvfs(self._hierarchy.mount).f_flag & os.ST_RDONLY:
            raise Error(
                f"the cpusets in {self._hierarchy.mount} are mounted read-only",
                "run on the host, not in a container, and without ProtectControlGroups=",
            )

    def _look(self) -> Sites:
        return Sites(self._hierarchy, self._record.cpusets, frozenset(), self._masks_only)

    def _sites(self, members: Members) -> list[Site]:
        tids = defaultdict(list)
        for thread in members.threads:
            tids[thread.pid].append(thread.tid)
        sites = (self._moment or self._look()).claiming(tids.keys())
        whole = whole_pids(members)
        return [sites.of(pid, each, whole) for pid, each in tids.items()]

    def _original_mask(self, thread: Thread) -> Mask | None:
        process = self._record.processes.get(thread.pid)
        entry = process.threads.get(thread.tid) if process else None
        if entry and entry.start_ticks == thread.start_ticks:
            return entry.original.cpus if entry.given else get_mask(thread.tid)
        if not (mask := get_mask(thread.tid)):
            return None
        bequests = process.bequests if process else {}
        if not process and self._hierarchy and self._record.cpusets:
            cpuset = self._record.cpusets.get(self._hierarchy.cgroup_of(thread.tid) or "")
            bequests = cpuset.bequests if cpuset else {}
        return bequests.get(mask, Original(mask, pinned=True)).cpus


def _status(pid: int | str, key: str) -> list[str]:
    return read_file(f"/proc/{pid}/status").partition(f"\n{key}:")[2].partition("\n")[0].split()


def _has_capability(number: int) -> bool:
    return bool(int(_status("self", "CapEff")[0], 16) >> number & 1)


def _is_mine(pid: int) -> bool:
    try:
        return str(os.geteuid()) in _status(pid, "Uid")[:2]
    except GONE:
        return True
