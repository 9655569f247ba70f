"""A diagnosis in a search's terms, and what follows from it without a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from rtaffinity.errors import InputError
from rtaffinity.model.causes import RT_THROTTLING, Cause, CauseKind, Findings
from rtaffinity.model.problem import Assignment, Kind, Problem, Role
from rtaffinity.model.problem_data import MAX_DEADLINE_US
from rtaffinity.model.starvation import ThreadLoad

MAX_ELSEWHERE = 32
_FELT_SHARE = 0.001  # A thread that takes less of a CPU strikes too few cycles to move their p99.9.

_ON_ANY_CPU = {
    CauseKind.OWN: "its own work",
    CauseKind.THROTTLED: "a CPU quota",
    CauseKind.FAULTS: "page faults",
    CauseKind.TIMER: "timer slack",
}
# A neighbour can make a task's own work longer, but only so much:
_REFILL_US = 200.0  # by emptying its caches,
_CONTENTION = 2.0  # and by this factor, through a shared core or the memory bus.


@dataclass(frozen=True)
class Delay:
    """One cause. Its culprit is one of the tasks, or else something that stays on `cpu`."""

    kind: CauseKind
    excess_us: float
    """What it adds to a cycle that it strikes."""
    share: float = 1.0
    """Its part of the excess of all the late cycles."""
    task: str | None = None
    cpu: int | None = None
    via: str | None = None
    """The task that it struck, if the late one only waited for that."""


@dataclass(frozen=True)
class Delays:
    """Why one task was late."""

    causes: tuple[Delay, ...] = ()
    elsewhere: tuple[Delay, ...] = ()
    """What would have kept it waiting on each CPU, at its priority."""

    def share(self, *kinds: CauseKind) -> float:
        return sum(delay.share for delay in self.causes if delay.kind in kinds)


Diagnoses = Mapping[str, Delays]
"""By the name of the late task."""


def diagnoses_from(
    problem: Problem, findings: Mapping[str, Findings], is_gone: Callable[[Cause], bool] = lambda _: False
) -> dict[str, Delays]:
    """What the tracer found, with only the tasks and CPUs that the problem has.

    Causes that `is_gone` picks are left out, but the others keep their shares.
    """
    names, ids = {task.name for task in problem.tasks}, {cpu.id for cpu in problem.cpus}

    def delays(causes: Iterable[Cause], whole_us: float, via: str | None = None) -> Iterator[Delay]:
        for cause in (cause for cause in causes if cause.excess_us > 0 and not is_gone(cause)):
            task = cause.task if cause.task in names else None
            is_wait = cause.kind is CauseKind.BLOCKED and task and not via
            if is_wait and cause.delayed_by:
                parts_us = sum(part.excess_us for part in cause.delayed_by)
                yield from delays(cause.delayed_by, whole_us * parts_us / cause.excess_us, task)
            else:
                # Unlike a quota, that limit belongs to a CPU, and other threads there use it up.
                is_of_cpu = cause.kind is CauseKind.THROTTLED and cause.culprit == RT_THROTTLING
                yield Delay(
                    CauseKind.THREAD if is_of_cpu else cause.kind,
                    min(cause.excess_us / max(cause.incidents, 1), cause.longest_us or MAX_DEADLINE_US),
                    min(cause.excess_us / whole_us, 1.0),
                    None if is_wait else task,
                    cause.cpu if cause.cpu in ids else None,
                    task if is_wait else via,
                )

    def translated(name: str, found: Findings) -> Delays:
        causes = delays(found.causes, sum(cause.excess_us for cause in found.causes))
        # A glance at the CPUs misses most rare bursts, but the kernel counts those of a lasting thread.
        lasting = [*_threads_ahead_of(problem, name)]
        glanced = (cause for cause in found.obstacles if all(cause.tid != one.tid for one in lasting))
        counted = (
            Delay(CauseKind.THREAD, min(1e6 * one.burst_s, MAX_DEADLINE_US), 0.0, one.task, min(one.cpus))
            for one in lasting
        )
        elsewhere = sorted([*delays(glanced, MAX_DEADLINE_US), *counted], key=lambda delay: -delay.excess_us)
        return Delays(tuple(causes), tuple(replace(one, share=0.0) for one in elsewhere[:MAX_ELSEWHERE]))

    return {name: translated(name, found) for name, found in findings.items() if name in names}


def _threads_ahead_of(problem: Problem, name: str) -> Iterator[ThreadLoad]:
    """The real-time threads that would keep a task waiting: of background tasks, or pinned to a CPU."""
    priority = min((thread.priority for thread in problem.threads if thread.task == name), default=0)
    background = {task.name for task in problem.tasks if task.role is Role.BACKGROUND}
    ids = {cpu.id for cpu in problem.cpus}
    for thread in problem.threads:
        is_avoidable = thread.task in background if thread.task else len(thread.cpus) == 1
        is_ahead = thread.priority >= max(priority, 1) and thread.share >= _FELT_SHARE
        if is_avoidable and is_ahead and thread.cpus and thread.cpus <= ids:
            yield thread


def checked(problem: Problem, diagnoses: Diagnoses) -> dict[str, Delays]:
    """A copy in which kinds may have been given as text. Raises InputError."""
    names, ids = {task.name for task in problem.tasks}, {cpu.id for cpu in problem.cpus}

    def check(late: str, delay: Delay) -> Delay:
        place = f"causes of {late!r}"
        for name in {delay.task, delay.via} - {None, *names}:
            raise InputError(f"{place}: the problem has no task {name!r}")
        if delay.cpu not in (None, *ids):
            raise InputError(f"{place}: the problem has no CPU {delay.cpu!r}")
        if delay.kind not in set(CauseKind):
            raise InputError(f"{place}: unknown kind {delay.kind!r}", f"use one of {', '.join(CauseKind)}")
        if not (0 <= delay.excess_us <= MAX_DEADLINE_US and 0 <= delay.share <= 1):
            raise InputError(f"{place}: a delay needs a finite time of 0 or more, and a share from 0 to 1")
        return replace(delay, kind=CauseKind(delay.kind))

    for late in diagnoses.keys() - names:
        raise InputError(f"causes of {late!r}: the problem has no such task")
    return {
        late: Delays(*(tuple(check(late, delay) for delay in part) for part in (one.causes, one.elsewhere)))
        for late, one in diagnoses.items()
    }


def why_futile(
    problem: Problem, latency_us: Mapping[str, float], diagnoses: Diagnoses, assignment: Assignment | None
) -> str | None:
    """If every late task would be late on any CPU, the reasons. The baseline has no assignment."""
    capacities = [cpu.capacity for cpu in problem.cpus]
    reasons = []
    for task in problem.tasks:
        if not task.deadline_us or latency_us.get(task.name, 0) <= task.deadline_us:
            continue
        delays = Delays(tuple(one for one in diagnoses.get(task.name, Delays()).causes if not one.via))
        kind, share = max(_ON_ANY_CPU, key=delays.share), delays.share(*_ON_ANY_CPU)
        least_us = latency_us[task.name] * share
        if kind is CauseKind.OWN:
            least_us = _without_neighbours_us(least_us, problem, task.name, assignment)
            least_us *= min(capacities) / max(capacities)
        if not (share > 0.5 and least_us > task.deadline_us):
            return None
        reasons.append(f"{task.name} is late because of {_ON_ANY_CPU[kind]}")
    return f"{' and '.join(reasons)}, and no placement can cure that" if reasons else None


def _without_neighbours_us(
    work_us: float, problem: Problem, name: str, assignment: Assignment | None
) -> float:
    """The least that a task's own work could take."""
    from rtaffinity.model.relations import Level, groups  # Showing a stored search should not load numpy.

    others = [task.name for task in problem.tasks if task.kind is Kind.THREADS and task.name != name]
    cores = dict(zip((cpu.id for cpu in problem.cpus), groups(problem, Level.CORE), strict=True))
    if not others and len(set(cores.values())) == len(cores):
        return work_us
    is_alone = assignment and all(cores[assignment[other]] != cores[assignment[name]] for other in others)
    return (work_us - _REFILL_US) / (1 if is_alone else _CONTENTION)
