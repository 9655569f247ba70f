"""A policy file as the starting point of a search, whatever hardware it was made on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rtaffinity.model.problem import Assignment, Problem, Task
from rtaffinity.model.relations import Relation
from rtaffinity.policy import choose_assignment, load_policy_file


def first_assignments(
    path: Path, problem: Problem, absent: Sequence[Task], knowledge: Sequence[Relation]
) -> list[Assignment]:
    """What the rule asks for here, then what the file measured. The rule may name `absent` tasks too."""
    whole = replace(problem, tasks=(*problem.tasks, *absent))
    file = load_policy_file(path, whole, knowledge)
    chosen = choose_assignment(file.policy, whole, file.assignment, knowledge) or {}
    present = [task.name for task in problem.tasks]
    parts = ({name: each[name] for name in present if name in each} for each in (chosen, file.assignment))
    return [part for part in parts if problem.allows(part)]
