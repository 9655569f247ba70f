"""Awkward hosts, from their /proc and /sys to the problem that a search is given."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from rtaffinity.config.values import Config, Constraint, Interface, Match, TaskConfig
from rtaffinity.model.accepted import AcceptedPlacement
from rtaffinity.model.load import Usage
from rtaffinity.model.problem import Role
from rtaffinity.node.problem import loaded_problem
from rtaffinity.node.tasks import find_breach
from rtaffinity.node.view import View
from rtaffinity.search import Search
from rtaffinity.tuning.machine import ChangeKind
from tests.host.trees import CPU, Machine, write
from tests.placement.subjects import Subject


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path, cpus=8)
    machine.nic("eth0", 30, [2])
    return machine


@pytest.fixture
def pool(request):
    request.addfinalizer((subject := Subject()).stop)
    subject.ask("threads", 19)
    return Match(pid=subject.pid)


def view_of(machine, *tasks):
    machine.watch()
    return View(Config(tasks), machine.watcher)


def inspector_of(view, started_on):
    online = frozenset(cpu.id for cpu in view.host.cpus)
    return SimpleNamespace(
        allowed=lambda _: online,
        original_cpus=lambda _: frozenset(started_on),
        at_one_moment=nullcontext,
        left_alone_by_shield=lambda _: set(),
    )


def placements(view, started_on):
    """All that a search would ever try for a task of 20 threads that keeps two CPUs busy."""
    problem = loaded_problem(view, inspector_of(view, started_on), {"pool": Usage(1.05, 0.9, unserved=0.9)})
    search, tried = Search(problem, "random"), set()
    while assignment := search.ask():
        search.tell(assignment, {"pool": 1.0})
        tried.add(problem.placement(assignment)["pool"])
    return tried


def test_a_wide_task_keeps_its_width_on_cpus_with_gaps_and_stays_off_isolated_ones(machine, pool):
    machine.plug([0, 2, 3, 4, 5, 6])
    write(machine.root, {f"{CPU}/isolated": "4-5"})

    tried = placements(view_of(machine, TaskConfig("pool", pool)), {0, 2, 3, 6})

    assert frozenset().union(*tried) == {0, 2, 3, 6}
    assert set(map(len, tried)) == {3}


def test_a_task_on_isolated_cpus_stays_there_and_they_are_never_a_set(machine, pool):
    write(machine.root, {f"{CPU}/isolated": "4-5"})

    tried = placements(view_of(machine, TaskConfig("pool", pool, Role.CRITICAL)), {4, 5})

    assert tried == {frozenset({4}), frozenset({5})}


def test_an_interrupt_that_moves_or_is_renumbered_and_a_cpu_that_goes_void_a_trial(machine, pool):
    view = view_of(machine, TaskConfig("pool", pool, Role.CRITICAL, interface=Interface("eth0")))

    def invalidations():
        machine.now_s += 1
        machine.save()
        return [(invalidation.cause, invalidation.text) for invalidation in view.refresh_host()]

    assert invalidations() == []
    machine.move(30, 3)
    ((cause, text),) = invalidations()
    assert cause is ChangeKind.HOST and "critical ones arrive on CPUs 3" in text

    del machine.actions[30]
    machine.irq(141, "eth0-TxRx-0", 7)
    write(machine.folders["eth0"], {"device/msi_irqs/141": "msix"})
    machine.plug(range(1, 8))
    assert invalidations() == [(ChangeKind.HOST, "the online CPUs changed from 0-7 to 1-7")]
    assert view.wiring.interrupts.critical == {7}


@pytest.mark.parametrize(("width", "is_breach"), [(None, False), (1, True), (2, False), (3, True)])
def test_a_new_width_rules_out_the_accepted_placement(machine, pool, width, is_breach):
    accepted = AcceptedPlacement({"pool": 0}, {"pool": frozenset({0, 1})}, {}, {"pool": 2})
    view = view_of(machine, TaskConfig("pool", pool, width=width))

    assert bool(find_breach(accepted, view, view.present)) is is_breach


def test_a_constraint_is_broken_once_a_task_that_was_never_placed_runs(machine, pool):
    machine.watch()
    tasks = TaskConfig("pool", pool), TaskConfig("late", Match(name="absent"))
    view = View(Config(tasks, apart=(Constraint(("pool", "late"), "here"),)), machine.watcher)
    accepted = AcceptedPlacement({"pool": 0}, {"pool": frozenset({0})}, {}, {"pool": 1})

    assert find_breach(accepted, view, {"pool"}) is None
    assert find_breach(accepted, view, {"pool", "late"}) == "the placement breaks the constraint at here"
