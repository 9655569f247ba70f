"""Learns a first-order program: grows the features by a literal at a time, and solves with those so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rtaffinity.ilp.bindings import Background, Evaluator, Values
from rtaffinity.ilp.groups import Groups
from rtaffinity.ilp.language import Language
from rtaffinity.ilp.solver import Solution, solve
from rtaffinity.ilp.task import Budget

_MIN_INTERIM_STEPS = 5_000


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
    max_clauses: int | None = None,
    stop: Callable[[], bool] | None = None,
) -> Learned:
    positive = (1 << len(positives)) - 1
    negative = ((1 << len(negatives)) - 1) << len(positives)
    budget = Budget(stop=stop)
    evaluator = Evaluator([*positives, *negatives], language.head.arity, background)
    groups = Groups(language, evaluator, positive, negative, exact, budget)

    def rank(solution: Solution) -> tuple[int, ...]:
        return (solution.fn, solution.size) if exact else (solution.cost,)

    best = Solution((), 0, 0, len(positives), len(positives), False)
    while True:
        groups.grow()
        # A clause with a larger group would cost, by its size alone, as much as the best program.
        too_large = groups.size + 2 >= best.cost and not (exact and best.fn)
        last = groups.exhausted or too_large or budget.spent
        found = solve(
            groups.features,
            positive,
            negative,
            max_body=language.max_body,
            exact=exact,
            max_clauses=max_clauses,
            stop=stop,
            max_steps=None if last else max(_MIN_INTERIM_STEPS, budget.steps // 2),
            max_variables=language.max_vars - language.head.arity,
            must_mention=groups.must_mention,
        )
        best = min(found, best, key=rank)
        if last or (found.optimal and groups.size + 2 >= best.cost and not (exact and best.fn)):
            program = (language.clause(groups.literals[index] for index in clause) for clause in best.clauses)
            return Learned(tuple(program), replace(best, optimal=found.optimal and groups.complete))
