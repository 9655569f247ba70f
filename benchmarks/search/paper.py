"""The four policies that the paper prints (Listings 3 and 4), as landscapes.

Which placements are good follows those policies. The latencies are made up, and have no slope towards
the answer.
"""

import itertools
from collections.abc import Callable

import numpy as np

from benchmarks.search.worlds import Shape, World, with_deadlines

# Each rule takes the critical task's CPU and the background task's. Siblings are four apart.
_POLICIES: dict[str, tuple[Shape, Callable[[int, int], bool]]] = {
    "paper-s1": (Shape(4, 1, 1), lambda control, bulk: control == bulk == 0),
    "paper-s2": (Shape(4, 1, 1), lambda control, bulk: control == bulk != 0),
    "paper-s5": (Shape(4, 1, 1, threads=2), lambda control, bulk: bulk != 0 and control in (0, 4, bulk)),
    "paper-s6": (
        Shape(4, 1, 1, threads=2, queues=2),
        lambda control, bulk: control in (1, 5) or (control, bulk) in ((0, 0), (4, 0), (4, 5)),
    ),
}
PAPER_SCENARIOS = tuple(_POLICIES)


def paper_world(name: str, seed: int) -> World:
    shape, is_good = _POLICIES[name]
    problem, rng = with_deadlines(shape.problem(), {0: 110.0}), np.random.default_rng(seed)
    table: dict[tuple[int, ...], dict[str, float]] = {
        cpus: {"control0": rng.uniform(100, 109) if is_good(*cpus) else rng.uniform(125, 150)}
        for cpus in itertools.product(range(len(problem.cpus)), repeat=2)
    }
    return World(name, problem, table.__getitem__)
