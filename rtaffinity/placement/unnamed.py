"""The threads that no task names: what the shield makes of a mask, and what it was before. Reads only.

A thread born under the shield has a narrowed mask and no entry. It is known by that mask and its ancestors,
so births cost the shield nothing, also while no rtaffinity runs.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cache, cached_property

from rtaffinity.linux.cgroups import threads_within
from rtaffinity.linux.procfs import REAL_TIME_POLICIES, Stat
from rtaffinity.linux.topology import CPUS, read_isolated, read_siblings
from rtaffinity.model.settings import shielded_cpus
from rtaffinity.placement.journal import Original, UndoRecord
from rtaffinity.placement.kernel import Kernel, Mask, get_mask, has_exited, process_group

_KTHREADD = 2


def read_shielded(kernel: Kernel, critical: Mask, exclusive: Mask) -> Mask:
    online, folder = kernel.cpus(), kernel.root / CPUS
    near = exclusive.union(*(read_siblings(folder / f"cpu{cpu}") for cpu in critical))
    return shielded_cpus(critical & online, near & online, online - read_isolated(kernel.root) or online)


def is_beyond_reach(birth: Stat) -> bool:
    """The kernel places its per-CPU threads and its workers, and an interrupt's thread follows that."""
    return bool(birth.is_kernel and birth.why_unmovable) or _serves_interrupt(birth) or has_exited(birth)


def _serves_interrupt(birth: Stat) -> bool:
    return birth.is_kernel and birth.name.startswith("irq/")


def default_mask(record: UndoRecord) -> Mask | None:
    """What a new service starts with, were there no shield: that of PID 1."""
    entry = record.shield and record.shield.threads.get(1)
    return entry[1].cpus if entry else get_mask(1)


class UnnamedThreads:
    """Answers for one moment: it reads each cgroup once."""

    def __init__(self, kernel: Kernel, record: UndoRecord) -> None:
        self._kernel, self._record = kernel, record
        self._cpus_of = cache(kernel.cpusets.effective_cpus) if kernel.cpusets else None

    @cached_property
    def online(self) -> Mask:
        return self._kernel.cpus()

    @cached_property
    def scope(self) -> Set[int] | None:
        """The threads that the shield is limited to, if it is."""
        within = self._record.shield and self._record.shield.within
        return threads_within(within, self._kernel.root) if within else None

    def cpuset_cpus(self, tid: int) -> Mask:
        """The CPUs of a thread's cpuset. A thread that has them all is not pinned."""
        cgroup = self._kernel.cgroup_of(tid)
        return self._cpus_of(cgroup) if self._cpus_of and cgroup else self.online

    def narrowed(self, tid: int, original: Original, shielded: Mask) -> Mask:
        """Its own CPUs less the shielded ones. A thread that has no others joins the rest of the system."""
        cpuset_cpus = self.cpuset_cpus(tid)
        own = original.cpus & cpuset_cpus if original.pinned else cpuset_cpus
        return own - shielded or cpuset_cpus - shielded - self._isolated or own or cpuset_cpus

    def request(self, original: Original, shielded: Mask, narrowed: Mask) -> Mask:
        """The widest mask that comes to `narrowed`. From Linux 6.2 it stays, for when the cpuset widens."""
        own = original.cpus if original.pinned else self._possible
        requests = own - shielded, self._possible - shielded - self._isolated, own
        return next((cpus for cpus in requests if cpus >= narrowed), self._possible)

    def original(self, tid: int, birth: Stat, mask: Mask) -> Original:
        """What a thread that has this mask now would have without the shield."""
        cpuset_cpus = self.online if mask >= self.online else self.cpuset_cpus(tid)
        return self.inherited(tid, birth, mask) or Original.of(mask, cpuset_cpus)

    def inherited(self, tid: int, birth: Stat, mask: Mask) -> Original | None:
        """The original behind a mask that came from the shield, directly or from the thread's maker."""
        if not (shield := self._record.shield):
            return None
        known = shield.threads.get(tid)
        if known and known[0] == birth.start_ticks:
            candidates = iter([known[1]])
        elif birth.start_ticks >= shield.since_ticks and not mask >= self.online | self._record.cpus:
            candidates = self._of_makers(tid, birth, mask)
        else:
            return None
        return next((original for original in candidates if self._explains(tid, original, mask)), None)

    def is_left_alone(self, tid: int) -> bool:
        """An interrupt's thread is not: it follows when the shield moves the interrupt."""
        birth, mask = self._kernel.stat(tid), get_mask(tid)
        if not (birth and mask) or _serves_interrupt(birth):
            return False
        return self.polls_own_interface(birth) or bool(
            self.why_left_alone(birth, self.original(tid, birth, mask))
        )

    def polls_own_interface(self, birth: Stat) -> bool:
        """With threaded NAPI, a kernel thread `napi/INTERFACE-ID` receives a critical task's packets."""
        stems = tuple(f"napi/{interface}-" for interface in self._record.own_interfaces)
        return birth.is_kernel and birth.name.startswith(stems)

    def why_left_alone(self, birth: Stat, original: Original) -> str | None:
        if birth.policy in REAL_TIME_POLICIES and self.is_own_pin(original):
            return birth.why_unmovable or "it is a real-time thread that pinned itself"
        return birth.why_unmovable

    def is_own_pin(self, original: Original) -> bool:
        """With isolcpus every process starts with a narrowed mask, which is no pin of its own."""
        return original.pinned and original.cpus != self._default

    @cached_property
    def _possible(self) -> Mask:
        return self._kernel.cpus("possible")

    @cached_property
    def _isolated(self) -> Mask:
        return read_isolated(self._kernel.root)

    @cached_property
    def _default(self) -> Mask | None:
        return default_mask(self._record)

    def _explains(self, tid: int, original: Original, mask: Mask) -> bool:
        assert self._record.shield
        shielded = self._record.shield.shielded
        if mask == original.cpus or any(mask == original.cpus - cpus for cpus in shielded):
            return True
        return any(mask == self.narrowed(tid, original, cpus) for cpus in shielded)

    def _of_makers(self, tid: int, birth: Stat, mask: Mask) -> Iterator[Original]:
        """The originals of those who may have made a thread, the likeliest first. Linux does not tell."""
        assert self._record.shield
        shield, proc = self._record.shield, self._kernel.proc
        entries = shield.threads
        pid = proc.process_of(tid) or tid
        # An orphan no longer names its parent, but is still in that one's process group.
        group, parent = process_group(pid), self._kernel.stat(birth.parent)
        if pid != tid:
            makers = [pid]
        elif parent and parent.is_kernel:  # A worker's helper programs have the workqueues' CPUs.
            makers = [_KTHREADD]
        else:
            makers = [group, 1] if birth.parent == 1 else [birth.parent, group]
        for maker in dict.fromkeys(makers):
            stat, its_mask = self._kernel.stat(maker), maker and get_mask(maker)
            if maker == tid or not stat or not its_mask or stat.start_ticks > birth.start_ticks:
                continue
            is_older = (stat.start_ticks, maker) < (birth.start_ticks, tid)
            if is_older and stat.start_ticks >= shield.since_ticks and its_mask != mask:
                yield from self._of_makers(maker, stat, mask)  # It may have pinned itself only afterwards.
            if (known := entries.get(maker)) and known[0] == stat.start_ticks:
                if self._may_hand_down(maker, known[1], mask):
                    yield known[1]
                others = ((other, entries[other][1]) for other in proc.tids(maker).keys() & entries.keys())
                yield from {one for other, one in others if self._may_hand_down(other, one, mask)}
            elif is_older:
                yield from filter(None, [self.inherited(maker, stat, its_mask)])
        if birth.parent == 1 and tid in (self.scope or ()):
            yield from (one for one, _ in Counter(entry[1] for entry in entries.values()).most_common(1))

    def _may_hand_down(self, tid: int, original: Original, mask: Mask) -> bool:
        """A thread that is left alone hands down its pin as it is."""
        if mask == original.cpus or not self.is_own_pin(original) or get_mask(tid) != original.cpus:
            return True
        return not ((stat := self._kernel.stat(tid)) and self.why_left_alone(stat, original))


@dataclass(frozen=True)
class ShieldPreview:
    """What the shield would move, whichever CPUs it is to keep free."""

    processes: int
    threads: int
    names: list[str]
    """Of the processes, the commonest first."""
    kernel_threads: int
    left_alone: list[str]


def preview_shield(kernel: Kernel, record: UndoRecord, within: str | None, named: Set[int]) -> ShieldPreview:
    """`named` holds the ids of the tasks' threads."""
    threads, scope = UnnamedThreads(kernel, record), threads_within(within, kernel.root) if within else None
    moved: dict[int, list[Stat]] = defaultdict(list)
    kernel_threads, left_alone = 0, []
    for pid, tid, _ in kernel.proc.threads():
        if tid in named or pid == os.getpid() or not (scope is None or tid in scope):
            continue
        birth, mask = kernel.stat(tid), get_mask(tid)
        if not (birth and mask) or is_beyond_reach(birth) or (birth.is_kernel and within):
            continue
        original = threads.original(tid, birth, mask)
        if why := threads.why_left_alone(birth, original):
            left_alone.append(f"thread {tid} ({birth.name}) on CPUs {original.cpu_list}: {why}")
        elif birth.is_kernel:
            kernel_threads += 1
        else:
            moved[pid].append(birth)
    names = [name for name, _ in Counter(stats[0].name for stats in moved.values()).most_common()]
    return ShieldPreview(len(moved), sum(map(len, moved.values())), names, kernel_threads, left_alone)
