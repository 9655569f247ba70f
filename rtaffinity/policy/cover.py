"""Whether a policy covers one assignment, and if not, why."""

from collections.abc import Iterable
from dataclasses import dataclass

from rtaffinity.model.policy import Policy
from rtaffinity.model.problem import Assignment, Problem
from rtaffinity.model.relations import Relation
from rtaffinity.model.space import Space
from rtaffinity.policy.evaluation import Evaluator
from rtaffinity.policy.rules import literal_text
from rtaffinity.policy.words import phrase


@dataclass(frozen=True)
class Failure:
    literal: str
    """In Prolog."""
    phrase: str
    """What it asks for, in words."""


def covers(
    policy: Policy, problem: Problem, assignment: Assignment, knowledge: Iterable[Relation] = ()
) -> bool:
    return not all(failing_literals(policy, problem, assignment, knowledge))


def failing_literals(
    policy: Policy, problem: Problem, assignment: Assignment, knowledge: Iterable[Relation] = ()
) -> list[list[Failure]]:
    """For each clause, the literals that the assignment breaks."""
    evaluator = Evaluator(problem, knowledge)
    truth = evaluator.on(Space(problem).rows([assignment]))
    return [
        [
            Failure(literal_text(literal, policy.variables), phrase(literal, evaluator))
            for literal in body
            if not truth.of(literal)[0]
        ]
        for body in evaluator.bodies(policy)
    ]
