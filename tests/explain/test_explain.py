import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from rtaffinity import paths
from rtaffinity.cli.explain.comparing import compare
from rtaffinity.cli.explain.costs import Certainty, costs
from rtaffinity.cli.explain.judging import judge
from rtaffinity.cli.explain.subject import Subject
from rtaffinity.errors import InputError
from rtaffinity.model.relations import Relation
from rtaffinity.model.search_record import Tail
from rtaffinity.model.trial import Trial
from rtaffinity.node.memory import AcceptedPlacement
from tests.explain import searches
from tests.explain.searches import RULE, every_trial, hold, pair, searched, store, usual
from tests.policy.hosts import covers, problem, written


def explain(cli, *arguments, status=0):
    done = cli("explain", "--json", *arguments)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def trials_at(*places, **flags):
    assignments = [{"control": control, "logger": logger} for control, logger in places]
    return [Trial(each, {"control": searches.truth_us(each)}, **flags) for each in assignments]


def by_literal(record):
    return {cost.literal: cost for cost in costs(Subject(record))}


def test_costs_are_near_the_true_ones():
    found = by_literal(usual())

    for literal, true_us, certainty in (
        ("off_intr_lp(Control)", searches.INTERRUPT_US, Certainty.CLEAR),
        ("diff_lps(Control, Logger)", searches.SHARING_US, Certainty.UNCLEAR),  # Real windows vary as much.
    ):
        cost = found[literal]
        assert (cost.certainty, cost.task, cost.in_rule) == (certainty, "control", True)
        assert cost.low_us < cost.cost_us < cost.high_us
        assert cost.cost_us == pytest.approx(true_us, rel=0.25)
        assert cost.measured_us == (searches.BASE_US, searches.BASE_US + true_us)


@pytest.mark.parametrize(
    ("others", "certainty"),
    [
        (trials_at((2, 2)), Certainty.UNTESTED),
        (trials_at((0, 0)), Certainty.TANGLED),
        (trials_at((0, 1), (0, 2), (0, 3), cut_short=True), Certainty.ROUGH),
    ],
)
def test_a_cost_says_how_little_the_trials_tell(others, certainty):
    cost = by_literal(usual(trials=[*others, *trials_at((1, 2))]))["off_intr_lp(Control)"]

    assert (cost.certainty, cost.measured_us) == (certainty, None)
    assert (cost.cost_us is not None) == (certainty is Certainty.ROUGH)


def test_a_measurement_that_the_model_cannot_explain_disputes_it():
    outlier = {"control": 2, "logger": 2}
    trials = [
        replace(trial, latency_us={"control": 5000.0}) if trial.assignment == outlier else trial
        for trial in every_trial(pair())
        if trial.assignment != {"control": 1, "logger": 1}
    ]

    cost = by_literal(usual(trials=trials))["diff_lps(Control, Logger)"]

    assert cost.measured_us == (80, 5000)
    assert (cost.certainty, cost.cost_us, cost.low_us) == (Certainty.DISPUTED, None, None)


@pytest.mark.parametrize("others", [[(1, 1)], [(1, 1), (0, 2)], [(1, 1), (0, 2), (2, 1), (3, 2), (2, 2)]])
def test_a_stall_in_the_winners_window_gives_no_figure(cli, others):
    stalled = Trial({"control": 1, "logger": 2}, {"control": 32_000.0})
    store(usual(trials=[*trials_at(*others), stalled]))

    assert {cost["cost_us"] for cost in explain(cli)["costs"] if cost["measured_us"]} == {None}
    assert not re.search(r"-[0-9.]+ ms", cli("explain").stdout)


def test_it_leads_with_the_limit_that_decided_and_counts_the_late_cycles(cli):
    buckets = ((80.0, 29_993), (200.0, 7))
    tail = Tail(100.0, 99.9, buckets, buckets, 9000.0, 200.0, 1000.0, 3, 7)
    store(usual(baseline_us={"control": 72.0}, tails={"control": tail}))

    headline, lead, _, _, _, control, *_ = cli("explain").stdout.splitlines()

    assert headline.endswith("7 of 30,000 cycles were late.")
    assert lead == "The max of control went from 9 ms to 200 µs, against a limit of 1 ms."
    assert " ".join(control.split()).endswith("p99.9 <= 100 µs, max <= 1 ms 72 µs 80 µs 9 ms 200 µs 7")
    assert (explain(cli)["decided_by"]["name"], explain(cli)["late"]) == ("max", {"control": 7})


def test_a_hundredfold_miss_is_charged_to_the_relation_that_it_broke():
    trials = [
        replace(trial, latency_us={"control": 8000.0}) if len({*trial.assignment.values()}) == 1 else trial
        for trial in trials_at((1, 2), (1, 1), (0, 2))
    ]

    found = by_literal(usual(trials=trials))

    for literal, true_us in (("diff_lps(Control, Logger)", 7920), ("off_intr_lp(Control)", 200)):
        assert found[literal].certainty is Certainty.CLEAR
        assert found[literal].cost_us == pytest.approx(true_us, rel=0.05)


def test_the_estimate_of_a_trial_cut_short_is_never_shown(cli):
    store(usual(trials=[Trial({"control": 0, "logger": 1}, {"control": 777.0}, True), *trials_at((1, 2))]))

    assert explain(cli)["tried"][0]["latency_us"] == {}
    shown = cli("explain").stdout
    assert "control=0 logger=1  -        no         cut short" in shown
    assert "`cut short` means" in shown and "`starved` means" not in shown
    assert [trial["number"] for trial in explain(cli)["tried"]] == [1, 2]
    assert "It was trial 1: cut short.\n" in cli("explain", "--placement", "control=0,logger=1").stdout


def test_the_operators_pins_are_evidence_but_count_as_no_trial(cli):
    pins = Trial({"control": 1, "logger": 1}, {"control": 8000.0}, is_baseline=True)
    store(usual(trials=[*trials_at((1, 2), (0, 2)), pins]))

    assert explain(cli)["trials"] == 2
    assert [trial["number"] for trial in explain(cli)["tried"]] == [1, 2, 0]
    assert "It was the baseline: " in cli("explain", "--placement", "control=1,logger=1").stdout


def test_it_shows_the_held_policy_or_else_the_latest(cli):
    assert (cli("explain").returncode, explain(cli, "--list")) == (1, {"policies": []})
    first = usual()
    store(first)
    store(usual(load={"packets:eth0": 1e5}))
    assert explain(cli)["id"] == 2

    hold(AcceptedPlacement.of(replace(first, id=1)))

    assert explain(cli)["id"] == 1
    assert [(one["id"], one["held"]) for one in explain(cli, "--list")["policies"]] == [(2, False), (1, True)]
    assert explain(cli, "--id", 2)["held"] is False
    assert cli("explain", "--id", 3).returncode == 2
    shown = cli("explain", "--diff", "held", 2).stdout
    assert shown.startswith("Policy 1 (A) and policy 2 (B) use the same conditions.")
    assert "load: packets of eth0  -  100,000/s" in shown


def test_an_imported_policy_needs_the_configuration_only_for_roles_and_traffic(cli, instance):
    cpu = min(os.sched_getaffinity(0))

    def hold_imported(rule):
        assignment = {"control": cpu, "logger": cpu}
        placement = dict.fromkeys(assignment, frozenset({cpu}))
        hold(AcceptedPlacement(assignment, placement, {}, {}, written(pair(), rule), source="abc"))

    store(usual())
    hold_imported("assign(Control, Logger) :- shares_lp(Control, Logger).")
    shown = cli("explain").stdout
    assert "imported or written by hand" in shown
    assert "control shares a CPU with logger" in shown
    assert explain(cli, "--placement", f"control={cpu}")["satisfied"]
    assert cli("report", "-o", "-").returncode == 0

    hold_imported("assign(CriticalTasks, BackgroundTasks) :- max_shared(CriticalTasks, BackgroundTasks, 0).")
    refused = cli("explain", "--placement", f"control={cpu}")
    assert (refused.returncode, "--config" in refused.stderr) == (2, True)
    config = instance / "rtaffinity.yaml"
    config.write_text(
        "tasks:\n  control: {match: {name: a}, deadline: 1ms, latency: reported}\n"
        "  logger: {match: {name: b}}\n"
    )
    assert explain(cli, "--config", config, "--placement", f"control={cpu}", status=1)["failures"][0]


def test_an_operators_relation_comes_from_the_configuration(cli, instance):
    quiet = Relation("quiet", np.array([False, True, True, True]), "{0} is quiet")
    store(usual(rule="assign(Control, _Logger) :- quiet(Control).", knowledge=[quiet]))
    (instance / "own.pl").write_text("quiet(1). quiet(2). quiet(3).\n")
    config = instance / "rtaffinity.yaml"
    config.write_text("knowledge: own.pl\ntasks: {logger: {match: {name: b}}}\n")

    assert "--config" in explain(cli)["obstacle"]
    assert explain(cli, "--config", config)["costs"][0]["literal"] == "quiet(Control)"
    assert not explain(cli, "--config", config, "--placement", "control=0", status=1)["satisfied"]


def test_a_placement_is_told_which_literal_fails(cli):
    store(usual())

    done = cli("explain", "--placement", "control=0,logger=2")

    assert done.returncode == 1
    assert (
        "  fails: off_intr_lp(Control)\n"
        "  needs: control is not on a CPU that the network interrupts\n"
        "  found: control is on CPU 0; CPUs 1-3 would do\n"
    ) in done.stdout
    assert cli("explain", "--placement", "control=3,logger=2").returncode == 0


def test_judgements_agree_with_the_policy_on_every_placement():
    host = problem(2, 2, cores=3)
    rule = (
        "assign(Control0, CriticalTasks, BackgroundTasks) :- max_shared([Control0], BackgroundTasks, 0),"
        " on_intr_lp_count(BackgroundTasks, N), N >= 1, max_shared(CriticalTasks, CriticalTasks, 1).\n"
        "assign(_Control0, CriticalTasks, BackgroundTasks) :- maplist(off_intr_lp, CriticalTasks),"
        " on_intr_lp_count(BackgroundTasks, 0)."
    )
    subject = Subject(searched(host, [], rule))

    for assignment in map(subject.space.assignment, subject.space.listed):
        judgement = judge(subject, " ".join(f"{task}={cpu}" for task, cpu in assignment.items()))
        assert judgement.satisfied == covers(subject.record.policy, host, assignment)
    [[beside], _] = judge(subject, "control0=1 control1=2 bulk0=0 bulk1=1").failures
    assert beside.found == "the count is 1; control0 is on CPU 1, bulk1 is on CPU 1"


@pytest.mark.parametrize("text", ["control=3, logger=2", " Control = 3 logger=2,", "control=03"])
def test_placements_may_be_typed_loosely(text):
    assert judge(Subject(usual()), text).assignment == {"control": 3, "logger": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no task"),
        ("control", "not a task and one CPU"),
        ("control=1-2", "not a task and one CPU"),
        ("contrl=1", "'contrl' is not a task"),
        ("control=9", "no CPU 9"),
        ("control=1,control=2", "both CPU 1 and CPU 2"),
    ],
)
def test_a_bad_placement_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        judge(Subject(usual()), text)


def compared(host, rule_a, rule_b):
    return compare(*(Subject(searched(host, [], rule)) for rule in (rule_a, rule_b)))


def test_a_diff_names_contradictions_and_counts_the_overlap():
    comparison = compared(
        pair(), RULE, "assign(Control, Logger) :- on_intr_lp(Control), diff_lps(Logger, Control)."
    )

    assert [one.literal for one in comparison.common] == ["diff_lps(Control, Logger)"]
    [clash] = comparison.contradictions
    assert (clash.a.literal, clash.b.literal, clash.decisive) == (
        "off_intr_lp(Control)",
        "on_intr_lp(Control)",
        True,
    )
    assert (comparison.overlap_a.covered, comparison.overlap_a.shared, comparison.overlap_b.covered) == (
        9,
        0,
        3,
    )


def test_literals_contradict_exactly_when_no_placement_satisfies_both():
    unary = [f"{side}_intr_{level}(Control)" for side in ("on", "off") for level in ("lp", "core", "ht")]
    binary = [f"{name}(Logger, Control)" for name in ("shares_lp", "diff_cores")]
    binary += [f"{name}(Control, Logger)" for name in ("shares_core", "sibling_lps", "diff_lps")]
    for family in (unary, binary):
        for one in family:
            for other in family:
                rules = (f"assign(Control, Logger) :- {literal}." for literal in (one, other))
                comparison = compared(pair(cores=2, threads=2), *rules)
                assert bool(comparison.contradictions) == (comparison.overlap_a.shared == 0), (one, other)


def test_on_a_large_host_the_overlap_is_sampled():
    head = "assign(CriticalTasks, BackgroundTasks) :- "
    comparison = compared(
        problem(2, 10, cores=16),
        head + "maplist(off_intr_lp, CriticalTasks), on_intr_lp_count(BackgroundTasks, 0).",
        head + "on_intr_lp_count(BackgroundTasks, N), N >= 1.",
    )

    assert (comparison.overlap_a.exact, comparison.overlap_a.shared) == (False, 0)
    assert comparison.overlap_a.covered > 100
    assert [one.decisive for one in comparison.contradictions] == [True]


def test_a_failed_search_still_says_what_it_learnt(cli):
    host = pair(deadline_us=10.0)
    store(searched(host, every_trial(host)))

    result = explain(cli)

    assert (result["outcome"], result["policy"], result["assignment"]) == ("unmet", [], None)
    assert [(cost["literal"], cost["cost_us"]) for cost in result["costs"][:2]] == [
        ("off_intr_lp(Control)", pytest.approx(searches.INTERRUPT_US, rel=0.1)),
        ("diff_lps(Control, Logger)", pytest.approx(searches.SHARING_US, rel=0.1)),
    ]
    assert "has no rule" in cli("explain", "--placement", "control=1,logger=2").stderr
    assert "It has no rule." in cli("explain", "--diff", 1, 1).stdout


def test_reading_changes_nothing_and_a_closed_pipe_is_quiet():
    store(usual(), accepted=True)
    before = {path: path.read_bytes() for path in paths.state_dir().iterdir()}
    reader, writer = os.pipe()
    os.close(reader)

    done = subprocess.run(
        [sys.executable, "-m", "rtaffinity", "explain"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)

    assert done.stderr == b""
    assert {path: path.read_bytes() for path in paths.state_dir().iterdir()} == before
