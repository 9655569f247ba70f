"""What it costs to choose a trial. The latencies are random, since they do not affect that."""

import time

import numpy as np

from benchmarks.search.worlds import Shape, with_deadlines
from rtaffinity.model.problem import Problem
from rtaffinity.search import Search

_SHAPES = {
    "16 tasks, 16 CPUs": Shape(8, 4, 12, watched=4, threads=2, queues=2, clusters=2),
    "200 tasks, 128 CPUs": Shape(64, 40, 160, watched=40, threads=2, queues=2, clusters=8, nodes=2),
    "200 critical, 128 CPUs": Shape(64, 200, 0, watched=200, threads=2, queues=2, clusters=8, nodes=2),
}


def sized_problems() -> dict[str, Problem]:
    return {
        name: with_deadlines(shape.problem(), dict.fromkeys(range(shape.watched), 100.0))
        for name, shape in _SHAPES.items()
    }


def time_asks_ms(search: Search, count: int, seed: int = 0) -> list[float]:
    """The CPU time of each ask, in a search whose trials never meet the deadlines."""
    rng, asks_ms = np.random.default_rng(seed), []
    deadlines_us = {task.name: task.deadline_us for task in search.problem.tasks if task.deadline_us}
    for _ in range(count):
        before_s = time.process_time()
        assignment = search.ask()
        asks_ms.append(1e3 * (time.process_time() - before_s))
        assert assignment
        search.tell(assignment, {name: us * rng.uniform(1.1, 2) for name, us in deadlines_us.items()})
    return asks_ms
