"""What a policy file prescribes on a made-up host, with no process moved."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rtaffinity.cli.fleet.transfer import policy_file
from rtaffinity.config.values import Config, Match, TaskConfig
from rtaffinity.errors import Error
from rtaffinity.linux.watcher import read_host
from rtaffinity.model.accepted import AcceptedPlacement
from rtaffinity.model.load import Usage
from rtaffinity.model.members import Members, Thread
from rtaffinity.model.problem import Cpu, Interrupts, Problem, Role, Task
from rtaffinity.model.starvation import ThreadLoad
from rtaffinity.node.policies import PolicyPrescriber
from rtaffinity.node.search_process import first_assignments
from tests.host.trees import Machine

RULE = "assign(Control, Bulk) :- on_intr_lp(Control), diff_lps(Control, Bulk)."
BUSY = {"bulk": Usage(running=2.0)}


@pytest.fixture
def view(tmp_path):
    tasks = (TaskConfig("control", Match(name="c"), Role.CRITICAL), TaskConfig("bulk", Match(name="b")))
    return SimpleNamespace(
        config=Config(tasks),
        host=read_host(Machine(tmp_path / "root").save()),
        members={"control": threads(1), "bulk": threads(8)},
        wiring=SimpleNamespace(interrupts=Interrupts(), own_interrupts={}),
        follower=SimpleNamespace(real_time_threads=list),
    )


@pytest.fixture
def load(view, tmp_path):
    def load(text):
        (path := tmp_path / "policy.pl").write_text(text)
        inspector = SimpleNamespace(
            allowed=lambda _: frozenset(range(4)),
            at_one_moment=nullcontext,
            left_alone_by_shield=lambda _: set(),
        )
        return PolicyPrescriber(path, view, inspector)

    return load


def threads(count):
    return Members(frozenset(Thread(tid, 0, 1, "") for tid in range(count)))


def test_the_measured_placement_holds_before_traffic_and_the_rule_follows_it_after(view, load):
    given = load(f'placed("control", 2). placed("bulk", 3). {RULE}')
    accepted = given.prescribe({})
    assert accepted.assignment == {"control": 2, "bulk": 3}
    view.wiring.interrupts = Interrupts(frozenset({1}), frozenset({1}))
    accepted = given.prescribe({}, accepted)
    assert accepted.assignment == {"control": 1, "bulk": 3}
    view.wiring.interrupts = Interrupts()
    assert given.prescribe({}, accepted) == accepted


def test_a_rule_that_cannot_hold_is_not_excused_by_silence(load):
    with pytest.raises(Error, match="no allowed placement"):
        load("assign(Control) :- on_intr_lp(Control), Control = 9.").prescribe({})


def test_a_rule_that_allows_only_starving_placements_says_so(view, load, monkeypatch):
    poller = ThreadLoad("the poller", "bulk", priority=90, burst_s=10)
    loop = ThreadLoad("the loop", "control", priority=80, max_stall_s=0.05)
    monkeypatch.setattr("rtaffinity.node.problem.thread_loads", lambda *_: (poller, loop))
    with pytest.raises(Error, match="allows no safe placement: the poller would starve the loop"):
        load("assign(Control, Bulk) :- Control = Bulk.").prescribe({})


def test_a_wide_task_keeps_the_files_width_while_idle_or_absent(view, load):
    given = load(f'placed("control", 0). placed("bulk", 1). width("bulk", 3). {RULE}')
    for members in (threads(8), Members()):
        view.members["bulk"] = members
        assert given.prescribe({}).placement == {"control": {0}, "bulk": {1, 2, 3}}


def test_with_no_width_an_absent_task_waits_for_its_load_and_is_never_narrowed(view, load):
    given, view.members["bulk"] = load(RULE), Members()
    accepted = given.prescribe({})
    assert list(accepted.placement) == ["control"]
    view.members["bulk"] = threads(8)
    accepted = given.prescribe(BUSY, accepted)
    assert accepted.placement["bulk"] == {0, 1, 2, 3} - accepted.placement["control"]
    assert given.prescribe({}, accepted) == accepted


def test_a_new_file_with_the_same_rule_brings_its_own_placement(load):
    accepted = load(f'placed("control", 2). {RULE}').prescribe({})
    assert load(f'placed("control", 3). {RULE}').prescribe({}, accepted).assignment["control"] == 3


def test_a_late_nic_is_a_difference_only_where_it_is_asked_for(load):
    given = load(f'hardware("nics", "1 x 2-queue igb"). hardware("cpus", "0-3"). {RULE}')
    assert given.differences() == ["nics: none here, 1 x 2-queue igb there"]
    assert given.differences(nics_too=False) == []


def test_a_placement_with_no_rule_is_exported_as_one_that_names_cpus(load):
    accepted = AcceptedPlacement({"control": 3, "bulk": 1}, {"control": {3}, "bulk": {1}}, {}, {})
    text = replace(policy_file(accepted), assignment={}).text()
    assert load(text).prescribe({}).assignment == accepted.assignment


def test_a_start_from_a_larger_machine_with_an_absent_task(tmp_path):
    (path := tmp_path / "policy.pl").write_text(f'placed("control", 7). placed("bulk", 6). {RULE}')
    problem = Problem((Cpu(0), Cpu(1)), Interrupts(frozenset({1})), (Task("control", Role.CRITICAL, 9),))
    assert first_assignments(path, problem, [Task("bulk")], ()) == [{"control": 1}]


def test_a_rule_may_name_an_operators_relation_that_holds_only_once_traffic_flows(view, load, tmp_path):
    (tmp_path / "k.pl").write_text("near_nic(C) :- on_intr_lp(C).")
    view.config = replace(view.config, knowledge=tmp_path / "k.pl")
    given = load("assign(Control, Bulk) :- near_nic(Control), diff_lps(Control, Bulk).")
    with pytest.raises(Error, match="no allowed placement satisfies"):
        given.prescribe({})
    view.wiring.interrupts = Interrupts(frozenset({1}), frozenset({1}))
    assert given.prescribe({}).assignment["control"] == 1
