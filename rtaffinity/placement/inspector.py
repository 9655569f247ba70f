"""Questions that need no lock and change nothing, such as which mechanism would place a process."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from rtaffinity.errors import Error
from rtaffinity.linux.procfs import age_s
from rtaffinity.model.members import Members, Thread
from rtaffinity.model.settings import SettingValue
from rtaffinity.placement.cpusets import Systemd
from rtaffinity.placement.irqs import IrqAffinities
from rtaffinity.placement.journal import Journal, UndoRecord
from rtaffinity.placement.kernel import (
    Hierarchy,
    Kernel,
    Mask,
    format_mask,
    get_mask,
    has_exited,
    is_in_container,
)
from rtaffinity.placement.tracker import whole_pids
from rtaffinity.placement.unnamed import ShieldPreview, UnnamedThreads, default_mask, preview_shield

_CAP_SYS_NICE = 23
_IN_UNIT = re.compile(r"(/[^/]+\.slice)*/[^/]+\.(service|scope|socket|mount|swap)(/|$)")
_UNIT = re.compile(r"(/[^/]+\.slice)*/(?!init\.scope)[^/]+\.(service|scope)")
_VISIT_S = 2.0
"""How long a process that no task claims may stay in a unit before the unit counts as shared."""


class Inspector:
    """Answers from the undo record as it was when the inspector was made."""

    def __init__(self, run_dir: Path, masks_only: bool = False, root: Path = Path("/")) -> None:
        self._masks_only, self._kernel = masks_only, Kernel(run_dir, root)
        self._hierarchy = self._kernel.cpusets
        self._record = self._load(run_dir)
        self._moment: MechanismChooser | None = None

    def _load(self, run_dir: Path) -> UndoRecord:
        return Journal(run_dir, self._kernel.root).load().record

    @property
    def accepted(self) -> Mapping[str, Mask] | None:
        return self._record.accepted

    @property
    def in_force(self) -> Mapping[str, Mask] | None:
        return self._record.in_force

    @property
    def accepted_settings(self) -> dict[str, SettingValue]:
        return {name: entry.value for name, entry in self._record.accepted_settings.items()}

    @property
    def settings_in_force(self) -> dict[str, SettingValue]:
        return {name: entry.value for name, entry in self._record.settings.items()}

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
        return self._kernel.cpus().intersection(*(how.reach for how in self._mechanisms(members)))

    def original_cpus(self, members: Members) -> frozenset[int]:
        """Every CPU that some thread or interrupt of the task could use before we touched it."""
        irqs = IrqAffinities(self._kernel, self._record)
        of_irqs = (
            entry.original if (entry := self._record.irqs.get(irq)) and entry.given else irqs.unshielded(irq)
            for irq in members.irqs
        )
        masks = {*self.original_masks(members).values(), *of_irqs}
        return frozenset().union(*filter(None, masks))

    def original_masks(self, members: Members) -> dict[Thread, frozenset[int]]:
        """The mask that each living thread had before we touched it."""
        return {thread: mask for thread in members.threads if (mask := self._original_mask(thread))}

    def own_cpus(self) -> Mask | None:
        """Those that this process would have, had it not been started under the shield."""
        thread = self._kernel.proc.thread(os.getpid(), os.getpid())
        return self._original_mask(thread) if thread else None

    def own_pins(self, members: Members) -> dict[Thread, frozenset[int]]:
        """The threads that were given a narrower mask than they would have by default."""
        default = self.allowed(members) & (default_mask(self._record) or self._kernel.cpus())
        cpuset_cpus = [how.reach for how in self._mechanisms(members)]
        return {
            t: mask
            for t, mask in self.original_masks(members).items()
            if mask != default and mask not in cpuset_cpus
        }

    def confined(self, members: Mapping[str, Members]) -> set[str]:
        """The tasks that an accepted placement would hold in narrow cpusets, and not by masks alone."""
        tasks = self._may_confine(members)
        return {task for task in tasks if any(how.kind != "masks" for how in self._mechanisms(members[task]))}

    def preview_shield(self, within: str | None, members: Mapping[str, Members]) -> ShieldPreview:
        named = {thread.tid for each in members.values() for thread in each.threads}
        return preview_shield(self._kernel, self._record, within, named)

    def left_alone_by_shield(self, tids: Iterable[int]) -> set[int]:
        return set(filter(UnnamedThreads(self._kernel, self._record).is_left_alone, tids))

    def check(self, members: Mapping[str, Members]) -> None:
        """Raise an Error with a remedy if these tasks could not be placed."""
        if not self._masks_only:
            self._check_cpusets()
        status, irqs = self._kernel.proc.status, IrqAffinities(self._kernel, self._record)
        may_move_others = int(status(os.getpid(), "CapEff")[0], 16) >> _CAP_SYS_NICE & 1
        for task, each in members.items():
            for pid in () if may_move_others else each.pids:
                if (uids := status(pid, "Uid")[:2]) and str(os.geteuid()) not in uids:
                    raise Error(
                        f"cannot move process {pid} of task {task}: it is another user's",
                        "run as root, with CAP_SYS_NICE",
                    )
            for irq in each.irqs:
                file = irqs.file(irq)
                if file.exists() and file.stat().st_mode & 0o200 and not os.access(file, os.W_OK):
                    raise Error(
                        f"cannot move IRQ {irq} of task {task}: {file} is not writable",
                        "run as root, and without ProtectKernelTunables=",
                    )
        with self.at_one_moment():
            kinds = {how.kind for each in members.values() for how in self._mechanisms(each)}
        if "unit" in kinds:
            with closing(Systemd(self._kernel.root)) as systemd:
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

    def _may_confine(self, members: Mapping[str, Members]) -> set[str]:
        """The background tasks in whose cpusets no critical process can be expected to start."""
        ancestors = set()
        for each in (each for each in members.values() if each.critical):
            if not (pids := {thread.pid for thread in each.all_threads}):
                return set()  # Any task may be the one that starts it.
            for pid in pids:
                while pid not in ancestors and (stat := self._kernel.stat(pid)):
                    ancestors.add(pid)
                    pid = stat.parent
        return {
            task for task, each in members.items() if not each.critical and ancestors.isdisjoint(each.pids)
        }

    def _look(self) -> "MechanismChooser":
        return MechanismChooser(self._kernel, self._record, self._masks_only)

    def _mechanisms(self, members: Members) -> list["PlacingMechanism"]:
        tids = defaultdict(list)
        for thread in members.threads:
            tids[thread.pid].append(thread.tid)
        chooser, whole = self._moment or self._look(), whole_pids(members)
        chooser.claimed_pids = tids.keys()
        return [chooser.of(pid, each, whole) for pid, each in tids.items()]

    def _original_mask(self, thread: Thread) -> Mask | None:
        process = self._record.processes.get(thread.pid)
        entry = process.threads.get(thread.tid) if process else None
        is_known = entry and entry.start_ticks == thread.start_ticks
        if entry and is_known and entry.given:
            return entry.original.cpus
        if not (mask := get_mask(thread.tid)):
            return None
        if self._record.shield and (birth := self._kernel.stat(thread.tid)):
            unnamed = UnnamedThreads(self._kernel, self._record)
            if original := unnamed.inherited(thread.tid, birth, mask):
                return original.cpus
        if is_known:
            return mask
        inherited = process.inherited if process else {}
        if not process and self._record.cpusets:
            cpuset = self._record.cpusets.get(self._kernel.cgroup_of(thread.tid) or "")
            inherited = cpuset.inherited if cpuset else {}
        return original.cpus if (original := inherited.get(format_mask(mask))) else mask


class PlacingMechanism(NamedTuple):
    kind: Literal["unit", "cpuset", "masks"]
    home: str | None
    """The process's cgroup, our own cpusets apart."""
    reach: Mask


class MechanismChooser:
    """Answers for one moment: it reads each cgroup once."""

    def __init__(
        self, kernel: Kernel, record: UndoRecord, masks_only: bool, claimed_pids: Set[int] = frozenset()
    ) -> None:
        self.online, self.claimed_pids = kernel.cpus(), claimed_pids
        self._kernel, self._entries, self._hierarchy = kernel, record.cpusets, kernel.cpusets
        self._masks_only, self._has_units = masks_only, False
        self._may_have_child = cache(self._read_may_have_child)
        if not (hierarchy := kernel.cpusets):
            return
        self.cpus_of, self._children = cache(hierarchy.effective_cpus), cache(hierarchy.children)
        self._tids, self._pids = cache(hierarchy.tids), cache(hierarchy.pids)
        if hierarchy.version == 2:
            self._has_units = (kernel.root / "run/systemd/system").is_dir()  # As in sd_booted(3).
            # On such a kernel, the controller would give each new service the CPUs that PID 1 is kept off.
            if kernel.forgets_masks and (record.bystanders.spills or not hierarchy.hands_down("/")):
                self._masks_only |= get_mask(1) != self.online

    def of(self, pid: int, tids: Collection[int], whole_pids: Set[int]) -> PlacingMechanism:
        """`whole_pids` are the processes that belong wholly to the same task as these threads."""
        hierarchy = self._hierarchy
        cgroup = hierarchy and hierarchy.cgroup_of_any(tids)
        if not hierarchy or not cgroup:
            return PlacingMechanism("masks", None, self.online)
        home = hierarchy.home(cgroup)
        if pid in whole_pids and not self._masks_only:
            if self.is_whole_unit(home, whole_pids):
                return PlacingMechanism("unit", home, self.reach_of(home))
            if self._may_have_child(home) and self._may_move(hierarchy, pid, tids, cgroup):
                return PlacingMechanism("cpuset", home, self.cpus_of(home))
        if (entry := self._entries.get(home)) and entry.unit:
            around = self.reach_of(home)
            return PlacingMechanism("masks", home, entry.unit.allowed_cpus & around or around)
        return PlacingMechanism("masks", home, self.cpus_of(home))

    def reach_of(self, cgroup: str) -> Mask:
        return self.cpus_of(posixpath.dirname(cgroup))

    def is_whole_unit(self, cgroup: str, whole_pids: Set[int]) -> bool:
        """A container's CPUs are its engine's. A partition or a unit with cgroups inside manages itself."""
        if self._masks_only or not self._has_units or not _UNIT.fullmatch(cgroup) or is_in_container(cgroup):
            return False
        assert self._hierarchy
        if self._children(cgroup) or self._hierarchy.reserved_cpus(self._hierarchy.folder(cgroup)):
            return False
        return all(
            cgroup in self._entries and self._is_visitor(pid) for pid in self._pids(cgroup) - whole_pids
        )

    def _is_visitor(self, pid: int) -> bool:
        stat = self._kernel.stat(pid)
        return not stat or (pid not in self.claimed_pids and age_s(stat.start_ticks) < _VISIT_S)

    def _read_may_have_child(self, home: str) -> bool:
        assert self._hierarchy
        folder = self._hierarchy.folder(home)
        if is_in_container(home) or not os.access(folder, os.W_OK):
            return False
        others = [child for child in self._children(home) if not self._hierarchy.is_own(child.name)]
        if self._hierarchy.version == 1:
            return not any(map(self._hierarchy.reserved_cpus, others))
        # systemd resets the root's controllers at each reload.
        if self._has_units and (home == "/" or _IN_UNIT.match(home)):
            return False
        # A threaded child makes its siblings unusable.
        return not others or not (folder / "cgroup.type").exists()

    def _may_move(self, hierarchy: Hierarchy, pid: int, tids: Collection[int], cgroup: str) -> bool:
        """A process is moved and put back as one, so its threads must not be spread over cgroups."""
        if (stat := self._kernel.stat(pid)) and stat.is_kernel:
            return False
        elsewhere = (t for t in tids if t not in self._tids(cgroup) and hierarchy.cgroup_of(t) != cgroup)
        return all(has_exited(stat) for stat in map(self._kernel.stat, elsewhere) if stat)
