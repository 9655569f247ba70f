"""Problems and landscapes that the tests of the search share."""

import itertools

import numpy as np

from rtaffinity.model.problem import Problem


def problem(cpus=4, critical=1, background=1, deadline_us=100.0, *, each=None, **more):
    """Tasks are c0, c1, ... and b0, b1, ...; `each` gives more keys by name. CPU 0 is interrupted."""
    ids = list(range(cpus)) if isinstance(cpus, int) else cpus
    tasks = [{"name": f"c{at}", "role": "critical", "deadline_us": deadline_us} for at in range(critical)]
    tasks += [{"name": f"b{at}"} for at in range(background)]
    return Problem.from_dict(
        {
            "cpus": [cpu if isinstance(cpu, dict) else {"id": cpu} for cpu in ids],
            "interrupts": {"critical": [0], "background": [0]},
            "tasks": [task | (each or {}).get(task["name"], {}) for task in tasks],
            **more,
        }
    )


def constrained(seed):
    """A small problem with constraints of every kind, which may be impossible to keep."""
    rng = np.random.default_rng(seed)
    ids, names = [0, 2, 3, 6][: rng.integers(1, 5)], ["c0", "c1", "b0", "b1"]

    def some(values, least):
        return rng.permutation(values)[: rng.integers(least, len(values) + 1)].tolist()

    cpus = [
        {"id": cpu, "capacity": int(rng.choice([512, 1024, 1024])), "isolated": bool(rng.random() < 0.2)}
        for cpu in ids
    ]
    each = {
        name: {
            "cpus": some(ids, 1),
            "load": rng.choice([0, 0, 0.3, 0.7]),
            "width": int(rng.choice([1, 1, 2])),
        }
        for name in names
    }
    together, apart = ([some(names, 2)[:most] for _ in range(rng.integers(2))] for most in (2, 3))
    return problem(cpus, 2, 2, each=each, together=together, apart=apart)


def allowed(problem):
    """By brute force, as tuples of CPU ids."""
    names = [task.name for task in problem.tasks]
    every = itertools.product([cpu.id for cpu in problem.cpus], repeat=len(names))
    return {cpus for cpus in every if problem.allows(dict(zip(names, cpus, strict=True)))}


def trials_until_met(search, measure, most=60):
    deadlines = {task.name: task.deadline_us for task in search.problem.tasks if task.deadline_us}
    for count in range(1, most + 1):
        assignment = search.ask()
        latency_us = measure(assignment)
        search.tell(assignment, latency_us)
        if all(latency_us[name] <= deadline for name, deadline in deadlines.items()):
            return count
    return most
