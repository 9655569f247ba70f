"""What the ranker is told of a search before its first trial."""

import math
from collections.abc import Sequence

from rtaffinity.model.experience import Neighbour
from rtaffinity.model.problem import Problem, Role
from rtaffinity.model.relations import Level, groups

FAR = 10.0
"""The distance of an empty database: beyond that of any scenario that could help."""


def describe(problem: Problem, past: Sequence[Neighbour]) -> dict[str, float]:
    cpus, tasks = problem.cpus, problem.tasks
    critical = sum(task.role is Role.CRITICAL for task in tasks)
    capacities = [cpu.capacity for cpu in cpus]
    choices = (len(cpus) if task.cpus is None else len(task.cpus) for task in tasks)
    return {
        "assignments, log2": sum(math.log2(max(count, 1)) for count in choices),
        "CPUs": len(cpus),
        "threads of a core": len(cpus) / len(set(groups(problem, Level.CORE))),
        "caches": len({cpu.cache for cpu in cpus}),
        "nodes": len({cpu.node for cpu in cpus}),
        "least capacity": min(capacities) / max(capacities),
        "separate interrupts": problem.interrupts.critical != problem.interrupts.background,
        "critical tasks": critical,
        "background tasks": len(tasks) - critical,
        "deadlines": sum(task.deadline_us is not None for task in tasks),
        "tasks for each CPU": len(tasks) / len(cpus),
        "distance of the nearest scenario": min([FAR, *(neighbour.distance for neighbour in past)]),
    }
