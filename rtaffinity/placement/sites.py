"""Which mechanism places a process, and how far that reaches. Reads only."""

import os
import posixpath
import re
from collections.abc import Collection, Mapping, Set
from copy import copy
from functools import cache
from typing import Literal, NamedTuple

from rtaffinity.placement.cgroups import Hierarchy
from rtaffinity.placement.kernel import Mask, has_exited, online_cpus, read_birth
from rtaffinity.placement.record import CpusetEntry
from rtaffinity.placement.units import systemd_runs
from rtaffinity.tasks.procfs import age_s

CONTAINER = re.compile(r"[0-9a-f]{64}|/lxc[./]|/kubepods|/machine\.slice/|/libpod")
_IN_UNIT = re.compile(r"(/[^/]+\.slice)*/[^/]+\.(service|scope|socket|mount|swap)(/|$)")
_UNIT = re.compile(r"(/[^/]+\.slice)*/(?!init\.scope)[^/]+\.(service|scope)")
_VISIT_S = 2.0
"""How long a process that no task claims may stay in a unit before the unit counts as shared."""


def unit_name(cgroup: str) -> str:
    """systemd puts `_` before a name that could be taken for a controller's file."""
    return posixpath.basename(cgroup).removeprefix("_")


class Site(NamedTuple):
    mechanism: Literal["unit", "cpuset", "masks"]
    home: str | None
    """Its cgroup, our own cpusets apart."""
    reach: Mask


class Sites:
    """Answers for one moment: it reads each cgroup once."""

    def __init__(
        self,
        hierarchy: Hierarchy | None,
        held: Mapping[str, CpusetEntry],
        claimed_pids: Set[int],
        masks_only: bool,
    ) -> None:
        self.online = online_cpus()
        self._hierarchy = hierarchy
        self._held = held
        self._claimed_pids = claimed_pids
        self._masks_only = masks_only
        self._has_units = hierarchy is not None and hierarchy.version == 2 and systemd_runs()
        if hierarchy:
            self._cpus = cache(hierarchy.effective_cpus)
            self._tids = cache(hierarchy.tids)
            self._pids = cache(hierarchy.pids)
            self._children = cache(hierarchy.children)
        self._may_have_child = cache(self._read_may_have_child)

    def claiming(self, pids: Set[int]) -> "Sites":
        """The same moment, and so the same readings, for other processes."""
        twin = copy(self)
        twin._claimed_pids = pids
        return twin

    def of(self, pid: int, tids: Collection[int], whole_pids: Set[int]) -> Site:
        """`whole_pids` are the processes that belong wholly to the same task as these threads."""
        hierarchy = self._hierarchy
        cgroup = hierarchy and hierarchy.cgroup_of_any(tids)
        if not hierarchy or not cgroup:
            return Site("masks", None, self.online)
        home = hierarchy.home(cgroup)
        if pid in whole_pids and not self._masks_only:
            if self.is_whole_unit(home, whole_pids):
                return Site("unit", home, self.reach_of(home))
            if (
                self._may_have_child(home)
                and not _is_kernel(pid)
                and self._are_together(hierarchy, tids, cgroup)
            ):
                return Site("cpuset", home, self._cpus(home))
        if (held := self._held.get(home)) and held.unit:
            around = self.reach_of(home)
            return Site("masks", home, held.unit.allowed_cpus & around or around)
        return Site("masks", home, self._cpus(home))

    def reach_of(self, cgroup: str) -> Mask:
        return self._cpus(posixpath.dirname(cgroup))

    def is_whole_unit(self, cgroup: str, whole_pids: Set[int]) -> bool:
        """A container's CPUs are its engine's. A partition or a unit with cgroups inside manages itself."""
        if not self._has_units or not _UNIT.fullmatch(cgroup) or CONTAINER.search(cgroup):
            return False
        assert self._hierarchy
        if self._children(cgroup) or self._hierarchy.reserved_cpus(self._hierarchy.folder(cgroup)):
            return False
        return all(cgroup in self._held and self._is_visitor(pid) for pid in self._pids(cgroup) - whole_pids)

    def _is_visitor(self, pid: int) -> bool:
        birth = read_birth(pid)
        return not birth or (pid not in self._claimed_pids and age_s(birth.start_ticks) < _VISIT_S)

    def _read_may_have_child(self, home: str) -> bool:
        assert self._hierarchy
        folder = self._hierarchy.folder(home)
        if CONTAINER.search(home) or not os.access(folder, os.W_OK):
            return False
        others = [child for child in self._children(home) if not self._hierarchy.is_own(child.name)]
        if self._hierarchy.version == 1:
            return not any(map(self._hierarchy.reserved_cpus, others))
        # systemd resets the root's controllers at each reload.
        if self._has_units and (home == "/" or _IN_UNIT.match(home)):
            return False
        # A threaded child makes its siblings unusable.
        return not others or not (folder / "cgroup.type").exists()

    def _are_together(self, hierarchy: Hierarchy, tids: Collection[int], cgroup: str) -> bool:
        """A process is moved and put back as one, so its threads must not be spread over cgroups."""
        listed = self._tids(cgroup)
        return all(tid in listed or hierarchy.cgroup_of(tid) == cgroup or _is_gone(tid) for tid in tids)


def _is_kernel(pid: int) -> bool:
    birth = read_birth(pid)
    return bool(birth and birth.is_kernel)


def _is_gone(tid: int) -> bool:
    birth = read_birth(tid)
    return not birth or has_exited(birth)
