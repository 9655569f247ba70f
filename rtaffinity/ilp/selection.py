"""The cheapest union of candidate clauses, by branch and bound."""

from collections.abc import Iterator, Sequence

import numpy as np

from rtaffinity.ilp.bits import Numbers, Words, count, pack, steps_for, unpack
from rtaffinity.ilp.task import Budget, Clause, Program, Task


class Selection:
    def __init__(self, task: Task, clauses: Sequence[Clause], best: Program, budget: Budget) -> None:
        self._task, self._clauses, self._budget = task, clauses, budget
        self.best, self._cost = best, task.cost(best)
        self._width = (task.positives | task.negatives).bit_length()
        self._covers = pack([clause.cover for clause in clauses], self._width)
        self._sizes = np.array([clause.size for clause in clauses], int)

    def prove(self) -> bool:
        wanted, unwanted = pack([self._task.positives, self._task.negatives], self._width)
        stack = [self._visit((), np.arange(len(self._clauses)), wanted, unwanted, 0)]
        while stack and not self._budget.spent:
            child = next(stack[-1], None)
            if child is None:
                stack.pop()
            else:
                stack.append(self._visit(*child))
        return not stack

    def _visit(
        self, chosen: Program, rows: Numbers, wanted: Words, unwanted: Words, paid: int
    ) -> Iterator[tuple[Program, Numbers, Words, Words, int]]:
        miss = self._task.miss_cost
        if paid + miss * count(wanted) < self._cost:
            self.best, self._cost = chosen, int(paid + miss * count(wanted))
        if len(chosen) == self._task.max_clauses:
            return
        covers = self._covers[rows]
        self._budget.spend(100 + 8 * steps_for(covers))
        tp, price = count(covers & wanted), count(covers & unwanted) + self._sizes[rows]
        keep = (tp * miss > self._sizes[rows]) & (paid + price < self._cost)
        order = np.flatnonzero(keep)[np.argsort((price - tp * miss)[keep], kind="stable")]
        rows, covers, price, tp = rows[order], covers[order] & wanted, price[order], tp[order]
        if not len(rows):
            return
        by_rate = np.argsort(self._sizes[rows] / tp)
        reached = count(np.bitwise_or.accumulate(covers[by_rate]))
        bound = np.diff(reached, prepend=0) @ (self._sizes[rows] / tp)[by_rate] + miss * (
            count(wanted) - reached[-1]
        )
        if paid + bound > self._cost - 1 + 1e-6:
            return
        matrix = unpack(covers[:2000])
        choices = matrix.sum(axis=0, dtype=int)
        hardest = np.where(choices, choices, len(rows) + 1).argmin()
        open_rows = np.ones(len(rows), bool)
        for at in np.flatnonzero(covers[:, hardest // 64] >> np.uint64(hardest % 64) & np.uint64(1)):
            open_rows[at] = False
            cover = self._covers[rows[at]]
            yield (
                (*chosen, self._clauses[rows[at]]),
                rows[open_rows],
                wanted & ~cover,
                unwanted & ~cover,
                paid + price[at],
            )
        yield chosen, rows[open_rows], wanted, unwanted, paid
