"""Finds good programs sooner than the proof: shake one, then change a clause at a time while that helps."""

import random
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from rtaffinity.ilp.bits import count
from rtaffinity.ilp.pool import Incumbent, Pool
from rtaffinity.ilp.task import Clause, Task

# It draws from only so many clauses, so that a move stays quick.
_MAX_CLAUSES = 20_000
_MAX_BITS = 6_000_000

_MAX_FP_COST = 6
_ROUNDING = 1e-6


def improve(task: Task, clauses: Sequence[Clause], best: Incumbent) -> Iterator[int]:
    """Never ends, and yields the steps that it takes."""
    room = _MAX_BITS // (task.positives | task.negatives).bit_length()
    ranked = [
        *best.program,
        *sorted(clauses, key=lambda clause: task.cost((clause,)))[: min(room, _MAX_CLAUSES)],
    ]
    pool = Pool.of(ranked, task.positives, task.negatives)
    rng = random.Random(0)
    current, current_cost = list(range(len(best.program))), best.cost
    shaken, forced = current, 0
    yield 2 * len(clauses)
    while True:
        if forced:
            # One broad clause beats any single narrow one, and would always come straight back. Making
            # negatives dearer for a while lets several narrow ones in together.
            shaken = yield from _descend(task, pool, shaken, forced, rng.uniform(1, _MAX_FP_COST))
        shaken = yield from _descend(task, pool, shaken, 0, 1)
        program = tuple(ranked[column] for column in shaken)
        cost = task.cost(program)
        best.offer(program)
        if cost <= current_cost or rng.random() < 0.5 ** (cost - current_cost):
            current, current_cost = shaken, cost
        kept = rng.sample(current, max(0, len(current) - rng.randint(1, 3)))
        shaken, forced = [int(len(pool) * rng.random() ** 2), *kept], 1


def _descend(
    task: Task, pool: Pool, columns: list[int], forced: int, fp_cost: float
) -> Generator[int, None, list[int]]:
    """Takes each clause but the first `forced` out in turn, and puts the best one in, or none."""
    fixed, free = columns[:forced], columns[forced:]
    unchanged = 0
    slots: list[int | None] = [None, *free]  # The empty one is where a clause can be added.
    while unchanged < len(slots):
        old = slots.pop(0)
        others = fixed + [column for column in slots if column is not None]
        new = None
        if len(others) < task.max_clauses:
            wanted = ~np.bitwise_or.reduce(pool.positives.take(others, axis=1), axis=1, keepdims=True)
            unwanted = ~np.bitwise_or.reduce(pool.negatives.take(others, axis=1), axis=1, keepdims=True)
            gains = (
                count(pool.positives & wanted) * task.miss_cost
                - count(pool.negatives & unwanted) * fp_cost
                - pool.sizes
            )
            top = int(gains.argmax())
            if gains[top] > _ROUNDING:
                new = old if old is not None and gains[old] > gains[top] - _ROUNDING else top
        unchanged = unchanged + 1 if new == old else 0
        if new is not None:
            slots.append(new)
        if None not in slots:
            slots.append(None)
        yield 15 + pool.steps
    return fixed + [column for column in slots if column is not None]
