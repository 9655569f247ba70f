"""Works out the writes that lead to a placement, and enters them in the record. Changes nothing in Linux."""

import posixpath
import time
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from rtaffinity.model.problem import Placement
from rtaffinity.placement import irqs
from rtaffinity.placement.census import Census, bequests_of
from rtaffinity.placement.cgroups import Hierarchy
from rtaffinity.placement.kernel import Mask, format_mask, get_mask, online_cpus
from rtaffinity.placement.pins import cpus_wanted_by, started_by_ticks
from rtaffinity.placement.record import CpusetEntry, Original, ProcessEntry, Record, ThreadEntry
from rtaffinity.placement.sites import Site, Sites, unit_name
from rtaffinity.placement.units import Systemd

_VACANCY_S = 60.0
"""A unit with no process stays ours this long, so that a restart costs no daemon-reload."""


@dataclass
class Plan:
    cpusets: list[str] = field(default_factory=list)
    moves: dict[int, str | None] = field(default_factory=dict)
    """The cpuset of our own that each process enters; None leaves it."""
    place: dict[int, ThreadEntry] = field(default_factory=dict)
    restore: dict[int, ThreadEntry] = field(default_factory=dict)
    obstacles: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.cpusets or self.moves or self.place or self.restore)


@dataclass
class Planner:
    record: Record
    hierarchy: Hierarchy | None
    census: Census
    systemd: Systemd
    masks_only: bool
    _occupied_at: dict[str, float] = field(default_factory=dict)
    # These hold for one plan.
    _started_by_ticks: int = 0
    _running_tasks: Set[str | None] = frozenset()
    _cpus_away: Mask = frozenset()

    def plan(self, placement: Placement, pids: set[int], insist_on: Set[int] | None) -> Plan:
        """Plan for these processes. What the record has as done is repeated only for those we insist on."""
        record, plan = self.record, Plan()
        whole: dict[str | None, set[int]] = defaultdict(set)
        claimed = set()
        for pid, process in record.processes.items():
            if process.whole:
                whole[process.whole].add(pid)
            if any(thread.task for thread in process.threads.values()):
                claimed.add(pid)
        sites = Sites(self.hierarchy, record.cpusets, claimed, self.masks_only)
        placement = {task: cpus & sites.online for task, cpus in placement.items() if cpus & sites.online}

        units = self._units_kept(placement, sites, whole)
        located = {
            pid: sites.of(pid, _claimed_tids(record.processes[pid]), whole[record.processes[pid].whole])
            for pid in sorted(pids & record.processes.keys())
        }
        for pid, site in located.items():
            task = record.processes[pid].whole
            if site.mechanism == "unit" and site.home and task in placement and placement[task] <= site.reach:
                units[site.home] = task
        self._started_by_ticks = started_by_ticks(record)
        self._running_tasks = {p.whole for p in record.processes.values() if not self._is_starting(p)}
        self._cpus_away = record.cpus_away()
        for pid, site in located.items():
            self._plan_process(plan, pid, site, placement, units, pid in (insist_on or ()))
        self._plan_cpusets(plan, placement, sites, units, insist_on)
        return plan

    def _units_kept(
        self, placement: Placement, sites: Sites, whole: dict[str | None, set[int]]
    ) -> dict[str, str]:
        kept, now, occupied_at = {}, time.monotonic(), {}
        for cgroup, entry in self.record.cpusets.items():
            if self.hierarchy and entry.unit and entry.given and entry.task in placement:
                occupied_at[cgroup] = (
                    now if self.hierarchy.pids(cgroup) else self._occupied_at.get(cgroup, now)
                )
                if (
                    now - occupied_at[cgroup] < _VACANCY_S
                    and placement[entry.task] <= sites.reach_of(cgroup)
                    and sites.is_whole_unit(cgroup, whole[entry.task])
                ):
                    kept[cgroup] = entry.task
        self._occupied_at = occupied_at
        return kept

    def _plan_process(
        self, plan: Plan, pid: int, site: Site, placement: Placement, units: dict[str, str], insist: bool
    ) -> None:
        process = self.record.processes[pid]
        # Even a passing process that no task claims cannot leave its unit's CPUs.
        unit_task = units.get(site.home or "")
        targets: dict[str | None, Mask] = {}
        for task in {unit_task or thread.task for thread in process.threads.values()}:
            if task and task in placement:
                if unit_task or placement[task] <= site.reach:
                    targets[task] = placement[task]
                else:
                    plan.obstacles.append(
                        f"cannot put task {task} on CPUs {format_mask(placement[task])}: "
                        f"cgroup {site.home} confines its process {pid} to CPUs {format_mask(site.reach)}"
                    )
        cpuset = site.home if unit_task else None
        if self.hierarchy and site.mechanism == "cpuset" and site.home and process.whole in targets:
            cpuset = self.hierarchy.own_cpuset(site.home, process.whole or "")
            if self._is_starting(process) and process.whole in self._running_tasks:
                # That cpuset is closed. Opening it would disturb those inside, so this one waits outside.
                cpuset = cpuset if self.hierarchy.cgroup_of_any(process.threads) == cpuset else None
        insist = insist or cpuset != process.cpuset

        self._note_originals(process, targets, unit_task)
        owner = unit_task or process.whole
        if cpuset and process.whole:
            self.record.pins[process.whole] = cpus_wanted_by(process).union(
                self.record.pins.get(process.whole, ())
            )
        if cpuset and owner and cpuset not in self.record.cpusets:
            main = process.threads.get(pid) or next(iter(process.threads.values()), None)
            default = main.original if main else Original(site.reach, pinned=False)
            unit = self.systemd.describe(unit_name(cpuset)) if unit_task else None
            self.record.cpusets[cpuset] = CpusetEntry(owner, default, unit)
        if self.hierarchy and not unit_task:
            now_in = self.hierarchy.cgroup_of_any(process.threads)
            if now_in and now_in != cpuset and ((cpuset and insist) or self.hierarchy.is_own(now_in)):
                plan.moves[pid] = cpuset
        in_force = self.record.in_force or {}
        for tid, thread in process.threads.items():
            if target := targets.get(unit_task or thread.task):
                if insist or thread.given != target:
                    thread.given = target
                    plan.place[tid] = thread
                continue
            if pid in plan.moves:  # Before Linux 6.2 the move resets its mask, whoever set that.
                thread.given = thread.given or thread.original.cpus
            waits = self._cpus_away and thread.given == (thread.original.cpus - self._cpus_away or site.reach)
            if thread.given and (insist or not (waits or thread.task in in_force)):
                plan.restore[tid] = thread
        process.bequests |= bequests_of(pid, process)
        if process.cpuset and not cpuset and (left := self.record.cpusets.get(process.cpuset)):
            # Leaving a cpuset widens a mask, and a thread may be born before the original is back.
            process.bequests.setdefault(site.reach, left.default)
        process.cpuset = cpuset

    def _note_originals(
        self, process: ProcessEntry, targets: dict[str | None, Mask], unit_task: str | None
    ) -> None:
        """A thread may have changed its own mask since it was counted."""
        for tid, thread in process.threads.items():
            if thread.given is None and (unit_task or thread.task) in targets:
                mask = get_mask(tid)
                if mask is not None and mask != thread.original.cpus:
                    thread.original = Original(mask, pinned=not mask >= self.census.room_of(tid))

    def _plan_cpusets(
        self,
        plan: Plan,
        placement: Placement,
        sites: Sites,
        units: dict[str, str],
        insist_on: Set[int] | None,
    ) -> None:
        in_force = self.record.in_force or {}
        by_cpuset: dict[str | None, dict[int, ProcessEntry]] = defaultdict(dict)
        for pid, process in self.record.processes.items():
            by_cpuset[process.cpuset][pid] = process
        for cgroup, entry in self.record.cpusets.items():
            pids, inhabitants = by_cpuset[cgroup].keys(), by_cpuset[cgroup].values()
            insist = insist_on is not None and (not pids or not insist_on.isdisjoint(pids))
            entry.task, cpus = units.get(cgroup, entry.task), None
            if cgroup in units or (not entry.unit and pids and entry.task in placement):
                cpus = placement[entry.task] | self._leeway(entry, inhabitants, sites.reach_of(cgroup))
            elif entry.unit and entry.task not in placement and entry.task in in_force:
                cpus = in_force[entry.task]  # They are all offline, so the kernel gives it its slice's.
            elif entry.unit and not entry.unit.allowed_cpus and self._cpus_away:
                cpus = sites.reach_of(cgroup) | self._cpus_away  # Giving it back may turn the controller off.
            if cpus:
                for mask in (cpus, placement.get(entry.task, cpus)):
                    entry.bequests[mask] = entry.default
                    for process in inhabitants:
                        process.bequests.setdefault(mask, entry.default)
                if self.hierarchy and not entry.unit and (insist or cpus != entry.given):
                    lacking = self.hierarchy.lacking_controller(posixpath.dirname(cgroup))
                    self.record.controllers += [c for c in lacking if c not in self.record.controllers]
            if insist or cpus != entry.given:
                entry.given = cpus
                plan.cpusets.append(cgroup)
                # Before Linux 6.2 a change of a cpuset resets the masks in it.
                for process in inhabitants if cpus else ():
                    plan.place |= {tid: thread for tid, thread in process.threads.items() if thread.given}

    def _leeway(self, entry: CpusetEntry, inhabitants: Iterable[ProcessEntry], reach: Mask) -> Mask:
        """The CPUs that a cpuset holds for its task's own pins: never more than the task had without us."""
        room = (entry.unit and entry.unit.allowed_cpus & reach) or reach
        if all(map(self._is_starting, inhabitants)):
            return room
        return room & (entry.unit.pins if entry.unit else frozenset()).union(
            self.record.pins.get(entry.task, ())
        )

    def _is_starting(self, process: ProcessEntry) -> bool:
        return process.start_ticks > self._started_by_ticks

    def plan_irqs(self, placement: Placement, insist: bool) -> dict[int, Mask | None]:
        """The CPUs for each interrupt that is to move; None gives the original back."""
        moves, online = {}, online_cpus()
        for irq, entry in list(self.record.irqs.items()):
            target = online.intersection(placement.get(entry.task or "", ())) or None
            if target == entry.given and not (insist and target):
                continue
            if not irqs.is_same(irq, entry):
                del self.record.irqs[irq]
                continue
            if entry.given is None:
                entry.original = irqs.affinity(irq) or entry.original
            entry.given = target or entry.given
            moves[irq] = target
        return moves


def _claimed_tids(process: ProcessEntry) -> list[int]:
    """Its other threads may be in other cgroups, which say nothing of these."""
    return [tid for tid, thread in process.threads.items() if thread.task] or list(process.threads)
