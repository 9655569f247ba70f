from dataclasses import replace

import numpy as np
import pytest

from rtaffinity.model.accepted import AcceptedPlacement
from rtaffinity.model.batch import Batch
from rtaffinity.model.goal import Goal
from rtaffinity.model.load import Usage
from rtaffinity.model.problem import Role, Task
from rtaffinity.tuning.machine import ChangeKind, Invalidation
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.result import Outcome
from rtaffinity.tuning.window import Ending
from tests.tuning.simulated import BAD, GOOD, Behaviour, SimulatedMachine, only, slower


def accepted_seeds(miss_rate, burst, runs):
    """One candidate, with its retry, against a baseline that misses."""
    behave = only((0, 0), Behaviour(miss_rate, burst))
    machines = (SimulatedMachine(behave, seed, cpus=1, tick_s=0.25) for seed in range(runs))
    return [machine.seed for machine in machines if machine.search().outcome is Outcome.MET]


@pytest.mark.parametrize("burst", [1, 3, 10])
def test_twice_the_allowed_misses_is_accepted_in_at_most_one_run_of_twenty(burst):
    assert len(seeds := accepted_seeds(2e-3, burst, 400)) <= 20, seeds


@pytest.mark.parametrize("burst", [1, 3, 10])
def test_a_tenth_of_the_allowed_misses_is_accepted_in_nine_runs_of_ten(burst):
    assert len(accepted_seeds(1e-4, burst, 100)) >= 90


@pytest.mark.parametrize("seed", range(8))
def test_the_one_good_placement_is_found_and_confirmed_within_45_s(seed):
    machine = SimulatedMachine(only((1, 0)), seed)

    result = machine.search()

    assert (result.outcome, result.winner.ending, machine.in_force) == (Outcome.MET, Ending.CONFIRMED, (1, 0))
    assert 23 < machine.now_s < 45
    assert result.baseline.percentiles_us == {"control": 600}
    assert all(trial.cut_short for trial in machine.told[:-1])


def test_a_placement_in_force_that_meets_the_deadline_is_left_alone():
    machine = SimulatedMachine(lambda _: Behaviour(2e-4))

    assert machine.search().outcome is Outcome.MET
    assert machine.path == []


@pytest.mark.parametrize("seed", range(4))
def test_pins_that_miss_are_evidence_and_get_no_trial(seed):
    machine, pins = SimulatedMachine(only((1, 0)), seed), {"control": 1, "bulk": 1}
    machine.pins = pins

    result = machine.search()

    assert (result.outcome, machine.in_force) == (Outcome.MET, (1, 0))
    assert (1, 1) not in [cpus for _, cpus in machine.path]
    *tried, last = result.record.trials
    assert (last.assignment, last.latency_us) == (pins, {"control": 600})
    assert last.is_baseline and result.record.trial_count == len(tried) == machine.progress.trials
    logged = [(trial.numbers["trial"], trial.numbers["assignment"]) for trial in machine.events("trial")]
    assert logged == [(number, trial.assignment) for number, trial in enumerate(tried, 1)]


def test_where_none_meets_the_deadline_the_best_is_held():
    machine = SimulatedMachine(only((0, 1), replace(BAD, miss_us=300)))

    result = machine.search()

    assert (result.outcome, machine.in_force) == (Outcome.UNMET, (0, 1))
    assert result.winner.percentiles_us == {"control": 300}
    assert not machine.stored[0].met


def test_the_budget_bounds_the_trials():
    machine = SimulatedMachine(lambda _: BAD, cpus=8, budget=5)

    assert machine.search().outcome is Outcome.UNMET
    assert (machine.progress.trials, machine.in_force) == (5, None)


def test_a_maximum_fails_a_placement_whose_percentile_holds():
    spiky = Behaviour(3e-4, miss_us=5000)
    machine = SimulatedMachine(only((1, 1), GOOD, spiky), max_us=1000)

    assert (machine.search().outcome, machine.in_force) == (Outcome.MET, (1, 1))
    assert all(trial.cut_short for trial in machine.told[:-1])


@pytest.mark.parametrize("rate_hz", [0, 20])
def test_too_few_samples_are_unknown_and_move_nothing(rate_hz):
    machine = SimulatedMachine(lambda _: Behaviour(rate_hz=rate_hz))

    result = machine.search()

    assert (result.outcome, machine.path) == (Outcome.UNKNOWN, [])
    assert result.baseline.percentiles_us == {"control": None}
    assert machine.now_s < 12


def test_a_task_that_is_slow_because_it_is_stuck_is_still_rescued():
    machine = SimulatedMachine(only((1, 0), GOOD, replace(BAD, rate_hz=20)))

    assert (machine.persist().outcome, machine.in_force) == (Outcome.MET, (1, 0))


@pytest.mark.parametrize(
    ("harm", "limits", "within_s"),
    [
        (Behaviour(rate_hz=0), {}, 0.8),
        (Behaviour(bulk=Usage(0.3, 0.7, 0.0)), {}, 2.1),
        (Behaviour(usual_us=5000), {"ceiling_us": 1000}, 0.21),
    ],
)
def test_a_harmful_trial_is_undone_at_once_and_never_kept(harm, limits, within_s):
    machine = SimulatedMachine(lambda cpus: harm if cpus else BAD, cpus=1, **limits)

    result = machine.search()

    (start_s, _), (end_s, back) = machine.path
    assert (result.outcome, back, machine.told[0].starved) == (Outcome.UNMET, None, True)
    assert end_s - start_s <= within_s


def test_the_miss_budget_ends_the_search():
    machine = SimulatedMachine(lambda _: BAD, cpus=8, miss_budget=500)

    result = machine.search()

    assert (result.invalidation.cause, machine.in_force) == (ChangeKind.BUDGET, None)
    assert 500 < machine.progress.cost.misses < 600


def test_a_closed_gate_allows_no_move():
    machine = SimulatedMachine(only((1, 0)))
    machine.forbidden = "the arm is enabled"

    result = machine.search()

    assert (result.outcome, result.reason, machine.path) == (Outcome.UNMET, "the arm is enabled", [])


@pytest.mark.parametrize("cause", [ChangeKind.HOST, ChangeKind.TASKS, ChangeKind.EXTERNAL_CHANGE])
def test_an_invalidation_discards_only_the_trial_in_force(cause):
    machine, progress = SimulatedMachine(only((1, 1))), Progress()

    def spoil_the_winner():
        if machine.in_force == (1, 1):
            machine.invalidations.append(Invalidation(cause, "something happened", "control"))

    assert machine.search(progress, spoil_the_winner).invalidation.cause is cause
    assert machine.in_force is None
    tried, machine.path = {cpus for _, cpus in machine.path} - {(1, 1), None}, []

    assert machine.search(progress).outcome is Outcome.MET
    assert tried
    assert tried.isdisjoint(cpus for _, cpus in machine.path)


@pytest.mark.parametrize("unseen", [Behaviour(lost=1), Behaviour(doubt="set `period`")])
def test_samples_that_were_not_seen_are_never_met(unseen):
    in_trial = SimulatedMachine(only((0, 0), unseen), cpus=1)
    in_baseline = SimulatedMachine(lambda _: unseen)

    assert (in_trial.search().outcome, in_trial.in_force) == (Outcome.UNMET, None)
    result = in_baseline.search()
    assert (result.outcome, in_baseline.path) == (Outcome.UNKNOWN, [])
    assert ("set `period`" if unseen.doubt else "lost") in result.reason


def test_one_loss_of_samples_costs_only_its_window():
    machine = SimulatedMachine(lambda cpus: Behaviour(lost=int(10 < machine.now_s < 10.15)) if cpus else BAD)

    assert (machine.search().outcome, machine.progress.trials) == (Outcome.MET, 1)
    assert machine.now_s > 30


@pytest.mark.parametrize("seed", range(5))
def test_with_no_deadline_the_figures_come_from_windows_that_did_not_pick_the_winner(seed):
    machine = SimulatedMachine(only((1, 1), GOOD, slower(GOOD, 2)), seed, deadline_us=None)

    result = machine.search()

    assert (result.outcome, machine.in_force) == (Outcome.BEST, (1, 1))
    assert [cpus for _, cpus in machine.path[-3:]] == [(1, 1), None, (1, 1)]
    assert 20_000 <= result.winner.tallies["control"].samples < 21_000
    assert 25_000 <= result.baseline.tallies["control"].samples < 26_000
    assert machine.now_s < 70


@pytest.mark.parametrize("seed", range(5))
def test_with_no_gain_it_goes_back_and_says_so(seed):
    machine = SimulatedMachine(lambda _: GOOD, seed, deadline_us=None)

    result = machine.search()

    assert (result.outcome, machine.in_force) == (Outcome.BEST, None)
    assert result.reason.endswith("no clear gain")


def test_improve_lowers_a_tail_that_already_meets_its_deadline():
    machine = SimulatedMachine(only((0, 1), GOOD, slower(GOOD, 1.8)))

    result = machine.search(improve=True)

    assert (result.outcome, result.winner.ending, machine.in_force) == (Outcome.MET, Ending.CONFIRMED, (0, 1))


def test_the_placement_in_force_does_not_duel_with_itself():
    machine = SimulatedMachine(lambda _: GOOD, cpus=1, deadline_us=None)
    both = {"control": 0, "bulk": 0}
    machine.accepted = AcceptedPlacement(both, machine.problem.placement(both), {}, {})

    result = machine.search()

    assert (result.winner, machine.progress.trials, len(machine.told)) == (None, 1, 1)


@pytest.mark.parametrize("deadline_us", [200.0, None])
def test_assignments_that_give_a_wide_task_the_same_cpus_get_one_trial(deadline_us):
    machine = SimulatedMachine(lambda _: BAD, deadline_us=deadline_us)
    control, bulk = machine.problem.tasks
    machine.problem = replace(machine.problem, tasks=(control, replace(bulk, width=2)))

    machine.search()

    assert machine.progress.trials == 2
    assert len({tuple(trial.assignment.values()) for trial in machine.told}) == 4


def test_a_screened_placement_is_not_said_to_pass_or_miss_and_may_trail_the_baseline():
    machine = SimulatedMachine(lambda cpus: slower(GOOD, 3) if cpus else GOOD, deadline_us=None)

    machine.search()

    trials = [decision for decision in machine.decisions if decision.event == "trial"]
    assert {(trial.reason.split(":")[0], trial.numbers["best"]) for trial in trials} == {
        ("clearly worse", None)
    }


def with_a_task_that_has_no_deadline(behave, tail_us, seed):
    machine = SimulatedMachine(behave, seed)
    machine.job = replace(machine.job, goals={**machine.job.goals, "audio": Goal()})
    machine.problem = replace(
        machine.problem, tasks=(*machine.problem.tasks, Task("audio", Role.CRITICAL, cpus={0}))
    )
    machine.present = lambda: frozenset({"control", "bulk", "audio"})
    plain_tick = machine.tick

    def tick():
        plain = plain_tick()
        return replace(
            plain, batches={**plain.batches, "audio": Batch(np.full(100, tail_us(machine.in_force)))}
        )

    machine.tick = tick
    return machine


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("least_us", [100.0, 500.0])
def test_a_deadline_is_met_at_the_least_cost_to_a_critical_task_without_one(seed, least_us):
    tails_us = {None: 100.0, (1, 0): least_us}
    machine = with_a_task_that_has_no_deadline(
        only(None, BAD, GOOD), lambda cpus: tails_us.get(cpus, 2000.0), seed
    )

    assert (machine.search().outcome, machine.in_force) == (Outcome.MET, (1, 0))


@pytest.mark.parametrize(("audio_us", "kept"), [(100.0, (1, 0)), (2000.0, None)])
def test_a_tail_is_not_lowered_at_the_cost_of_a_critical_task_without_a_deadline(audio_us, kept):
    behave = only((1, 0), slower(GOOD, 0.5), GOOD)
    machine = with_a_task_that_has_no_deadline(behave, lambda cpus: audio_us if cpus else 100.0, 0)

    assert (machine.search(improve=True).outcome, machine.in_force) == (Outcome.MET, kept)
