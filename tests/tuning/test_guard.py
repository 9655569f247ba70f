"""The limits on harm, by default and outside a search's windows too. Time is simulated."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from rtaffinity.config.values import Command, Mode, SystemTest, Trials
from rtaffinity.model.accepted import Candidate
from rtaffinity.model.batch import Batch
from rtaffinity.model.load import LoadSample, Usage
from rtaffinity.tuning.guard import Guard, TrialCost, TrialInForce
from rtaffinity.tuning.machine import ChangeKind, Invalidation, Tick
from rtaffinity.tuning.result import Outcome
from tests.latency.results import parse_result
from tests.tuning.simulated import BAD, GOOD, Behaviour, InProcessSearcher, SimulatedMachine, only
from tests.tuning.supervised import SupervisedMachine


class Stuck(InProcessSearcher):
    """It names one candidate, and then never answers."""

    def ask(self):
        return Future() if self._machine.told else super().ask()


def stuck_after_one_trial(lingering, **limits):
    machine = SimulatedMachine(lambda cpus: lingering if cpus and machine.told else BAD, **limits)
    machine.searcher = Stuck
    return machine


def test_the_ceiling_undoes_a_trial_that_waits_for_the_next():
    machine, spikes = stuck_after_one_trial(Behaviour(1, miss_us=5000), ceiling_us=1000), []

    def watch():
        spikes.append(bool(machine.trial and machine.told))
        if machine.now_s > 10:
            machine.invalidations.append(Invalidation(ChangeKind.HOST, "enough"))

    machine.search(each_tick=watch)

    assert sum(spikes) == 1


def test_misses_of_a_trial_that_waits_for_the_next_count_against_the_budget():
    machine = stuck_after_one_trial(Behaviour(1), miss_budget=400)

    assert machine.search().invalidation.cause is ChangeKind.BUDGET
    assert machine.in_force is None and machine.progress.cost.misses <= 500


def test_a_system_test_that_ends_within_a_tick_is_heard():
    machine, results = SimulatedMachine(lambda _: Behaviour(rate_hz=0)), []
    machine.job = replace(machine.job, tested={"control": SystemTest(Command(("cat", "samples")))})
    machine.start_window = lambda _: results.append({"control": parse_result("50\n" * 5000)})
    tick = machine.tick
    machine.tick = lambda: replace(tick(), batches=results.pop() if results else {})

    assert machine.search().outcome is Outcome.MET


def test_a_stored_placement_that_spends_the_budget_is_tried_once():
    machine = SupervisedMachine(lambda cpus: GOOD if cpus == (1, 0) else BAD)
    machine.live(60)
    machine.job = replace(machine.job, limits=Trials(miss_budget=5))
    machine.behave, machine.accepted, machine.path = lambda _: BAD, None, []
    machine.restart(Mode.ENFORCE)

    machine.live(60)

    assert [cpus for _, cpus in machine.path] == [(1, 0), None]


@pytest.mark.parametrize("rate_hz", [1000, 10_000])
def test_with_nothing_set_a_starved_task_is_freed_within_the_bound_and_that_is_not_tried_again(rate_hz):
    missing = Behaviour(0.5, rate_hz=rate_hz)
    machine = SimulatedMachine(
        only((1, 0), replace(missing, is_starved=True), missing), tick_s=0.01, window_s=4
    )

    result = machine.search()

    assert result.outcome is Outcome.UNMET
    assert [cpus for _, cpus in machine.path].count((1, 0)) == 1
    assert 0 < machine.longest_stall_s <= 0.05
    assert machine.progress.cost.worst_us["control"] == pytest.approx(1e6 * machine.longest_stall_s)


def test_a_stall_that_is_over_before_it_is_seen_breaks_the_default_ceiling():
    machine = SimulatedMachine(lambda cpus: Behaviour(1e-3, miss_us=60_000) if cpus else BAD, cpus=1)

    assert machine.search().outcome is Outcome.UNMET
    assert "default ceiling of 50.6 ms, with a sample of 60 ms" in machine.events("trial")[0].reason


def test_the_tasks_own_worst_is_not_held_against_a_trial():
    def behave(cpus):
        return Behaviour(stall_every_s=1, stall_us=80_000, miss_rate=0.5 * (not cpus), miss_us=2e5)

    machine = SimulatedMachine(behave, cpus=1, deadline_us=1e5)

    assert machine.search().outcome is Outcome.MET


def test_the_default_budget_is_what_the_goal_allows_in_an_hour():
    machine = SimulatedMachine(lambda cpus: Behaviour(1.0 if cpus else 0.01), cpus=8)

    result = machine.search()

    assert (result.invalidation.cause, machine.in_force) == (ChangeKind.BUDGET, None)
    assert 3600 < machine.progress.cost.misses < 4200
    assert len(machine.stored[0].trials) >= 5


def test_misses_that_would_have_come_anyway_are_not_charged_to_the_default_budget():
    machine = SimulatedMachine(lambda _: Behaviour(1.0), cpus=8, budget=20)

    assert machine.search().invalidation is None
    assert machine.progress.cost.misses > 7000


def test_each_move_and_undo_is_logged_also_when_a_gate_ends_the_trial():
    machine = SimulatedMachine(lambda cpus: GOOD if cpus else BAD)

    def shut():
        machine.forbidden = "the arm is enabled" if machine.now_s > 10 else None

    machine.search(each_tick=shut)

    move, undo = (decision for decision in machine.decisions if decision.event in ("move", "undo"))
    assert (move.reason, undo.reason, move.numbers) == ("trial 1", "the arm is enabled", undo.numbers)
    assert machine.path[-1][0] < 10.8


def test_a_silence_that_the_samples_do_not_bear_out_ends_the_trial_but_does_not_fail_it():
    machine = SimulatedMachine(lambda cpus: GOOD if cpus else BAD, tick_s=0.01, window_s=6)
    tick = machine.tick
    machine.tick = lambda: replace(tick(), stalls_us={"control": 4e4 * (5 < machine.now_s < 5.015)})

    assert (machine.search().outcome, machine.progress.trials) == (Outcome.MET, 1)
    assert [undo.reason for undo in machine.events("undo")] == ["control stalled"]


@pytest.mark.parametrize("ran_for_s", [0, 40])
def test_the_hour_before_a_task_starts_does_not_lengthen_its_period_and_with_that_the_bound(ran_for_s):
    machine = SupervisedMachine(lambda _: GOOD, tick_s=0.01, window_s=4)
    machine.live(ran_for_s)
    machine.supervisor.step(Tick(machine.now_s + 3600))
    machine.now_s += 3600
    machine.behave = lambda cpus: Behaviour(0.5, is_starved=bool(cpus))

    machine.live(15)

    assert 0 < machine.longest_stall_s <= 0.05


def test_stalls_that_the_samples_leave_out_do_not_raise_the_bound_from_trial_to_trial():
    machine = SimulatedMachine(lambda cpus: Behaviour(0.5, is_starved=bool(cpus)), cpus=8, tick_s=0.002)
    batch = machine._batch
    machine._batch = lambda behaviour: Batch(np.minimum(batch(behaviour).latency_us, 600))

    machine.search()

    assert machine.progress.trials > 3
    assert machine.longest_stall_s <= 0.05


def test_a_max_that_the_winner_breaks_while_its_policy_is_learnt_is_not_forgotten():
    class Slow(InProcessSearcher):
        def conclude(self, record):
            learning.append((machine.now_s, answer := Future(), record))
            return answer

    def behave(cpus):
        age_s = machine.now_s - learning[0][0] if learning else 0
        if age_s > 2 and not learning[0][1].done():
            learning[0][1].set_result(learning[0][2])
        return Behaviour(1, miss_us=5000) if 1.05 < age_s < 1.15 else GOOD if cpus else BAD

    machine, learning = SupervisedMachine(behave, max_us=1000), []
    machine.searcher = Slow
    machine.live(120)

    assert machine.in_force and machine.verdict == "unmet"
    assert len(machine.events("max")) == 1


@pytest.mark.parametrize(
    ("own_cpus", "running", "is_harm"), [({1}, 0.7, False), ({1}, 0.35, True), ({1, 2}, 0.7, True)]
)
def test_the_time_that_watching_must_take_from_a_task_is_no_loss_to_it(own_cpus, running, is_harm):
    job = replace(SimulatedMachine(lambda _: GOOD).runner.job, background={"bulk": 0.1})
    candidate = Candidate({"bulk": 1}, {"bulk": frozenset({1})})
    trial = TrialInForce(candidate, TrialCost(), {"bulk": Usage(1.0)}, 0.0)
    sample = LoadSample(0.0, {"bulk": Usage(running, 1 - running)}, {}, own_running=0.3)
    tick = Tick(1.0, sample=sample, own_cpus=frozenset(own_cpus))

    assert bool(Guard(job).find_harm(trial, tick, {})) == is_harm
