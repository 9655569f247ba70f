"""A good program at once: add the best clause that a beam search finds, until none pays for itself."""

import numpy as np

from rtaffinity.ilp.bits import count, pack, steps_for
from rtaffinity.ilp.task import Budget, Clause, Program, Task, union

_BEAM_WIDTH = 6
_FREE_CLAUSES = (
    16  # These are found even past the bound on steps, so that a small bound still gives an answer.
)


def greedy_program(task: Task, budget: Budget) -> Program:
    beam_search = _BeamSearch(task, budget)
    program: Program = ()
    while len(program) < task.max_clauses and (len(program) < _FREE_CLAUSES or not budget.spent):
        clause = beam_search.best_addition(union(program))
        if clause is None:
            break
        program = (
            without_redundant(task, (*program, clause))
            if len(program) < _FREE_CLAUSES
            else (*program, clause)
        )
        if budget.stopped:
            break
    return program


def without_redundant(task: Task, program: Program) -> Program:
    for clause in sorted(program, reverse=True):
        rest = tuple(other for other in program if other is not clause)
        if task.cost(rest) <= task.cost(program):
            program = rest
    return program


class _BeamSearch:
    def __init__(self, task: Task, budget: Budget) -> None:
        self._task = task
        self._budget = budget
        self._examples = task.positives | task.negatives
        self._covers = pack([feature.cover for feature in task.features], self._examples)
        self._sizes = np.array([feature.size for feature in task.features], int)
        self._variables = np.array([feature.variables for feature in task.features], int)
        self._mentions = np.array([feature.mentions for feature in task.features], int)

    def best_addition(self, covered: int) -> Clause | None:
        task = self._task
        best, best_gain = None, 0
        beam = [Clause(1, (), self._examples)]
        while beam:
            children: dict[tuple[int, int], tuple[float, Clause]] = {}
            for parent in beam:
                used = list(parent.features)
                fresh = parent.cover & ~covered
                wanted, unwanted = pack([fresh & task.positives, fresh & task.negatives], self._examples).T
                tp, fp = count(self._covers & wanted[:, None]), count(self._covers & unwanted[:, None])
                self._budget.spend(60 + 2 * steps_for(self._covers))
                sizes = parent.size + self._sizes
                mentions = self._mentions | np.bitwise_or.reduce(self._mentions[used])
                allowed = (sizes <= task.max_body + 1) & (tp * task.miss_cost - sizes > best_gain)
                allowed &= self._variables + self._variables[used].sum() <= task.max_variables
                allowed[used] = False
                finished = allowed & (mentions == task.must_mention) & ((fp == 0) | (not task.exact))
                gains = np.where(finished, tp * task.miss_cost - fp - sizes, 0)
                if gains.max(initial=0) > best_gain:
                    best, best_gain = self._extended(parent, int(gains.argmax())), gains.max()
                # Information gain, which unlike cost favours tests that later ones can build on.
                share = (count(wanted) + 1) / (count(wanted) + count(unwanted) + 2)
                promise = tp * np.log((tp + 1) / (tp + fp + 2) / share) / self._sizes
                order = np.argsort(-promise, kind="stable")
                for index in order[allowed[order]][:_BEAM_WIDTH].tolist():
                    child = self._extended(parent, index)
                    score = tp[index] ** 2 / (tp[index] + fp[index] + child.size)
                    children.setdefault((child.cover, mentions[index]), (-score, child))
            beam = [child for _, child in sorted(children.values()) if child.size <= task.max_body][
                :_BEAM_WIDTH
            ]
        return best

    def _extended(self, parent: Clause, index: int) -> Clause:
        feature = self._task.features[index]
        return Clause(
            parent.size + feature.size, tuple(sorted((*parent.features, index))), parent.cover & feature.cover
        )
