"""Which placements would leave a thread without a CPU, judged by priorities and measured load.

A real-time thread keeps its CPU until it sleeps, against every thread of its own priority or below. It
*blocks* such a thread if it runs for longer at a time than that one may stall. Threads that run more briefly
starve it only by filling a CPU together.
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from rtaffinity.cpulist import format_cpu_list

FULL = 0.95
"""The share of a CPU that leaves nothing for the threads below. Throttling may keep back the rest."""


@dataclass(frozen=True)
class ThreadLoad:
    """One thread as measured, or all the threads of a task that has no real-time ones."""

    name: str
    """What messages call it."""
    task: str | None
    """None for a thread that we do not move."""
    priority: int = 0
    """0 for an ordinary thread."""
    share: float = 0.0
    """Of a CPU, which it needs to keep its pace. A thread that never sleeps has no pace to keep."""
    burst_s: float = 0.0
    """How long it runs between two sleeps."""
    max_stall_s: float | None = None
    """None if it is not ours to protect."""
    cpus: frozenset[int] = frozenset()
    """Where it may run now."""
    tid: int | None = None
    is_left_alone: bool = False
    """The shield would not move it, mostly because it is a real-time thread that pinned itself."""


class _Victim:
    """A thread that must not starve, with the threads that can keep it waiting."""

    def __init__(self, thread: ThreadLoad, max_stall_s: float, real_time: Iterable[ThreadLoad]) -> None:
        self.thread = thread
        self.brief: list[ThreadLoad] = []
        self.settled: list[ThreadLoad] = []
        """Blockers that are pinned, or in another task than its own. It must keep off their CPUs."""
        self.roaming: list[ThreadLoad] = []
        """Blockers that can follow it. It needs one CPU more than there are of them."""
        for other in real_time:
            if other is thread or other.priority < thread.priority:
                continue
            if other.burst_s <= max_stall_s:
                self.brief.append(other)
            elif thread.task in (other.task, None) if other.task else len(other.cpus) > 1:
                self.roaming.append(other)
            else:
                self.settled.append(other)

    def describe(self, placement: Mapping[str, Set[int]], is_final: bool = True) -> str | None:
        """Who would starve it, if anyone. Until the placement is final, its task may yet get more CPUs."""

        def cpus_of(thread: ThreadLoad) -> Set[int]:
            return placement[thread.task] if thread.task else thread.cpus

        own = cpus_of(self.thread)
        taken = {cpu: [other] for other in self.settled for cpu in cpus_of(other) & own}
        for cpu in own - taken.keys():
            above = [other for other in self.brief if cpu in cpus_of(other)]
            share = sum(other.share / len(cpus_of(other)) for other in above)
            if above and (share > FULL or share + self.thread.share / len(own) > 1):
                taken[cpu] = sorted(above, key=lambda other: -other.share)[:3]
        free = own - taken.keys()
        culprits = [other for others in taken.values() for other in others]
        # The kernel can be slow to move a thread off a full CPU, so no task is given even one.
        if taken and self.thread.task:
            own = taken.keys()
        elif self.thread.task and not is_final:
            return None
        elif len(roaming := [other for other in self.roaming if cpus_of(other) & free]) >= len(free):
            culprits += roaming
        else:
            return None
        names = " and ".join(dict.fromkeys(other.name for other in culprits))
        return f"{names} would starve {self.thread.name} on CPU {format_cpu_list(own)}"


class Starvation:
    def __init__(self, threads: Iterable[ThreadLoad]) -> None:
        self.threads = tuple(threads)
        real_time = [one for one in self.threads if one.priority and (one.share or one.burst_s)]
        self.may_fill = sum(thread.share for thread in self.threads) > FULL
        """Whether threads that block nobody might fill a CPU together."""
        victims = (_Victim(one, one.max_stall_s, real_time) for one in self.threads if one.max_stall_s)
        self._real_time_tasks = {thread.task for thread in real_time}
        self._victims = [
            one for one in victims if one.settled or one.roaming or (one.brief and self.may_fill)
        ]

    def reasons(self, placement: Mapping[str, Set[int]]) -> list[str]:
        """A sentence for each thread that would starve, which says under whom."""
        return [text for victim in self._victims if (text := victim.describe(placement))]

    def may_add(self, placement: Mapping[str, Set[int]], task: str, cpu: int) -> bool:
        """Whether giving a task one more CPU starves no further thread."""
        wider = {**placement, task: placement[task] | {cpu}} if self._victims else placement
        return not any(
            victim.describe(wider, is_final=False) and not victim.describe(placement, is_final=False)
            for victim in self._victims
            if task in self._real_time_tasks or task == victim.thread.task
        )

    def fewest_cpus(self, task: str, usable: Set[int]) -> int:
        """How many CPUs a task needs so that the blockers that can follow it always leave it one."""
        followers = (
            min(sum(bool(other.task) or cpu in other.cpus for other in victim.roaming) for cpu in usable)
            for victim in self._victims
            if victim.thread.task == task
        )
        return 1 + max(followers, default=0)

    # What follows is implied by `reasons`, in the forms that rule out many placements at once.

    def apart(self) -> set[tuple[str, str]]:
        """Pairs of tasks that cannot share a CPU."""
        return {
            (victim.thread.task, other.task)
            for victim in self._victims
            for other in victim.settled
            if victim.thread.task and other.task
        }

    def closed(self, narrow: Set[str]) -> Iterator[tuple[str, frozenset[int]]]:
        """Tasks, each with CPUs that it cannot use. The `narrow` tasks get only one CPU."""
        for victim in self._victims:
            if task := victim.thread.task:
                blockers = victim.settled + victim.roaming if task in narrow else victim.settled
                yield from ((task, other.cpus) for other in blockers if not other.task)
            elif len(victim.thread.cpus) == 1:
                yield from ((other.task, victim.thread.cpus) for other in victim.roaming if other.task)

    def outnumbered(self, narrow: Set[str]) -> Iterator[tuple[str | None, int]]:
        """Whose CPUs blockers might all take in spite of `apart` and `closed`, and how many blockers."""
        for victim in self._victims:
            task, cpus = victim.thread.task, victim.thread.cpus
            if task:
                if count := sum(bool(one.task) or task not in narrow for one in victim.roaming):
                    yield task, count
            else:
                blockers = victim.settled + victim.roaming
                count = sum(len(cpus) > 1 if one.task else bool(one.cpus & cpus) for one in blockers)
                if count >= len(cpus):
                    yield None, count
