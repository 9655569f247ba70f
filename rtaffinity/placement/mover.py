"""Brings Linux in line with a placement: record, write, read back, tidy up.

Every step can be repeated, so going back after a failure or a kill is one more `converge`.
"""

import errno
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from enum import Enum, auto

from rtaffinity.errors import Error
from rtaffinity.model.problem import Placement
from rtaffinity.placement import irqs
from rtaffinity.placement.bystanders import Bystanders
from rtaffinity.placement.census import Census, bequests_of
from rtaffinity.placement.cgroups import Hierarchy, ancestors
from rtaffinity.placement.journal import Journal
from rtaffinity.placement.kernel import (
    Mask,
    format_mask,
    get_mask,
    is_old_kernel,
    online_cpus,
    possible_cpus,
    runs,
)
from rtaffinity.placement.outcome import Outcome
from rtaffinity.placement.plan import Plan, Planner
from rtaffinity.placement.record import Record, ThreadEntry
from rtaffinity.placement.sites import unit_name
from rtaffinity.placement.units import Systemd

_MOST_ROUNDS = 8
"""A thread born during a round may have the old mask. Rounds go on until one finds nothing to do."""


class Manner(Enum):
    TRIAL = auto()
    """Write everything, and stop at the first failure."""
    UNDO = auto()
    """Write everything, and go on after a failure, even that of the record."""
    FOLLOW = auto()
    """Write only what is new, so as not to race a rival, and go on after a failure."""


class Mover:
    def __init__(
        self,
        record: Record,
        journal: Journal,
        hierarchy: Hierarchy | None,
        masks_only: bool,
        on_step: Callable[[], None],
    ) -> None:
        self._on_step = on_step
        self.census = Census(record, hierarchy)
        self.bystanders = Bystanders(record, hierarchy, self._save_ahead)
        self._record = record
        self._journal = journal
        self._hierarchy = hierarchy
        self._systemd = Systemd()
        self._planner = Planner(record, hierarchy, self.census, self._systemd, masks_only)
        self._manner = Manner.TRIAL
        self._outcome = Outcome()
        self._cpusets_failed = False
        self._cpus_away: Mask = frozenset()

    def save(self) -> None:
        try:
            self._journal.save(self._record)
        except OSError as error:
            raise Error(
                f"cannot write the undo record {self._journal.path}: {error.strerror}",
                "make that folder writable, with room to spare",
            ) from error

    def converge(self, placement: Placement, pids: set[int], manner: Manner) -> Outcome:
        """Place or give back these processes, which the census has just counted, and all interrupts."""
        self._manner, self._outcome, self._cpusets_failed = manner, Outcome(), False
        self._record.settled = False
        self._record.cpus |= online_cpus()
        self._cpus_away = self._record.cpus_away()
        insist = manner is not Manner.FOLLOW
        # Interrupts go first, as the likeliest to refuse. One that cannot go back holds up nothing else:
        # it stays in the record, and is tried again each time.
        if moves := self._planner.plan_irqs(placement, insist):
            self._save_ahead()
            for irq, cpus in moves.items():
                self._move_irq(irq, cpus)
        irq_failures = len(self._outcome.failures)
        with closing(self._systemd):
            self._outcome.pids = self._move_threads(placement, pids, insist)
            if not self._cpusets_failed:
                self._tidy_up(self._outcome.pids)
        self._record.settled = len(self._outcome.failures) == irq_failures
        return self._outcome

    def _move_threads(self, placement: Placement, pids: set[int], insist: bool) -> set[int]:
        processes, due, insist_on = self._record.processes, pids, pids if insist else None
        for _ in range(_MOST_ROUNDS):
            if neighbours := self._in_our_units() - due:
                due = due | self.census.refresh(neighbours)
            pids = pids | due
            plan = self._planner.plan(placement, due, insist_on)
            if plan.obstacles and self._manner is Manner.TRIAL:
                raise Error(plan.obstacles[0], "keep the task's `cpus` within those")
            self._outcome.obstacles += plan.obstacles
            if not plan:
                break
            self._save_ahead()
            self._carry_out(plan)
            if self._cpusets_failed:
                break
            planned = {pid: set(processes[pid].threads) for pid in pids & processes.keys()}
            counted = self.census.refresh(pids) & processes.keys()
            due = {pid for pid in counted if processes[pid].threads.keys() != planned.get(pid)}
            insist_on = None
        return pids

    def _in_our_units(self) -> set[int]:
        """Whether a unit is kept or given back concerns all its processes."""
        units = [cgroup for cgroup, entry in self._record.cpusets.items() if entry.unit]
        return set().union(*map(self._hierarchy.pids, units)) if self._hierarchy else set()

    def _save_ahead(self) -> None:
        with suppress(Error) if self._manner is Manner.UNDO else nullcontext():
            self.save()

    @contextmanager
    def _step(self, act: str) -> Iterator[None]:
        self._on_step()
        try:
            yield
        except ProcessLookupError:
            pass
        except (OSError, Error) as error:
            self._fail(act, error)

    @contextmanager
    def _noting_cpuset_failures(self) -> Iterator[None]:
        before = len(self._outcome.failures)
        yield
        self._cpusets_failed |= len(self._outcome.failures) > before

    def _fail(self, act: str, error: OSError | Error) -> None:
        if isinstance(error, OSError):
            failure = Error(f"cannot {act}: {error.strerror}")
        elif isinstance(error, irqs.ImmovableIrq):
            failure = error
        else:
            failure = Error(f"cannot {act}: {error.message}", error.remedy)
        if self._manner is Manner.TRIAL:
            raise failure from None
        self._outcome.failures.append(str(failure))

    def _carry_out(self, plan: Plan) -> None:
        if self._hierarchy:
            with self._noting_cpuset_failures():
                self._write_cpusets(self._hierarchy, plan)
        # A cpuset must be left before a mask outside it can be set, and may have reset masks inside it.
        possible = possible_cpus()
        for tid, thread in plan.restore.items():
            self._on_step()
            self._restore(tid, thread, possible)
        for tid, thread in plan.place.items():
            self._on_step()
            self._place(tid, thread)

    def _move_irq(self, irq: int, cpus: Mask | None) -> None:
        entry = self._record.irqs[irq]
        with self._step(f"put IRQ {irq} on CPUs {format_mask(cpus or entry.original)}"):
            if irqs.affinity(irq) not in (cpus or entry.original, None):
                try:
                    irqs.move(irq, cpus or entry.original, entry.task)
                except irqs.ImmovableIrq:
                    if irqs.affinity(irq) == entry.original:
                        entry.task = entry.given = None
                    raise
            if cpus is None:
                entry.given = None
                self._outcome.released.irqs.append(irq)

    def _write_cpusets(self, hierarchy: Hierarchy, plan: Plan) -> None:
        entries = {cgroup: self._record.cpusets[cgroup] for cgroup in plan.cpusets}
        if leaving := {cgroup: e.unit for cgroup, e in entries.items() if e.unit and e.given is None}:
            with self.bystanders.shielded():
                for cgroup, unit in leaving.items():
                    with self._step(f"give {unit_name(cgroup)} its own AllowedCPUs back"):
                        taken = map(hierarchy.reserved_cpus, hierarchy.children(posixpath.dirname(cgroup)))
                        self._systemd.give_back(unit_name(cgroup), unit, possible_cpus().difference(*taken))
        for cgroup, entry in entries.items():
            if entry.given is None:
                continue
            target = unit_name(cgroup) if entry.unit else f"cpuset {cgroup}"
            with self._step(f"put {target} of task {entry.task} on CPUs {format_mask(entry.given)}"):
                with nullcontext() if hierarchy.has_controller(cgroup) else self.bystanders.shielded():
                    if entry.unit:
                        self._systemd.confine(target, entry.unit, entry.given)
                    else:
                        hierarchy.create(cgroup)
                        for parent in hierarchy.lacking_controller(posixpath.dirname(cgroup)):
                            hierarchy.enable(parent)
                        hierarchy.set_cpus(cgroup, entry.given)
                found, expected = hierarchy.effective_cpus(cgroup), entry.given & online_cpus()
                if expected and found != expected and hierarchy.folder(cgroup).exists():
                    raise Error(f"the kernel gave it CPUs {format_mask(found)}")
        for pid, cpuset in plan.moves.items():
            destination = f"into cpuset {cpuset}" if cpuset else "out of our cpuset"
            with self._step(f"move process {pid} {destination}"):
                now_in = hierarchy.cgroup_of_any(self._record.processes[pid].threads)
                if now_in and (cpuset or hierarchy.is_own(now_in)):
                    hierarchy.move(pid, cpuset or hierarchy.home(now_in))

    def _place(self, tid: int, thread: ThreadEntry) -> None:
        assert thread.given
        try:
            os.sched_setaffinity(tid, thread.given)
            if (found := get_mask(tid)) != thread.given and found:
                raise Error(f"the kernel gave it CPUs {format_mask(found)}")
        except (OSError, Error) as error:
            # One newcomer that refuses must not hold up the others. It shows as drift.
            if self._manner is not Manner.FOLLOW and runs(tid, thread.start_ticks):
                self._fail(
                    f"put thread {tid} of task {thread.task} on CPUs {format_mask(thread.given)}", error
                )

    def _restore(self, tid: int, thread: ThreadEntry, possible: Mask) -> None:
        cpus, pinned = thread.original
        try:
            try:
                os.sched_setaffinity(tid, cpus if pinned else possible)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                os.sched_setaffinity(tid, possible)
        except OSError as error:
            # EBUSY: it has turned to SCHED_DEADLINE, and so cannot be narrowed any more.
            if error.errno != errno.EBUSY and get_mask(tid) != cpus and runs(tid, thread.start_ticks):
                self._fail(f"give thread {tid} its CPUs {format_mask(cpus)} back", error)
                return
        if self._cpusets_failed:  # Our cpuset may have cut the mask, so this must be done again.
            return
        found = get_mask(tid)
        # Before Linux 6.2 no mask can be given an offline CPU. The thread stays ours until that returns.
        is_short = self._cpus_away and is_old_kernel()
        thread.given = found if is_short or thread.task in (self._record.in_force or ()) else None
        self.bystanders.note(tid, thread.start_ticks, cpus if pinned else possible)
        if found:
            self._outcome.released.threads += 1
            if pinned and found != cpus:
                self._outcome.released.notes.append(
                    f"thread {tid} had CPUs {format_mask(cpus)} but can now have only {format_mask(found)}"
                )

    def _tidy_up(self, pids: set[int]) -> None:
        record = self._record
        if self._hierarchy:
            with self._noting_cpuset_failures():
                self._remove_cpusets(self._hierarchy)
        if self._cpusets_failed:
            return
        tasks = record.tasks
        record.pins = {task: cpus for task, cpus in record.pins.items() if task in tasks}
        for cpuset in record.cpusets.values():
            masks = (cpuset.given, (record.in_force or {}).get(cpuset.task))
            cpuset.bequests = {mask: cpuset.default for mask in masks if mask}
        for pid in pids & record.processes.keys():
            process = record.processes[pid]
            if any(thread.given or thread.task in tasks for thread in process.threads.values()):
                shared = record.cpusets[process.cpuset].bequests if process.cpuset in record.cpusets else {}
                process.bequests = shared | bequests_of(pid, process)
            else:
                self.census.forget(pid)
        record.irqs = {irq: entry for irq, entry in record.irqs.items() if entry.given or entry.task in tasks}
        if record.is_empty:
            record.cpus = frozenset()

    def _remove_cpusets(self, hierarchy: Hierarchy) -> None:
        record, released = self._record, self._outcome.released
        leaving = {cgroup: entry for cgroup, entry in record.cpusets.items() if entry.given is None}
        for cgroup in (cgroup for cgroup, entry in leaving.items() if not entry.unit):
            with self._step(f"remove cpuset {cgroup}"):
                hierarchy.remove(cgroup)
                del record.cpusets[cgroup]
                released.cpusets += 1
        if units := [cgroup for cgroup, entry in leaving.items() if entry.unit]:
            with self._step("have systemd reload its units"):
                with self.bystanders.shielded():
                    self._systemd.reload()
                for cgroup in units:
                    del record.cpusets[cgroup]
                    released.units.append(unit_name(cgroup))
        if self._cpus_away:
            return  # The controller took them out of others' masks, and only it puts them back.
        needed = {path for cgroup in record.cpusets for path in ancestors(cgroup)}
        if unneeded := [cgroup for cgroup in reversed(record.controllers) if cgroup not in needed]:
            with self._step("turn the cpuset controller off again"):
                with self.bystanders.shielded():
                    for cgroup in unneeded:
                        hierarchy.disable(cgroup)
                record.controllers = [cgroup for cgroup in record.controllers if cgroup in needed]
