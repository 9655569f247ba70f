"""From rules to a policy that can be shown."""

from collections.abc import Sequence

from rtaffinity.model.policy import Policy
from rtaffinity.policy.evaluation import Evaluator
from rtaffinity.policy.rules import Body, clause_text, head_for, variables
from rtaffinity.policy.words import sentence


def write_policy(evaluator: Evaluator, bodies: Sequence[Body], *, lists: bool) -> Policy:
    head = head_for(evaluator.problem, bodies, lists=lists)
    variable_of = {task: variable for variable, task in variables(evaluator.problem).items()}
    tasks = {variable_of[term]: term for term in head if isinstance(term, str)}
    clauses = tuple(clause_text(head, body, tasks) for body in bodies)
    return Policy(clauses, sentence(bodies, evaluator), tasks)
