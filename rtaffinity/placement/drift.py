"""Where Linux no longer shows what the record says. Reads only."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from enum import StrEnum

from rtaffinity.placement import irqs
from rtaffinity.placement.cgroups import Hierarchy
from rtaffinity.placement.kernel import Mask, format_mask, get_mask, online_cpus, runs
from rtaffinity.placement.record import Record
from rtaffinity.placement.sites import unit_name
from rtaffinity.text import first_of


class DriftKind(StrEnum):
    OFFLINE = "offline"
    """A CPU of the task has gone. This is no rival's doing."""
    MASK = "mask"
    CGROUP = "cgroup"
    UNIT = "unit"
    IRQ = "irq"


@dataclass(frozen=True)
class Drift:
    task: str
    kind: DriftKind
    text: str
    expected: frozenset[int]
    found: frozenset[int]

    def __str__(self) -> str:
        return self.text


def find_drift(record: Record, hierarchy: Hierarchy | None, excused_tids: Container[int]) -> list[Drift]:
    online = online_cpus()
    void = [
        Drift(
            task,
            DriftKind.OFFLINE,
            f"task {task} has CPUs {format_mask(cpus)}, but {format_mask(cpus - online)} is offline",
            cpus,
            cpus & online,
        )
        for task, cpus in (record.in_force or {}).items()
        if not cpus <= online
    ]
    changed = [*_masks(record, excused_tids), *_irqs(record)]
    if hierarchy:
        changed += _cpusets(record, hierarchy, online)
    void_tasks = {drift.task for drift in void}
    return void + [drift for drift in changed if drift.task not in void_tasks]


def _drift(task: str, kind: DriftKind, what: str, expected: Mask, found: Mask) -> Drift:
    text = f"{what} of task {task}: CPUs {format_mask(found)} instead of {format_mask(expected)}"
    return Drift(task, kind, text, expected, found)


def _masks(record: Record, excused_tids: Container[int]) -> Iterator[Drift]:
    placement = record.in_force or {}
    strays: dict[tuple[str, Mask], list[int]] = defaultdict(list)
    for process in record.processes.values():
        for tid, thread in process.threads.items():
            if thread.task is None or thread.task not in placement or tid in excused_tids:
                continue
            found = get_mask(tid)
            if found and found != placement[thread.task] and runs(tid, thread.start_ticks):
                strays[thread.task, found].append(tid)
    for (task, mask), tids in strays.items():
        what = f"thread {first_of(map(str, tids), 1)}"
        yield _drift(task, DriftKind.MASK, what, placement[task], mask)


def _irqs(record: Record) -> Iterator[Drift]:
    for irq, entry in record.irqs.items():
        found = irqs.affinity(irq)
        if entry.task and entry.given and found and found != entry.given and irqs.is_same(irq, entry):
            yield _drift(entry.task, DriftKind.IRQ, f"IRQ {irq}", entry.given, found)


def _cpusets(record: Record, hierarchy: Hierarchy, online: Mask) -> Iterator[Drift]:
    for cgroup, entry in record.cpusets.items():
        found = hierarchy.effective_cpus(cgroup)
        if entry.given and found != entry.given & online and hierarchy.folder(cgroup).exists():
            if entry.unit:
                yield _drift(entry.task, DriftKind.UNIT, f"unit {unit_name(cgroup)}", entry.given, found)
            else:
                yield _drift(entry.task, DriftKind.CGROUP, f"cpuset {cgroup}", entry.given, found)
    for pid, process in record.processes.items():
        held = record.cpusets.get(process.cpuset or "")
        now_in = held and hierarchy.cgroup_of(pid)
        if held and held.given and now_in and now_in != process.cpuset and runs(pid, process.start_ticks):
            text = f"process {pid} of task {held.task} was moved from cgroup {process.cpuset} to {now_in}"
            yield Drift(held.task, DriftKind.CGROUP, text, held.given, hierarchy.effective_cpus(now_in))
