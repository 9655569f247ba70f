"""The one writer of placements."""

import os
import time
from collections.abc import Callable, Container, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Self

from rtaffinity.errors import Error
from rtaffinity.model.members import Members
from rtaffinity.model.problem import Placement
from rtaffinity.placement.cgroups import Hierarchy
from rtaffinity.placement.drift import Drift, DriftKind, find_drift
from rtaffinity.placement.inspector import Inspector
from rtaffinity.placement.journal import Journal
from rtaffinity.placement.kernel import (
    cpu_landmarks,
    format_mask,
    get_mask,
    now_ticks,
    online_cpus,
    possible_cpus,
)
from rtaffinity.placement.lock import WriterLock
from rtaffinity.placement.mover import Manner, Mover
from rtaffinity.placement.outcome import Outcome, Released
from rtaffinity.placement.pins import Infants, started_by_ticks
from rtaffinity.placement.record import Record

_SWEEP_S = 0.5
"""How often to look for threads and children that inherited our masks but belong to no task."""
_RETRY_S = 1.0


class Placer(Inspector):
    """Use it in a `with`: that takes the lock, and undoes an unfinished trial on the way in and out."""

    def __init__(
        self,
        run_dir: Path,
        masks_only: bool = False,
        on_step: Callable[[], None] = lambda: None,
        briefly: bool = False,
    ) -> None:
        """`on_step` is called before each write. Cgroup writes wait for RCU, so many can take a minute.

        A second writer is refused, unless the first is here only `briefly`: then it waits.
        """
        super().__init__(run_dir, masks_only)
        self._on_step = on_step
        self._briefly = briefly
        self.recovered: str | None = None
        """What was found unfinished or damaged on entering, and what was done about it."""
        self._run_dir = run_dir
        self._members: Mapping[str, Members] | None = None
        self._made_ticks, self._started_by_ticks = now_ticks(), 0
        self._sweep_due = 0.0
        self._cpus_at_sweeps = [cpu_landmarks()]
        self._recovery = Released()

    def _load(self, run_dir: Path) -> Record:
        return Record()  # The real one is read under the lock.

    def __enter__(self) -> Self:
        self._lock = WriterLock(self._run_dir, self._briefly)
        try:
            self._recover()
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._record.trial is not None or not self._record.settled:
                self.revert()
        finally:
            self._lock.close()

    def take_as_running(self) -> None:
        """The processes that were here before us have been measured at work, so their start-up is over."""
        self._record.running_ticks = self._made_ticks

    def apply(self, placement: Placement, members: Mapping[str, Members]) -> None:
        """Begin a trial. If any part fails, go back as `revert` does and raise Error."""
        online = online_cpus()
        for task, cpus in placement.items():
            if not cpus or not cpus <= online:
                raise Error(
                    f"cannot put task {task} on CPUs {format_mask(frozenset(cpus)) or 'none'}: "
                    f"the online CPUs are {format_mask(online)}"
                )
        try:
            trial = {task: frozenset(cpus) for task, cpus in placement.items()}
            outcome = self._switch(trial, Manner.TRIAL, members)
        except BaseException as failure:
            try:
                self.revert()
            except Error as second:
                raise Error(f"{failure}; then, going back: {second.message}", second.remedy) from failure
            raise
        self._watch_infants(outcome, in_trial=True)

    def accept(self) -> None:
        """Keep the trial in force: it now outlives this process."""
        record = self._record
        before = record.accepted, record.trial
        record.accepted, record.trial = record.in_force, None
        try:
            self._mover.save()
        except Error:
            record.accepted, record.trial = before
            raise

    def revert(self) -> None:
        """Go back to the accepted placement, or to the originals if there is none."""
        _raise_any(self._switch(None, Manner.UNDO).failures, "run `rtaffinity release` once that is mended")

    def reapply(self, members: Mapping[str, Members]) -> None:
        """Write the placement in force again. A task whose CPUs are all offline gets its originals."""
        self._cpus_at_sweeps = [cpu_landmarks()]
        outcome = self._converge(Manner.UNDO, members)
        _raise_any(outcome.failures + outcome.obstacles)

    def release(self) -> Released:
        """Give everything back as it was before we touched it."""
        record = self._record
        record.accepted = record.trial = None
        outcome = self._converge(Manner.UNDO)
        _raise_any(outcome.failures, "the rest was given back; release again once that is mended")
        if not record.is_empty and (away := record.cpus_away()):
            raise Error(
                f"cannot give CPU {format_mask(away)} back to the tasks while it is offline",
                "the rest was given back; bring it online and release again, or reboot",
            )
        earlier, self._recovery = self._recovery, Released()
        return earlier + outcome.released

    def follow(self, members: Mapping[str, Members]) -> list[str]:
        """Place newcomers and give back those that left. Returns what could not be done, and why."""
        if self._record.is_empty:
            return []
        try:
            return self._follow(members)
        except Error as error:
            return [str(error)]

    def drift(self) -> list[Drift]:
        """What others have changed. What a newborn or a CPU change did is left to `follow`."""
        found = find_drift(self._record, self._hierarchy, self._infants.excused())
        if found and any(cpus != cpu_landmarks() for cpus in self._cpus_at_sweeps[-2:]):
            return [drift for drift in found if drift.kind is DriftKind.OFFLINE]
        return found

    def _follow(self, members: Mapping[str, Members]) -> list[str]:
        census, sweep = self._mover.census, time.monotonic() >= self._sweep_due
        if not self._record.settled:
            if time.monotonic() < self._sweep_due + _RETRY_S:
                return []
            self._sweep_due = time.monotonic()
            self._mover.save()  # Unlike an undo, a newcomer waits until it can be recorded.
            return self._converge(Manner.UNDO, members).failures
        if sweep:
            self._sweep_due = time.monotonic() + _SWEEP_S
            # A CPU that comes or goes may reset any mask, and does so a moment later: write twice.
            self._cpus_at_sweeps = [*self._cpus_at_sweeps[-2:], cpu_landmarks()]
            if any(cpus != self._cpus_at_sweeps[-1] for cpus in self._cpus_at_sweeps):
                return self._converge(Manner.UNDO, members).failures
        pids = self._note_self_pins()
        changed = self._changed(members)
        if changed:
            pids |= census.assign(changed)
        if sweep:
            pids |= census.refresh(census.stirred() | self._newly_started())
        outcome = Outcome()
        if pids or changed:
            outcome = self._mover.converge(self.in_force or {}, pids, Manner.FOLLOW)
            self._watch_infants(outcome, in_trial=False)
        if (sweep and self._mover.bystanders.tend()) or pids or changed:
            self._mover.save()
        return outcome.failures + outcome.obstacles

    def _changed(self, members: Mapping[str, Members], also: Container[str] = ()) -> dict[str, Members]:
        """The placed tasks that differ from last time. One that is not mentioned keeps its threads."""
        before, self._members = self._members or {}, members
        if members is before and not also:
            return {}
        tasks = self._record.tasks & members.keys()
        return {task: members[task] for task in tasks if task in also or before.get(task) != members[task]}

    def _switch(
        self, trial: Placement | None, manner: Manner, members: Mapping[str, Members] | None = None
    ) -> Outcome:
        """Begin or end a trial. A task that stays, and that Linux shows in its place, is left alone."""
        record, tasks = self._record, None
        before, after = record.in_force, record.accepted if trial is None else trial
        if before and after and record.settled:
            tasks = {task for task, _ in before.items() ^ after.items()}
            tasks |= {drift.task for drift in find_drift(record, self._hierarchy, ())}
        record.trial = trial
        return self._converge(manner, members, tasks)

    def _converge(
        self, manner: Manner, members: Mapping[str, Members] | None = None, tasks: Set[str] | None = None
    ) -> Outcome:
        """Write these tasks, or all, and whatever else has changed."""
        record, census = self._record, self._mover.census
        # Unless it is settled, a mask may differ because we have not written it yet.
        due = self._note_self_pins() if record.settled else set()
        record.settled = False
        self._mover.bystanders.tend(at_once=self.in_force is None)
        due |= self._newly_started()
        due |= record.processes.keys() if tasks is None else census.pids_of(tasks) | census.stirred()
        pids = set()
        if members is not None:
            pids = census.assign(self._changed(members, also=record.tasks if tasks is None else tasks))
        pids |= census.refresh(due - pids)
        outcome = self._mover.converge(self.in_force or {}, pids, manner)
        self._mover.bystanders.tend()
        try:
            self._mover.save()
        except Error as error:
            if manner is Manner.TRIAL:
                raise
            outcome.failures.append(error.message)
        return outcome

    def _newly_started(self) -> set[int]:
        """The processes whose start-up has ended since the last call, so that their cpusets can close."""
        before, self._started_by_ticks = self._started_by_ticks, started_by_ticks(self._record)
        processes = self._record.processes.items()
        return {pid for pid, p in processes if p.whole and before < p.start_ticks <= self._started_by_ticks}

    def _watch_infants(self, outcome: Outcome, in_trial: bool) -> None:
        processes = self._record.processes
        self._infants.watch((processes[pid] for pid in outcome.pids & processes.keys()), in_trial)

    def _note_self_pins(self) -> set[int]:
        """Returns the processes to place again."""
        if not (tids := self._infants.note_pins()):
            return set()
        return {
            pid for pid, process in self._record.processes.items() if not tids.isdisjoint(process.threads)
        }

    def _recover(self) -> None:
        journal = Journal(self._run_dir)
        self._record, remark, lost = journal.load()
        record, remarks = self._record, [remark] if remark else []
        self._mover = Mover(record, journal, self._hierarchy, self._masks_only, self._on_step)
        self._infants = Infants(self._mover.census.room_of)
        if record.is_empty and self._hierarchy and not self._masks_only:
            self._recovery = _scavenge(self._hierarchy)
        if lost or self._recovery.cpusets:
            remarks = remarks or [f"the undo record {journal.path} is missing"]
            remarks.append(
                "the threads in our cpusets were given the default CPUs, but other masks, "
                "AllowedCPUs and IRQ affinities stay as they are until a reboot"
            )
        if record.trial is not None or not record.settled:
            what = "a trial" if record.trial is not None else "a change of placement"
            goal = "their original CPUs" if record.accepted is None else "the accepted placement"
            record.trial = None
            outcome = self._converge(Manner.UNDO)
            if record.accepted is None:
                self._recovery = outcome.released
            remarks += [
                f"{what} was left unfinished; the tasks were returned to {goal}",
                *outcome.failures[:3],
            ]
        elif remark:
            self._mover.save()
        self.recovered = "; ".join(remarks) or None


def _scavenge(hierarchy: Hierarchy) -> Released:
    """Without a record, only our own cpusets can be recognised, by their names."""
    released = Released()
    for cgroup in hierarchy.find_own():
        tids = hierarchy.tids(cgroup)
        try:
            hierarchy.remove(cgroup)
        except OSError as error:
            raise Error(f"cannot remove cpuset {cgroup}: {error.strerror}", "run as root") from error
        usual = (get_mask(1) or frozenset()) & hierarchy.effective_cpus(hierarchy.home(cgroup))
        for tid in tids:
            with suppress(OSError):
                os.sched_setaffinity(tid, usual or possible_cpus())
        released += Released(threads=len(tids), cpusets=1)
    return released


def _raise_any(problems: list[str], remedy: str | None = None) -> None:
    if problems := list(dict.fromkeys(problems)):
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise Error(problems[0] + more, remedy)
