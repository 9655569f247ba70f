"""Candidate clauses as matrices, and the best program that has been made of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rtaffinity.ilp.bits import Numbers, Words, count, pack
from rtaffinity.ilp.task import Clause, Program, Task


@dataclass(frozen=True, slots=True)
class Pool:
    """A column for each clause."""

    numbers: Numbers  # Where it is in the list of candidates.
    sizes: Numbers
    positives: Words  # Those that it covers, among those still at stake.
    negatives: Words

    @classmethod
    def of(cls, clauses: Sequence[Clause], positives: int, negatives: int) -> Self:
        covers = [clause.cover for clause in clauses]
        sizes = np.array([clause.size for clause in clauses], np.int32)
        return cls(np.arange(len(clauses)), sizes, pack(covers, positives), pack(covers, negatives))

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def steps(self) -> int:
        """The work in one pass over it."""
        return 12 + (self.positives.size + self.negatives.size) // 600

    def only(self, columns: Numbers) -> "Pool":
        return Pool(
            self.numbers[columns],
            self.sizes[columns],
            self.positives.take(columns, axis=1),
            self.negatives.take(columns, axis=1),
        )

    def after(self, column: int, rest: Numbers) -> "Pool":
        """What the rest can still cover once this clause is in the program."""
        return Pool(
            self.numbers[rest],
            self.sizes[rest],
            self.positives.take(rest, axis=1) & ~self.positives[:, column, None],
            self.negatives.take(rest, axis=1) & ~self.negatives[:, column, None],
        )

    def undominated(self) -> "Pool":
        """Less each clause that an equal or better one can stand in for. Of equal ones the earliest stays."""
        faults = np.concatenate([self.negatives, ~self.positives])
        order = np.lexsort((self.sizes, count(faults)))
        faults, sizes = faults.take(order, axis=1), self.sizes[order]
        faults = faults[np.argsort(-np.bitwise_count(faults ^ faults[:, :1]).sum(axis=1, dtype=int))]
        kept = np.empty(0, int)
        for start in range(0, len(order), 128):
            block = np.arange(start, min(start + 128, len(order)))
            rivals = np.concatenate([kept, block])
            fits = (sizes[rivals] <= sizes[block, None]) & (rivals < block[:, None])
            clause, rival = np.nonzero(fits & (faults[0, rivals] & ~faults[0, block, None] == 0))
            clause, rival = block[clause], rivals[rival]
            for word in faults[1:]:
                still = word[rival] & ~word[clause] == 0
                clause, rival = clause[still], rival[still]
            stays = np.ones(len(block), bool)
            stays[clause - start] = False
            kept = np.concatenate([kept, block[stays]])
        return self.only(np.sort(order[kept]))


class Incumbent:
    def __init__(self, task: Task, program: Program) -> None:
        self._task = task
        self.program = program
        self.cost = task.cost(program)

    def offer(self, program: Program) -> bool:
        """Whether it is better, and so was taken."""
        cost = self._task.cost(program)
        if cost >= self.cost:
            return False
        self.program, self.cost = program, cost
        return True
