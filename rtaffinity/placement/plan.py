"""Works out the writes that lead to a placement, and enters them in the record. Changes nothing in Linux."""

import posixpath
import time
from collections import defaultdict
from dataclasses import dataclass, field

from rtaffinity.model.problem import Placement
from rtaffinity.placement import irqs
from rtaffinity.placement.census import Census, bequests_of
from rtaffinity.placement.cgroups import Hierarchy
from rtaffinity.placement.kernel import Mask, format_mask, get_mask, online_cpus
from rtaffinity.placement.record import CpusetEntry, Original, ProcessEntry, Record, ThreadEntry
from rtaffinity.placement.sites import Site, Sites, unit_name
from rtaffinity.placement.units import Systemd

_VACANCY_S = 60.0
"""A unit with no process keeps its AllowedCPUs this long, so that a restart lands in the right place."""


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

    def plan(self, placement: Placement, pids: set[int], insist: bool) -> Plan:
        """Plan for these processes. Unless we `insist`, what the record has as done is not done again."""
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
        for pid, site in located.items():
            self._plan_process(plan, pid, site, placement, units, insist)
        self._plan_cpusets(plan, placement, sites, units, insist)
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
        insist = insist or cpuset != process.cpuset

        self._note_originals(process, targets, unit_task)
        owner = unit_task or process.whole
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
            if thread.given and (insist or thread.task not in in_force):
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
        self, plan: Plan, placement: Placement, sites: Sites, units: dict[str, str], insist: bool
    ) -> None:
        inhabitants: dict[str | None, list[ProcessEntry]] = defaultdict(list)
        for process in self.record.processes.values():
            inhabitants[process.cpuset].append(process)
        for cgroup, entry in self.record.cpusets.items():
            cpus = None
            if entry.unit and cgroup in units:
                entry.task = units[cgroup]
                entry.unit.pins |= _own_pins(inhabitants[cgroup])
                # A restarted service pins itself again, and would fail if those CPUs were not allowed.
                cpus = placement[entry.task] | (entry.unit.pins & sites.reach_of(cgroup))
            elif not entry.unit and inhabitants[cgroup] and entry.task in placement:
                pins = _own_pins(inhabitants[cgroup]).union(self.record.pins.get(entry.task, ()))
                self.record.pins[entry.task] = pins
                cpus = placement[entry.task] | (pins & sites.reach_of(cgroup))
            elif entry.unit and entry.task not in placement:
                # Its CPUs may only be offline. Turning the controller off now would, before Linux 6.2,
                # keep every thread on the machine off them for good.
                cpus = (self.record.in_force or {}).get(entry.task)
            if cpus:
                for mask in (cpus, placement.get(entry.task, cpus)):
                    entry.bequests[mask] = entry.default
                    for process in inhabitants[cgroup]:
                        process.bequests.setdefault(mask, entry.default)
                if self.hierarchy and not entry.unit and (insist or cpus != entry.given):
                    lacking = self.hierarchy.lacking_controller(posixpath.dirname(cgroup))
                    self.record.controllers += [c for c in lacking if c not in self.record.controllers]
            if insist or cpus != entry.given:
                entry.given = cpus
                plan.cpusets.append(cgroup)
                # Before Linux 6.2 a change of a cpuset resets the masks in it.
                for process in inhabitants[cgroup] if cpus else ():
                    plan.place |= {tid: thread for tid, thread in process.threads.items() if thread.given}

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


def _own_pins(processes: list[ProcessEntry]) -> Mask:
    """With isolcpus every service starts with PID 1's narrowed mask, which is no pin of its own."""
    originals = {thread.original for process in processes for thread in process.threads.values()}
    return frozenset().union(*(cpus for cpus, pinned in originals if pinned and cpus != get_mask(1)))
