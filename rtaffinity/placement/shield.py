"""The shield keeps all that no task names off the critical tasks' CPUs. This is its part for threads.

It narrows masks and makes no cpuset. New threads inherit a mask just as well, and a cpuset would refuse the
pin of a real-time program that starts later, and on Linux 6.1 wipe the pins that are to be left alone.
"""

import errno
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from rtaffinity.linux.cgroups import read_exclusive_cpus
from rtaffinity.linux.procfs import Stat
from rtaffinity.model.settings import SHIELD, exclusive_around
from rtaffinity.placement.actuator import DriftKind, Purpose, WritePass
from rtaffinity.placement.bystanders import BystanderMasks
from rtaffinity.placement.journal import ShieldEntry, ThreadEntry, UndoRecord
from rtaffinity.placement.kernel import Kernel, Mask, format_mask, get_mask, now_ticks
from rtaffinity.placement.shield_files import KernelMasks
from rtaffinity.placement.unnamed import UnnamedThreads, is_beyond_reach, read_shielded

_MOST_ROUNDS, _MOST_NAMED = 8, 20
_FORK_S = 0.02
"""A child that is being made has its parent's old mask, and does not show in /proc yet."""
_YOUNG_SWEEPS, _MOST_YOUNG_IDS, _IDS_IN_FLIGHT = 4, 1024, 64
_CENSUS_CPU_SHARE, _LONGEST_PAUSE_S = 0.003, 10.0


@dataclass(frozen=True)
class ShieldStatus:
    cpus: list[int]
    within: str | None
    threads: int
    """How many are kept off those CPUs, as of the last count."""
    irqs: int
    left: tuple[str, ...]
    """What may still run on them, and why. Per-CPU kernel threads go without saying."""


@dataclass
class _Round:
    """One look at some threads."""

    threads: UnnamedThreads
    shielded: Mask
    insist: bool
    """Whether to move also the threads that have pinned themselves again."""
    moves: dict[int, tuple[Stat, Mask]] = field(default_factory=dict)


class ShieldWriter:
    def __init__(
        self, kernel: Kernel, record: UndoRecord, bystanders: BystanderMasks, save: Callable[[], None]
    ) -> None:
        self._kernel, self._record, self._bystanders, self._save = kernel, record, bystanders, save
        self._files = KernelMasks(kernel, record)
        self.own_pids: Set[int] = frozenset()
        """The helpers of this process, which moves them and itself."""
        self.counted_ticks = 0
        """When the tasks' threads were last counted. A later thread may be theirs."""
        self.given_back: set[int] = set()
        """The threads that have just left a task."""
        self._cpus, self._kept = list[int](), 0
        self._left: dict[int, str] = {}
        self._own_pins: set[int] = set()
        """The threads that were found with a pin, which they did not just inherit through the shield."""
        self._last_ids: deque[int] = deque(maxlen=_YOUNG_SWEEPS)
        self._census_due_s = 0.0

    @property
    def left(self) -> tuple[str, ...]:
        return *self._left.values(), *self._files.left.values()

    @property
    def status(self) -> ShieldStatus | None:
        entry, setting = self._record.shield, self._record.settings.get(SHIELD)
        if not (entry and setting):
            return None
        if not self._cpus:
            self._count()
        left = self.left[:_MOST_NAMED]
        return ShieldStatus(self._cpus, entry.within, self._kept, self._files.moved_irqs, left)

    def converge(self, change: WritePass) -> None:
        """Put up, move or take down the shield, as the settings in force ask."""
        record, setting = self._record, self._record.settings.get(SHIELD)
        if not (setting or record.shield):
            return
        entry = record.shield = record.shield or ShieldEntry(now_ticks())
        if setting:
            entry.within = setting.value if isinstance(setting.value, str) else None
        entry.exclusive = self._read_exclusive()
        shielded, seen = self._shielded(change), set[int]()
        in_use = [shielded, setting.cpus] if setting and entry.exclusive else [shielded]
        self._left, self.given_back = {}, set()
        for number in range(_MOST_ROUNDS):
            counters = self._kernel.proc.id_counters()
            tids = self._all_tids()
            look = self._look(tids - seen, shielded, insist=True)
            seen |= tids
            if not number:
                self._files.plan(shielded, insist=True)
                entry.shielded = list({*entry.shielded, *in_use})
            elif not look.moves:
                break
            self._save()
            self._write(change, look)
            self._files.write(change)
            if look.moves and self._kernel.proc.id_counters() != counters and not setting:
                time.sleep(_FORK_S)
        self._forget_all_but(tids)
        self._count()
        self._last_ids.append(counters.last_id - _IDS_IN_FLIGHT if counters else 0)
        if DriftKind.SHIELD not in change.failed:
            entry.shielded = in_use
            if not (setting or shielded or any(file.given for file in entry.files.values())):
                record.shield = None

    def sweep(self, change: WritePass) -> None:
        """Between placements: move the newcomers that did not inherit the shield, and note what is left."""
        if not (entry := self._record.shield) or SHIELD not in self._record.settings:
            return
        shielded, is_at_rest = self._shielded(change), self._record.trial is None
        is_outdated = shielded not in entry.shielded  # As when the system's last CPU has been isolated.
        if is_at_rest and (is_outdated or self._read_exclusive() != entry.exclusive):  # A pod came or went.
            self.converge(change)
            self._save()
        elif not is_outdated:
            self._move_newcomers(change, entry, shielded)

    def _move_newcomers(self, change: WritePass, entry: ShieldEntry, shielded: Mask) -> None:
        # Programs pin themselves just after birth, and ids are given out in order.
        counters = self._kernel.proc.id_counters()
        self._last_ids.append(last_id := counters.last_id if counters else 0)
        young = range(max(self._last_ids[0], last_id - _MOST_YOUNG_IDS, 0) + 1, last_id + 1)
        # A look at every thread takes too long for a trial, which must be watched.
        is_census = self._record.trial is None and time.monotonic() >= self._census_due_s
        started_s = time.thread_time()
        if not (young or is_census or self.given_back or self._left):
            return
        threads = UnnamedThreads(self._kernel, self._record)
        entries, due = entry.threads, {*young, *self._left, *self.given_back}
        newborn, siblings = set[int](), set[int]()
        if is_census:
            everyone = self._all_tids() if threads.scope is None else threads.scope
            self._forget_all_but(everyone)
            # These are entered while their parents live, and checked in case they have turned real-time.
            newborn = {t for t in everyone if t not in entries or threads.is_own_pin(entries[t][1])}
            due.update(everyone)
            self._files.plan(shielded, insist=False)
        for tid in due - newborn:
            if shielded.isdisjoint(_mask_of(tid)):
                due.remove(tid)
                self._left.pop(tid, None)
        # Once a newcomer is moved, the threads that it made before its pin would seem to have that too.
        for tid in () if is_census else due - entries.keys():
            if tid not in siblings and (threads.scope is None or tid in threads.scope):
                siblings.update(self._kernel.proc.tids(tid))
        look = self._look(due | (siblings - entries.keys()), shielded, insist=False, threads=threads)
        self.given_back = set()
        if look.moves or self._files.has_work:
            self._save()
            self._write(change, look)
            self._files.write(change)
        if is_census:
            self._count()
            pause_s = (time.thread_time() - started_s) / _CENSUS_CPU_SHARE
            self._census_due_s = time.monotonic() + min(pause_s, _LONGEST_PAUSE_S)

    def _count(self) -> None:
        if (entry := self._record.shield) and (setting := self._record.settings.get(SHIELD)):
            cpus, others = (
                read_shielded(self._kernel, setting.cpus, entry.exclusive),
                {*self._left, *self._of_tasks()},
            )
            originals = Counter(one for tid, (_, one) in entry.threads.items() if tid not in others)
            self._cpus = sorted(cpus)
            self._kept = sum(count for one, count in originals.items() if not one.cpus.isdisjoint(cpus))

    def _shielded(self, change: WritePass) -> Mask:
        entry, setting = self._record.shield, self._record.settings.get(SHIELD)
        cpus = (
            read_shielded(self._kernel, setting.cpus, entry.exclusive) if entry and setting else frozenset()
        )
        # Before Linux 6.2 no mask can be given an offline CPU. The threads stay ours until that returns.
        return cpus | change.cpus_away if self._kernel.forgets_masks else cpus

    def _read_exclusive(self) -> Mask:
        setting = self._record.settings.get(SHIELD)
        return (
            exclusive_around(setting.cpus, read_exclusive_cpus(self._kernel.root)) if setting else frozenset()
        )

    def _all_tids(self) -> set[int]:
        return {tid for _, tid, _ in self._kernel.proc.threads(fresh=True)}

    def _forget_all_but(self, tids: Set[int]) -> None:
        """One that has left the cgroup `within` still lives, and has a mask to be given back."""
        assert self._record.shield
        entries = self._record.shield.threads
        for tid in entries.keys() - tids:
            if not self._kernel.runs(tid, entries[tid][0]):
                del entries[tid]
        self._own_pins &= entries.keys()

    def _of_tasks(self) -> dict[int, ThreadEntry]:
        placed = self._record.in_force or {}
        threads = (item for process in self._record.processes.values() for item in process.threads.items())
        return {tid: thread for tid, thread in threads if thread.given or thread.task in placed}

    def _look(
        self, tids: Set[int], shielded: Mask, insist: bool, threads: UnnamedThreads | None = None
    ) -> _Round:
        """Enter these threads in the record, and find those to move."""
        assert self._record.shield
        look = _Round(threads or UnnamedThreads(self._kernel, self._record), shielded, insist)
        own = {tid for pid in (os.getpid(), *self.own_pids) for tid in self._kernel.proc.tids(pid)}
        of_tasks = self._of_tasks() if tids else {}
        entries = self._record.shield.threads
        # The unknown come first: a maker that has pinned itself since is about to get a new original.
        for tid in sorted(tids - own, key=lambda tid: (tid in entries, tid)):
            if (held := of_tasks.get(tid)) and held.given:
                # Once it is given back, its own pin must not pass for the shield's.
                entries[tid] = held.start_ticks, held.original
            elif (mask := _mask_of(tid)) and (birth := self._kernel.stat(tid)):
                self._plan(look, tid, birth, mask, is_named=bool(held))
        return look

    def _plan(self, look: _Round, tid: int, birth: Stat, mask: Mask, is_named: bool) -> None:
        """A thread that a task is about to take is given back first."""
        assert self._record.shield
        entries, threads = self._record.shield.threads, look.threads
        if is_beyond_reach(birth):
            return
        is_inside = threads.scope is None or (tid in threads.scope and not birth.is_kernel)
        is_inside &= not (is_named or threads.polls_own_interface(birth))
        known = entries[tid][1] if tid in entries and entries[tid][0] == birth.start_ticks else None
        original = threads.inherited(tid, birth, mask)
        if not original:
            if is_named:  # Once it is given back, its own pin must not pass for the shield's.
                entries[tid] = birth.start_ticks, threads.original(tid, birth, mask)
                return
            is_too_new = birth.start_ticks >= self.counted_ticks and not known
            if not is_inside or (is_too_new and self._may_be_a_tasks(mask)):
                entries.pop(tid, None)
                return
            original = threads.original(tid, birth, mask)
            if known and not original.pinned and self._kernel.forgets_masks:
                original = known  # Such a kernel wipes masks.
        entries[tid] = birth.start_ticks, original
        if mask == original.cpus and original.pinned:
            self._own_pins.add(tid)
        name = f"thread {tid} ({birth.name})"
        why = threads.why_left_alone(birth, original) if tid in self._own_pins else birth.why_unmovable
        avoided, remark = look.shielded if is_inside and not why else frozenset(), self._left.pop(tid, None)
        if avoided and (exclusive := self._record.shield.exclusive) and threads.cpuset_cpus(tid) <= exclusive:
            avoided = self._record.settings[SHIELD].cpus  # The pod's other threads keep its other CPUs.
        if why and is_inside and not original.cpus.isdisjoint(look.shielded):
            self._left[tid] = f"{name} is left on CPUs {original.cpu_list}: {why}"
        if mask == original.cpus - avoided or birth.why_unmovable:
            return
        target = threads.narrowed(tid, original, avoided)
        if not target.isdisjoint(avoided):
            self._left[tid] = f"{name} is left on CPUs {format_mask(target)}: its cpuset has no other"
        elif known and not look.insist and tid not in self.given_back and not mask.isdisjoint(avoided):
            self._left[tid] = remark or f"{name} was put on CPUs {format_mask(mask)} again by someone else"
            if mask < threads.cpuset_cpus(tid):  # It is a pin, and writing again would start a race.
                return
        # A CPU that is offline or outside the cpuset does not show in a mask, but must be asked for again.
        if target != mask or (look.insist and mask != original.cpus):
            look.moves[tid] = birth, avoided

    def _may_be_a_tasks(self, mask: Mask) -> bool:
        """A new thread that has inherited its mask from a placed one is the tracker's to give back."""
        return any(format_mask(mask) in process.inherited for process in self._record.processes.values())

    def _write(self, change: WritePass, look: _Round) -> None:
        assert self._record.shield
        entries = self._record.shield.threads
        for tid, (birth, avoided) in look.moves.items():
            original = entries[tid][1]
            expected = look.threads.narrowed(tid, original, avoided)
            request = look.threads.request(original, avoided, expected)
            with change.step(DriftKind.SHIELD, f"put unnamed thread {tid} on CPUs {format_mask(expected)}"):
                try:
                    os.sched_setaffinity(tid, request)
                except OSError as error:
                    # It is another user's, has turned to SCHED_DEADLINE, or its cpuset has just changed.
                    if error.errno not in (errno.EPERM, errno.EBUSY, errno.EINVAL):
                        raise
                    self._left[tid] = f"thread {tid} ({birth.name}) cannot be moved: {error.strerror}"
                    continue
                self._bystanders.note(tid, birth.start_ticks, request)
                change.released.threads += not avoided and change.purpose is Purpose.UNDO


def _mask_of(tid: int) -> Mask:
    """Empty if the thread has gone."""
    return get_mask(tid) or frozenset()
