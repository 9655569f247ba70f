"""The ways in which a placement can delay a task, and how exposed each task is to each of them.

An exposure is built from the relations' levels, is 0 where the mechanism cannot act and about 1 where it
acts in full. It names no CPU and no task, so what is learnt of it holds for other tasks and other sizes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rtaffinity.model.problem import Kind, Problem, Role, Task
from rtaffinity.model.relations import Level, among, groups, overlapping
from rtaffinity.model.space import Rows
from rtaffinity.search.chains import Wiring, wirings

Floats = NDArray[np.float32]

_UNMEASURED_LOAD = 0.02  # So that tasks of no known load weigh the same.
_SEPARATE_QUEUE = 0.25  # How much of a burst's length is felt by a task whose frames have their own CPU.


def is_timed(task: Task) -> bool:
    return task.kind is Kind.THREADS and (task.role is Role.CRITICAL or task.deadline_us is not None)


@dataclass(frozen=True)
class _Company:
    """What the groups of one level hold, for each row and each CPU."""

    background: Floats
    """As a share of all background load."""
    critical_irq: Floats
    background_irq: Floats


class Mechanisms:
    """Exposures run over rows, timed tasks and mechanisms."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        tasks, cpus = problem.tasks, problem.cpus
        self.timed = np.flatnonzero([is_timed(task) for task in tasks])
        self.background = np.flatnonzero([task.kind is Kind.THREADS and not is_timed(task) for task in tasks])
        self.same = {level: _same_group(problem, level) for level in Level}
        self.wirings = wirings([tasks[at] for at in self.timed])
        self.overlapping = np.array(overlapping(problem), np.intp).reshape(-1, 2)
        self.overlap_ends = (self.overlapping[..., None] == self.timed).any(axis=1).astype(np.float32)
        self.closeness = (
            0.6 * self.same[Level.CPU] + 0.3 * self.same[Level.CORE] + 0.1 * self.same[Level.CACHE]
        )
        self.load = np.array([task.load / task.width for task in tasks])
        weights = self.load[self.background] + _UNMEASURED_LOAD
        self.weights = weights / weights.sum()
        capacity = np.array([cpu.capacity for cpu in cpus], np.float32)
        self.slowness = capacity.max() / capacity - 1
        self.reserved = np.array([cpu.reserved for cpu in cpus], np.float32)
        isolated = np.array([cpu.isolated for cpu in cpus])
        self.housekeeping = ~isolated & isolated.any()
        own = (tasks[at].interrupts for at in self.timed)
        hit = [among(problem, problem.interrupts.critical if ids is None else ids) for ids in own]
        self.own_interrupts = np.array(hit, np.float32).reshape(-1, len(cpus))

    def exposures(self, rows: Rows) -> tuple[dict[str, Floats], list[dict[str, Floats]]]:
        """Those that hold however the tasks are wired, and for each wiring the rest."""
        view = _View(self, rows)
        return dict(view.common()), [dict(view.wired(wiring)) for wiring in self.wirings]

    def interrupted(self, rows: Rows, role: Role) -> Floats:
        """For each row and CPU, 1 if this role's traffic interrupts it, through fixed or moved IRQs."""
        problem = self.problem
        fixed = problem.interrupts.critical if role is Role.CRITICAL else problem.interrupts.background
        own = (task.interrupts or () for task in problem.tasks if task.role is role)
        hit = np.tile(among(problem, fixed.union(*own)), (len(rows), 1))
        hit[np.arange(len(rows))[:, None], rows[:, self.irq_tasks(role)]] = True
        return hit.astype(np.float32)

    def irq_tasks(self, role: Role) -> list[int]:
        return [
            at for at, task in enumerate(self.problem.tasks) if task.kind is Kind.IRQ and task.role is role
        ]


class _View:
    """Some rows, as each timed task sees them."""

    def __init__(self, mechanisms: Mechanisms, rows: Rows) -> None:
        self._of, self._rows = mechanisms, rows
        self._each, self._me = np.arange(len(rows))[:, None], rows[:, mechanisms.timed]
        held = np.stack(
            [
                self._per_cpu(mechanisms.background, mechanisms.weights),
                mechanisms.interrupted(rows, Role.CRITICAL),
                mechanisms.interrupted(rows, Role.BACKGROUND),
            ]
        )
        grouped = {level: held @ same for level, same in mechanisms.same.items()}
        self._around = {level: _Company(*sums) for level, sums in grouped.items()}
        self._mine = {level: _Company(*sums[:, self._each, self._me]) for level, sums in grouped.items()}
        self._far_from_irq = {level: self._far_from_own_irq(level) for level in Level}
        self._shared = {
            level: same[self._me[..., None], self._me[:, None]] for level, same in mechanisms.same.items()
        }

    def common(self) -> Iterator[tuple[str, Floats]]:
        yield from self._interrupts()
        yield from self._background_work()
        yield from self._bursts()
        yield from self._cpu_itself()

    def wired(self, wiring: Wiring) -> Iterator[tuple[str, Floats]]:
        for level in Level:
            yield (
                f"woken from another {level.noun}",
                wiring.hops(self._shared[level], self._far_from_irq[level]),
            )
        yield from self._idling(wiring)
        yield from self._queueing(wiring)

    def _idling(self, wiring: Wiring) -> Iterator[tuple[str, Floats]]:
        """The first of a chain to run on a CPU wakes it for the others."""
        cpu, core = self._mine[Level.CPU], self._mine[Level.CORE]
        wakes_cpu, wakes_core = (
            self._far_from_irq[level] / wiring.mates(self._shared[level]) for level in (Level.CPU, Level.CORE)
        )
        core_idles = wakes_core * (core.background == 0)
        yield "its CPU idles", wakes_cpu * (cpu.background == 0)
        yield "its core idles", core_idles
        yield "its core idles at times", wakes_core * (1 - core.background) ** 3
        yield "its core idles and takes no interrupts", core_idles * (core.background_irq == 0)

    def _interrupts(self) -> Iterator[tuple[str, Floats]]:
        cpu, core = self._mine[Level.CPU], self._mine[Level.CORE]
        beneath, beside = _any(cpu.background_irq), _any(core.background_irq - cpu.background_irq)
        remote = 1 - self._near_background_irq(Level.CPU)
        yield "background interrupts on its CPU", beneath
        yield "background interrupts on its sibling", beside
        yield "softirqs on its CPU wake other CPUs", beneath * remote
        yield "softirqs on its sibling wake other CPUs", beside * remote
        yield "critical interrupts on its CPU", _any(cpu.critical_irq)
        yield "critical interrupts on its sibling", _any(core.critical_irq - cpu.critical_irq)
        busy_cpu, busy_core = (
            self._at_critical_irq(self._around[lv].background) for lv in (Level.CPU, Level.CORE)
        )
        idle_core = self._at_critical_irq(1 - _any(self._around[Level.CORE].background))
        yield "background load on its interrupt's CPU", busy_cpu
        yield "background load on its interrupt's core", busy_core
        yield "its interrupt's core idles", idle_core
        yield "its interrupt's core idles at times", (1 - busy_core) ** 3

    def _background_work(self) -> Iterator[tuple[str, Floats]]:
        shares = {level.noun: company.background for level, company in self._mine.items()}
        for level in (Level.CACHE, Level.NODE):
            if self._of.same[level].all():  # No placement escapes it.
                shares[level.noun] = 0 * shares[level.noun]
        shares["sibling"] = np.maximum(shares["core"] - shares["CPU"] - 1e-6, 0)
        for where, share in shares.items():
            yield f"a background task on its {where}", _any(share)
            yield f"background load on its {where}", share
        yield "background load evicts its core's cache", np.sqrt(shares["core"])

    def _bursts(self) -> Iterator[tuple[str, Floats]]:
        """Where its readers are decides how long a burst of background traffic holds up the network."""
        cpu, everywhere = self._mine[Level.CPU], self._around[Level.CPU]
        in_the_way = np.maximum(self._at_critical_irq(everywhere.background_irq), _any(cpu.background_irq))
        felt = np.maximum(in_the_way, _SEPARATE_QUEUE) * (len(self._of.background) > 0)
        local = self._near_background_irq(Level.CPU)
        yield "readers on their interrupt's CPU", felt * local
        for level in Level:
            yield f"readers off their interrupt's {level.noun}", felt * (1 - self._near_background_irq(level))
        yield "readers off its CPU", felt * (1 - cpu.background)
        yield "readers on a third CPU", felt * (1 - local - cpu.background * (cpu.background_irq == 0))
        occupied = _any(everywhere.background).sum(axis=1, keepdims=True)
        yield "readers scattered", felt * (1 - 1 / np.maximum(occupied, 1))
        yield "readers on slow CPUs", felt * (everywhere.background @ self._of.slowness)[:, None]

    def _queueing(self, wiring: Wiring) -> Iterator[tuple[str, Floats]]:
        of, rivals = self._of, 1 - wiring.in_turn
        on_cpu = self._shared[Level.CPU] * rivals
        count = on_cpu.sum(axis=2)
        yield "critical tasks on its CPU", count
        yield "critical tasks on its slow CPU", count * of.slowness[self._me]
        yield (
            "critical tasks on its sibling",
            np.sqrt((self._shared[Level.CORE] * rivals).sum(axis=2) - count),
        )
        yield "critical load on its CPU", on_cpu @ of.load[of.timed].astype(np.float32)

    def _cpu_itself(self) -> Iterator[tuple[str, Floats]]:
        of, slowness = self._of, self._of.slowness[self._me]
        filled = self._per_cpu(np.arange(len(of.load)), of.load) * (1 + of.slowness) + of.reserved
        yield "a slow CPU", slowness
        yield "a cold cache on a slow CPU", slowness * np.sqrt(self._mine[Level.CORE].background)
        yield "its interrupt on a slow CPU", self._at_critical_irq(of.slowness)
        yield "a CPU that is not isolated", of.housekeeping[self._me].astype(np.float32)
        yield "unmanaged real-time load on its CPU", np.sqrt(of.reserved[self._me])
        yield "load on its CPU", np.maximum(filled[self._each, self._me] - of.load[of.timed], 0)
        yield "a CPU nearly full", np.clip(4 * filled.max(axis=1, keepdims=True) - 3, 0, 2)
        yield "high phases overlap near it", self._overlaps()

    def _overlaps(self) -> Floats:
        """Mean loads hide that two tasks peak together."""
        of = self._of
        one, other = self._rows[:, of.overlapping[:, 0]], self._rows[:, of.overlapping[:, 1]]
        return np.asarray(np.sqrt(of.closeness[one, other] @ of.overlap_ends), np.float32)

    def _per_cpu(self, tasks: NDArray[np.intp], amounts: NDArray[np.float64]) -> Floats:
        count, width = len(self._rows), len(self._of.slowness)
        cells = (self._rows[:, tasks] + width * self._each).ravel()
        return (
            np.bincount(cells, np.tile(amounts, count), count * width)
            .reshape(count, width)
            .astype(np.float32)
        )

    def _far_from_own_irq(self, level: Level) -> Floats:
        """1 where none of a task's interrupts is in its group. Without interrupts, 0."""
        same = self._of.same[level]
        movable = self._rows[:, self._of.irq_tasks(Role.CRITICAL)]
        moved_near = same[self._me[..., None], movable[:, None]].sum(axis=2)
        hit = self._of.own_interrupts
        near = (hit @ same)[np.arange(len(hit)), self._me] + moved_near
        return np.asarray((near == 0) & (hit.any(axis=1) | bool(movable.size)), np.float32)

    def _at_critical_irq(self, values: Floats) -> Floats:
        hit = self._around[Level.CPU].critical_irq
        return np.asarray((hit * values).sum(axis=1) / np.maximum(hit.sum(axis=1), 1))[:, None]

    def _near_background_irq(self, level: Level) -> Floats:
        near = _any(self._around[level].background_irq)
        return np.asarray((near * self._around[Level.CPU].background).sum(axis=1))[:, None]


def _any(amount: Floats) -> Floats:
    return (amount > 0).astype(np.float32)


def _same_group(problem: Problem, level: Level) -> Floats:
    """A cache or node that is unknown everywhere is taken to be common to all."""
    labels = groups(problem, level)
    if level in (Level.CACHE, Level.NODE) and all(getattr(cpu, level.value) is None for cpu in problem.cpus):
        labels = np.zeros_like(labels)
    return np.asarray(labels[:, None] == labels, np.float32)
