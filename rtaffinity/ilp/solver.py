"""The solver's stages: a greedy program, the clauses that could beat it, and the best union of those."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rtaffinity.ilp.clauses import candidate_clauses
from rtaffinity.ilp.greedy import greedy_program
from rtaffinity.ilp.local_search import improve
from rtaffinity.ilp.pool import Incumbent
from rtaffinity.ilp.proof import prove
from rtaffinity.ilp.task import Budget, Clause, Feature, Task

_HEAD_START_STEPS = 2000  # For local search: the better the program, the shorter the proof.
_PATIENCE_STEPS_PER_CLAUSE = 100
_EQUAL_TURNS_STEPS = 200_000  # After this much local search, most of the work goes to the proof.


@dataclass(frozen=True)
class Solution:
    clauses: tuple[tuple[int, ...], ...]  # Each is a conjunction of features, by index, and never empty.
    size: int  # Literals, heads included.
    fp: int
    fn: int
    cost: int
    optimal: bool  # Proven so.


def solve(
    features: Sequence[Feature],
    positives: int,
    negatives: int,
    *,
    max_body: int,
    exact: bool = False,
    max_clauses: int | None = None,
    stop: Callable[[], bool] | None = None,
    max_steps: int | None = None,
    max_variables: int = sys.maxsize,
    must_mention: int = 0,
    patience: float = math.inf,
) -> Solution:
    """Find the program of least size + fp + fn. Earlier features win ties.

    With `exact` it covers no negative, misses as few positives as it can, and then is the smallest.
    In a clause the features' sizes add up to at most `max_body`, their variables to at most `max_variables`,
    and their mentions include `must_mention`. The search ends early, with its best program, once `stop`
    returns true or after `max_steps`. A step is roughly a microsecond, and the first greedy clauses are free.
    It also ends after `patience` steps without a better program, and more where there are many clauses.
    """
    if positives & negatives:
        raise ValueError("an example is both positive and negative; give each label a bit of its own")
    examples = positives | negatives
    task = Task(
        [
            Feature(cover & examples, size, variables, uses & must_mention)
            for cover, size, variables, uses in features
        ],
        positives,
        negatives,
        max_body,
        sys.maxsize if max_clauses is None else max_clauses,
        max_variables,
        must_mention,
        exact,
    )
    budget = Budget(max_steps, stop)
    program = greedy_program(task, budget)
    optimal = False
    if not budget.spent:
        listing_steps = math.inf if max_steps is None else (budget.steps + max_steps) / 2
        clauses, complete = candidate_clauses(task, task.cost(program), budget, listing_steps)
        best = Incumbent(task, program)
        optimal = _select(task, clauses, best, budget, patience) and complete
        program = best.program
    size = sum(clause.size for clause in program)
    fp, fn = task.errors(program)
    return Solution(
        tuple(clause.features for clause in sorted(program)), size, fp, fn, size + fp + fn, optimal
    )


def _select(task: Task, clauses: Sequence[Clause], best: Incumbent, budget: Budget, patience: float) -> bool:
    """Local search and the proof take turns. Returns whether the proof ended."""
    if not clauses or not task.max_clauses:
        return True
    searching, proving = improve(task, clauses, best), prove(task, clauses, best)
    searched, proved = -_HEAD_START_STEPS - 3 * len(clauses), 0
    patience += _PATIENCE_STEPS_PER_CLAUSE * len(clauses)
    cost, improved_at = best.cost, budget.steps
    while True:
        if searched <= min(proved, _EQUAL_TURNS_STEPS + proved // 8):
            steps = next(searching)
            searched += steps
        elif (steps := next(proving, -1)) < 0:
            return True
        else:
            proved += steps
        if best.cost < cost:
            cost, improved_at = best.cost, budget.steps
        if not budget.spend(steps) or budget.steps - improved_at > patience:
            return False
