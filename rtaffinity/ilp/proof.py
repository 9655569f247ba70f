"""Proves that no union of the candidate clauses beats the best program, or finds those that do.

Noise is what makes this hard: any stray positive might be worth a clause. So stray positives are set aside
first. A core is one of them with some negatives, such that each clause that covers it covers one of those.
Every program gets an example of a core wrong, so disjoint cores cost at least one each, and the search
runs on the other examples alone. If it finds a program there that the cores make no better after all,
the cores that it pays more for go back in, and the search starts again.
"""

from collections.abc import Generator, Iterator, Sequence

import numpy as np

from rtaffinity.ilp.bits import pack
from rtaffinity.ilp.branching import Branching
from rtaffinity.ilp.pool import Incumbent, Pool
from rtaffinity.ilp.task import Clause, Task, union

_MAX_CLAUSES_COMPARED = 8000  # Comparing them takes quadratic time.
_NEGATIVES_TRIED = 6


def prove(task: Task, clauses: Sequence[Clause], best: Incumbent) -> Iterator[int]:
    """Yields the steps that it takes, and ends when `best` is optimal."""
    cores = [] if task.exact else (yield from _cores(task, clauses, union(best.program)))
    while True:
        aside = sum(cores)
        positives = task.positives & ~aside
        negatives = task.negatives & ~aside
        useful = [
            clause
            for clause in clauses
            if (clause.cover & positives).bit_count() * task.miss_cost > clause.size
            and clause.size + (clause.cover & negatives).bit_count() + len(cores) < best.cost
        ]
        pool = Pool.of(useful, positives, negatives)
        yield len(clauses) + pool.steps
        if len(pool) <= _MAX_CLAUSES_COMPARED:
            before = len(pool)
            pool = pool.undominated()
            yield before * len(pool) // 100
        branching = Branching(task.miss_cost, task.max_clauses, best.cost - len(cores))
        for steps, numbers in branching.search(pool, positives.bit_count()):
            if numbers is not None:
                program = tuple(useful[number] for number in numbers)
                best.offer(program)
                wrong = union(program) ^ task.positives
                tight = [core for core in cores if (core & wrong).bit_count() == 1]
                if len(tight) < len(cores):
                    cores = tight
                    break
            yield steps
            branching.cost_to_beat = best.cost - len(cores)
        else:
            return


def _cores(task: Task, clauses: Sequence[Clause], covered: int) -> Generator[int, None, list[int]]:
    """Disjoint cores among the examples that the best program leaves out, each as a set of examples."""
    free = task.negatives & ~covered
    covers = sorted((clause.cover for clause in clauses), key=lambda cover: -(cover & free).bit_count())
    words = pack(covers, task.positives | task.negatives | 1)  # From word 0, so that a bit keeps its place.
    known: dict[int, int] = {}

    def clauses_covering(example: int) -> int:
        if example not in known:
            flags = words[example // 64] & np.uint64(1 << example % 64) != 0
            known[example] = int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
        return known[example]

    yield len(clauses)
    cores = []
    for positive in _members(task.positives & ~covered, -1):
        core, unhit = 1 << positive, clauses_covering(positive)
        # The last clause has the fewest negatives to choose from.
        while unhit and (choices := covers[unhit.bit_length() - 1] & free):
            left, negative = min(
                (
                    (unhit & ~clauses_covering(negative), negative)
                    for negative in _members(choices, _NEGATIVES_TRIED)
                ),
                key=lambda choice: choice[0].bit_count(),
            )
            core, unhit = core | 1 << negative, left
            yield _NEGATIVES_TRIED * (3 + len(clauses) // 2000)
        if not unhit:
            cores.append(core)
            free &= ~core
    return cores


def _members(examples: int, most: int) -> Iterator[int]:
    while examples and most:
        member = examples.bit_length() - 1
        examples ^= 1 << member
        most -= 1
        yield member
