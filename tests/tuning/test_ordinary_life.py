"""A search finishes on a machine in use, and blames no placement for what came and went."""

from dataclasses import replace

import pytest

from rtaffinity.model.load import Usage
from rtaffinity.tuning.machine import ChangeKind, Invalidation
from rtaffinity.tuning.result import Outcome
from tests.tuning.simulated import BAD, GOOD, Behaviour, SimulatedMachine, only

SQUEEZED = Usage(0.3, 0.7, 0.0)


def settled(behave, **options):
    """The detector needs to know the load before it changes."""
    machine = SimulatedMachine(behave, **options)
    for _ in range(100):
        machine.tick()
    return machine


@pytest.mark.parametrize(
    "change", [Invalidation(ChangeKind.TRAFFIC, "began"), Invalidation(ChangeKind.TASKS, "ended", "bulk")]
)
def test_traffic_and_jobs_that_come_and_go_discard_nothing(change):
    machine = SimulatedMachine(only((1, 1)))

    result = machine.search(each_tick=lambda: machine.invalidations.append(change))

    assert (result.outcome, machine.in_force, machine.events("undo")) == (Outcome.MET, (1, 1), [])


def test_a_trial_that_holds_through_a_rise_of_load_is_kept():
    machine = settled(only((1, 1)))

    def upload():
        if machine.in_force == (1, 1) and machine.now_s > machine.path[-1][0] + 5:
            machine.packets_per_s = 10_000

    assert (machine.search(each_tick=upload).outcome, machine.in_force) == (Outcome.MET, (1, 1))
    assert [cpus for _, cpus in machine.path].count((1, 1)) == 1


def test_a_trial_that_a_passing_load_failed_is_tried_again_and_the_others_are_not():
    def behave(cpus):
        machine.packets_per_s = 10_000 if 22 < machine.now_s < 30 else 1000
        return GOOD if cpus == (1, 1) and not 27 < machine.now_s < 30 else BAD

    machine = SimulatedMachine(behave)
    for _ in range(100):
        machine.tick()

    assert (machine.persist().outcome, machine.in_force) == (Outcome.MET, (1, 1))
    assert machine.events("discard")
    failed = [tuple(trial.numbers["assignment"].values()) for trial in machine.events("trial")[:-1]]
    assert len(failed) == len(set(failed)) > 0


def test_misses_that_ended_with_their_load_are_no_gain():
    machine = settled(lambda _: BAD)

    def end_the_load():
        if machine.trial:
            machine.packets_per_s, machine.behave = 100, lambda _: GOOD

    assert (machine.persist(each_tick=end_the_load).outcome, machine.in_force) == (Outcome.MET, None)


def test_throughput_that_a_passing_job_took_is_not_the_placements_fault():
    def behave(cpus):
        behaviour = GOOD if cpus == (1, 1) else BAD
        return replace(behaviour, bulk=SQUEEZED) if 12 < machine.now_s < 16 else behaviour

    machine = SimulatedMachine(behave)

    assert (machine.persist().outcome, machine.in_force) == (Outcome.MET, (1, 1))
    assert not any(trial.starved for trial in machine.told)


@pytest.mark.parametrize(("slowdown", "outcome"), [(0.1, Outcome.UNMET), (0.5, Outcome.MET)])
def test_where_only_the_slowdown_is_in_the_way_the_line_to_add_is_given(slowdown, outcome):
    machine = SimulatedMachine(only((1, 0), Behaviour(bulk=SQUEEZED)))
    machine.job = replace(machine.job, background={"bulk": slowdown})

    result = machine.search()

    assert result.outcome is outcome
    assert ("add `slowdown: 50%` to task bulk" in (result.advice or "")) == (outcome is Outcome.UNMET)


def test_no_slowdown_is_advised_for_a_placement_that_was_missing_when_it_was_cut_short():
    missing = Behaviour(miss_rate=0.02, rate_hz=100, bulk=SQUEEZED)
    machine = SimulatedMachine(only((1, 0), missing, replace(BAD, rate_hz=100)))

    result = machine.search()

    assert any(one.harm and one.harm.loss for one in machine.progress.measurements)
    assert result.outcome is Outcome.UNMET and "might meet" not in (result.advice or "")
