"""What a stored search says of a scenario that differs from its own only in where the interrupts arrive."""

from collections.abc import Iterable
from dataclasses import replace

from rtaffinity.model.experience import Experience, Scenario
from rtaffinity.model.relations import Relation
from rtaffinity.policy import choose_assignment


def solves_but_for_interrupts(experience: Experience, scenario: Scenario) -> bool:
    old, new = experience.scenario.problem, scenario.problem
    own = {task.name: task.interrupts for task in old.tasks}
    tasks = tuple(replace(task, interrupts=own.get(task.name)) for task in new.tasks)
    return experience.solves(replace(scenario, problem=replace(new, interrupts=old.interrupts, tasks=tasks)))


def by_its_rule(
    experience: Experience, scenario: Scenario, knowledge: Iterable[Relation]
) -> Experience | None:
    """With the nearest assignment that keeps its rule here."""
    if not experience.policy:
        return None
    assignment = choose_assignment(experience.policy, scenario.problem, experience.assignment, knowledge)
    return replace(experience, assignment=assignment) if assignment else None
