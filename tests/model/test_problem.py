import json
import re
from dataclasses import replace

import pytest

from rtaffinity.errors import InputError
from rtaffinity.model.problem import Cpu, Interrupts, Problem, Role
from rtaffinity.model.problem_data import MAX_TASKS
from tests.search.problems import allowed, constrained, problem

PLAIN = {
    "cpus": [{"id": 0, "core": 0, "cache": None, "node": 0, "capacity": 1024}, {"id": 2, "capacity": None}],
    "interrupts": {"critical": [0], "background": []},
    "tasks": [{"name": "a", "deadline_us": 250}, {"name": "b", "role": "background"}],
}


def test_nulls_are_defaults_and_a_deadline_makes_a_task_critical():
    read = Problem.from_dict(PLAIN)
    assert read.cpus == (Cpu(0, core=0, node=0), Cpu(2))
    assert [task.role for task in read.tasks] == [Role.CRITICAL, Role.BACKGROUND]


def test_group_labels_may_be_text():
    cpus = [{"id": at, "cache": label} for at, label in enumerate(["big", "little", "big"])]
    assert [cpu.cache for cpu in problem(cpus).cpus] == [0, 1, 0]


@pytest.mark.parametrize("seed", range(10))
def test_a_problem_survives_json(seed):
    original = constrained(seed)
    assert Problem.from_dict(json.loads(json.dumps(original.to_dict()))) == original


def test_interrupts_on_unlisted_cpus_are_not_written():
    outside = replace(problem(2), interrupts=Interrupts(frozenset({1, 7})))
    assert Problem.from_dict(outside.to_dict()).interrupts.critical == {1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cpus": []}, "problem.cpus: has 0 entries"),
        ({"cpus": None}, "problem: 'cpus' is missing"),
        ({"cpus": "0-3"}, "problem.cpus: '0-3' is not a list"),
        ({"cpus": [0]}, "problem.cpus[0]: 0 is not a mapping"),
        ({"cpus": [{"id": 0}, {"id": 0}]}, "CPU 0 is listed 2 times"),
        ({"cpus": [{"id": True}]}, "problem.cpus[0].id: True is not a whole number"),
        ({"cpus": [{"id": 0, "capacity": 0}]}, "problem.cpus[0].capacity"),
        ({"interrupts": {"critical": [1]}}, "problem.interrupts.critical: there is no CPU 1"),
        ({"tasks": [{"name": "a"}, {"name": "a"}]}, "task 'a' is listed 2 times"),
        ({"tasks": [{"name": "a", "deadline": 5}]}, "problem.tasks[0]: unknown key 'deadline'"),
        ({"tasks": [{"name": "a", "deadline_us": float("nan")}]}, "deadline_us: nan is not a number"),
        ({"tasks": [{"name": "a", "deadline_us": 0}]}, "deadline_us: 0 is not a number from"),
        ({"tasks": [{"name": "a", "role": "urgent"}]}, "'urgent' is not critical or background"),
        ({"tasks": [{"name": "a", "kind": "irq", "deadline_us": 5}]}, "an interrupt has no latency"),
        ({"tasks": [{"name": "a", "cpus": [5]}]}, "problem.tasks[0].cpus: there is no CPU 5"),
        ({"tasks": [{"name": "a", "after": ["a"]}]}, "runs in a circle"),
        ({"tasks": [{"name": f"t{at}"} for at in range(MAX_TASKS + 1)]}, f"give 1 to {MAX_TASKS}"),
        ({"apart": [["a", "c"]]}, "problem.apart[0]: there is no task 'c'"),
        ({"together": ["a", "b"]}, "problem.together[0]: 'a' is not a list"),
    ],
)
def test_bad_input_is_refused_with_its_place(change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Problem.from_dict(PLAIN | change)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"together": [["c0", "b0"]]}, {(0, 0), (1, 1)}),
        ({"apart": [["c0", "b0"]]}, {(0, 1), (1, 0)}),
        ({"each": {"c0": {"cpus": [1]}}}, {(1, 0), (1, 1)}),
        ({"each": {"c0": {"load": 0.4}, "b0": {"load": 0.7}}}, {(0, 0), (0, 1), (1, 0), (1, 1)}),
        ({"each": {"c0": {"load": 0.5}, "b0": {"load": 0.7}}}, {(0, 1), (1, 0)}),
        ({"each": {"c0": {"load": 0.5}, "b0": {"load": 1.2, "width": 2}}}, {(0, 0), (0, 1), (1, 0), (1, 1)}),
    ],
)
def test_what_is_allowed(keys, expected):
    assert allowed(problem(2, **keys)) == expected


@pytest.mark.parametrize("small", [{"capacity": 450}, {"reserved": 0.6}])
def test_a_slow_or_reserved_cpu_holds_less(small):
    tight = problem([{"id": 0}, {"id": 1, **small}], background=0, each={"c0": {"load": 0.6}})
    assert allowed(tight) == {(0,)}


@pytest.mark.parametrize("assignment", [{"c0": 0}, {"c0": 0, "b0": 9}, {"c0": 0, "b0": 0, "x": 0}])
def test_an_assignment_of_other_tasks_or_cpus_is_not_allowed(assignment):
    assert not problem().allows(assignment)


def test_a_wide_task_gets_the_nearest_cpus_away_from_critical_cores():
    cpus = [{"id": cpu, "core": cpu % 4, "cache": cpu % 4 // 2} for cpu in range(8)]
    wide = problem(cpus, each={"b0": {"width": 3}})
    assert wide.placement({"c0": 0, "b0": 2}) == {"c0": {0}, "b0": {2, 6, 3}}
    assert wide.placement({"c0": 0, "b0": 1})["b0"] == {1, 5, 2}


def test_a_wide_task_enters_a_critical_cpu_only_for_want_of_others_and_never_if_apart():
    each, assignment = {"b0": {"width": 3}}, {"c0": 0, "b0": 1}
    assert problem(3, each=each).placement(assignment)["b0"] == {0, 1, 2}
    assert problem(3, each=each, apart=[["c0", "b0"]]).placement(assignment)["b0"] == {1, 2}


@pytest.mark.parametrize("seed", range(40))
def test_placements_keep_the_constraints(seed):
    given = constrained(seed)
    isolated = {cpu.id for cpu in given.cpus if cpu.isolated}
    for cpus in allowed(given):
        assignment = {task.name: cpu for task, cpu in zip(given.tasks, cpus, strict=True)}
        placement = given.placement(assignment)
        for task in given.tasks:
            own = placement[task.name]
            assert {assignment[task.name]} <= own <= task.cpus
            assert len(own) <= (1 if own & isolated else task.width)
        for group in given.apart:
            sets = [placement[name] for name in group]
            assert len(frozenset().union(*sets)) == sum(map(len, sets))
