"""Learns a first-order program: grows the features by a literal at a time, and solves with those so far."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rtaffinity.ilp.bindings import Background, Evaluator, Values
from rtaffinity.ilp.groups import Groups
from rtaffinity.ilp.language import Language
from rtaffinity.ilp.solver import Solution, solve
from rtaffinity.ilp.task import Budget

_PATIENCE_STEPS = 400_000
_MIN_INTERIM_STEPS = 5_000
_SHARE_FOR_GROWING = 0.8  # The rest of the time is for putting the newest features to use.


@dataclass(frozen=True)
class Learned:
    program: tuple[str, ...]
    solution: Solution


def learn(
    language: Language,
    positives: Sequence[Values],
    negatives: Sequence[Values],
    background: Background,
    *,
    exact: bool = False,
    prove: bool = False,
    max_clauses: int | None = None,
    time_used: Callable[[], float] = lambda: 0,
) -> Learned:
    """`time_used` gives the share of the time limit that has passed.

    With noise, a proof can take thousands of times as long as finding the program. It is given up once the
    program has stopped improving, unless `prove` is set.
    """
    positive = (1 << len(positives)) - 1
    negative = ((1 << len(negatives)) - 1) << len(positives)
    budget = Budget(stop=lambda: time_used() > _SHARE_FOR_GROWING)
    evaluator = Evaluator([*positives, *negatives], language.head.arity, background, budget)
    groups = Groups(language, evaluator, positive, negative, exact, budget)

    def rank(solution: Solution) -> tuple[int, ...]:
        return (solution.fn, solution.size) if exact else (solution.cost,)

    def larger_groups_cannot_help() -> bool:
        """A clause with one would cost, by its size alone, as much as the best program."""
        return groups.size + 2 >= best.cost and not (exact and best.fn)

    best = Solution((), 0, 0, len(positives), len(positives), False)
    while True:
        groups.grow()
        last = groups.exhausted or larger_groups_cannot_help() or budget.spent
        found = solve(
            groups.features,
            positive,
            negative,
            max_body=language.max_body,
            exact=exact,
            max_clauses=max_clauses,
            stop=lambda: time_used() > 1,
            max_steps=None if last else max(_MIN_INTERIM_STEPS, budget.steps // 4),
            max_variables=language.max_vars - language.head.arity,
            must_mention=groups.must_mention,
            patience=math.inf if prove or exact else _PATIENCE_STEPS + budget.steps,
        )
        best = min(found, best, key=rank)
        if last or (found.optimal and larger_groups_cannot_help()):
            program = (language.clause(groups.literals[index] for index in clause) for clause in best.clauses)
            return Learned(tuple(program), replace(best, optimal=found.optimal and groups.complete))
