"""Trials with and without `after`, and the part that the plan has in the difference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from statistics import fmean, stdev
from unittest.mock import patch

import numpy as np

from benchmarks.search.events import Machine, event_world
from benchmarks.search.runs import solve
from benchmarks.search.worlds import Floats, Rows, Shape, Simulated, World
from rtaffinity.model.problem import FULL_CAPACITY, Problem
from rtaffinity.search import Search

ARMS = ("no after", "after, no plan", "after and plan", "plan saves")

_LINES = ("quad-2+2", "smt-2+2", "quad-6+6", "biglittle-3+4", "server-4+12")
_FORKS = {
    "quad-5+2": Shape(4, 5, 2),
    "biglittle-6+2": Shape(8, 6, 2, queues=2, clusters=2, little_clusters=1),
    "two-caches-8+4": Shape(8, 8, 4, queues=2, clusters=2),
}


def table(hosts: int, seed: int) -> Iterator[tuple[str, ...]]:
    for kind, shapes, make in (("lines", _LINES, line_world), ("forks", _FORKS, fork_world)):
        counts: list[tuple[int, ...]] = []
        for shape in shapes:
            worlds = islice(filter(None, (make(shape, number) for number in count(seed))), hosts)
            counts += map(_trials, worlds, count())
            yield _row(f"{kind} {shape}", counts[-hosts:])
        yield _row(f"all {kind}", counts)


def _row(name: str, counts: list[tuple[int, ...]]) -> tuple[str, ...]:
    saved = [unplanned - planned for _, unplanned, planned in counts]
    error = stdev(saved) / len(saved) ** 0.5 if len(saved) > 1 else np.nan
    return (
        name,
        *(f"{fmean(arm):.1f}" for arm in zip(*counts, strict=True)),
        f"{fmean(saved):.1f} ± {error:.1f}",
    )


def _trials(world: World, seed: int) -> tuple[int, ...]:
    def run(problem: Problem) -> int:
        return solve(world, Search(problem, seed=seed)).trials

    unchained = replace(world.problem, tasks=tuple(replace(task, after=()) for task in world.problem.tasks))
    with patch("rtaffinity.search.search.suggest_assignments", return_value=[]):
        unplanned = run(world.problem)
    return run(unchained), unplanned, run(world.problem)


def line_world(shape: str, seed: int) -> World | None:
    """A host of the event-level simulator, whose chains are straight lines; None if it has none."""
    machine = Machine.draw(np.random.default_rng([1, seed]))  # The one that `event_world` draws.
    if machine.chain == 1:
        return None
    world = event_world(shape, seed, declared=True)
    world.problem = _measured(world.problem, machine.work_us, seed)
    return world


def fork_world(shape: str, seed: int) -> World:
    """Chains that fork and join, with one deadline at their end. The model is close to the planner's."""
    problem, critical = _FORKS[shape].problem(), _FORKS[shape].critical
    rng = np.random.default_rng([3, seed])
    machine = Machine.draw(rng)
    work_us = machine.work_us * rng.choice([1, 2, 6], len(machine.work_us))
    wakers = [[], *([*{*rng.integers(task, size=2).tolist()}] for task in range(1, critical - 1))]
    wakers.append(sorted(set(range(critical - 1)).difference(*wakers)))
    tasks = list(problem.tasks)
    for task, ones in enumerate(wakers):
        tasks[task] = replace(tasks[task], after=tuple(tasks[one].name for one in ones))
    problem = _measured(replace(problem, tasks=tuple(tasks)), work_us, seed)
    tails = partial(_end_us, problem, machine, work_us, wakers)
    return Simulated(f"forks/{shape}#{seed}", problem, [critical - 1], tails).world()


def _measured(problem: Problem, work_us: Floats, seed: int) -> Problem:
    """With run times that are off by about 20 %."""
    run_us = (work_us * np.random.default_rng([4, seed]).lognormal(0, 0.2, len(work_us))).tolist()
    return replace(
        problem, tasks=tuple(replace(task, run_us=run_us[at]) for at, task in enumerate(problem.tasks))
    )


def _end_us(
    problem: Problem, machine: Machine, work_us: Floats, wakers: list[list[int]], rows: Rows
) -> Floats:
    labels = np.array([(cpu.id, cpu.core, cpu.cache, cpu.node) for cpu in problem.cpus])
    distance = (labels[:, None] != labels).sum(axis=2)
    hop_us = (machine.ipi_us + machine.transfer_us)[distance]
    speed = np.array([cpu.capacity / FULL_CAPACITY for cpu in problem.cpus])
    (irq,), (bulk_irq,) = problem.interrupts.critical, problem.interrupts.background
    each, free, end = np.arange(len(rows)), np.zeros((len(rows), len(speed))), np.zeros(rows.shape)
    for task, ones in enumerate(wakers):
        cpu = rows[:, task]
        arrivals = [end[:, one] + hop_us[rows[:, one], cpu] for one in ones] or [hop_us[irq, cpu]]
        background = distance[cpu[:, None], rows[:, len(wakers) :]].min(axis=1)
        delay_us = (
            (background == 0) * (machine.private_refill_us + machine.unpreemptible_us)
            + (background <= 2) * machine.shared_refill_us
            + (cpu == bulk_irq) * machine.napi_batch_us
            + machine.disturbance_us[cpu]
        )
        start = np.max([free[each, cpu], *arrivals], axis=0)
        end[:, task] = free[each, cpu] = start + delay_us + work_us[task] / speed[cpu]
    return end[:, [len(wakers) - 1]]
