from dataclasses import replace

import numpy as np
import pytest

from rtaffinity.load import Usage
from rtaffinity.model.batch import Batch
from rtaffinity.model.goal import Goal
from rtaffinity.model.problem import Role, Task
from rtaffinity.tuning.persist import persist
from rtaffinity.tuning.plant import Cause, Upset
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.result import Outcome
from rtaffinity.tuning.window import Ending
from tests.tuning.simulated import BAD, GOOD, Behaviour, SimulatedPlant, only, slower


def accepted_seeds(miss_rate, burst, runs):
    """One candidate, with its retry, against a baseline that misses."""
    behave = only((0, 0), Behaviour(miss_rate, burst))
    plants = (SimulatedPlant(behave, seed, cpus=1, tick_s=0.25) for seed in range(runs))
    return [plant.seed for plant in plants if plant.search().outcome is Outcome.MET]


@pytest.mark.parametrize("burst", [1, 3, 10])
def test_twice_the_allowed_misses_is_accepted_in_at_most_one_run_of_twenty(burst):
    assert len(seeds := accepted_seeds(2e-3, burst, 400)) <= 20, seeds


@pytest.mark.parametrize("burst", [1, 3, 10])
def test_a_tenth_of_the_allowed_misses_is_accepted_in_nine_runs_of_ten(burst):
    assert len(accepted_seeds(1e-4, burst, 100)) >= 90


@pytest.mark.parametrize("seed", range(8))
def test_the_one_good_placement_is_found_and_confirmed_within_45_s(seed):
    plant = SimulatedPlant(only((1, 0)), seed)

    result = plant.search()

    assert (result.outcome, result.winner.ending, plant.in_force) == (Outcome.MET, Ending.CONFIRMED, (1, 0))
    assert 23 < plant.now_s < 45
    assert result.baseline.percentiles_us == {"control": 600}
    assert all(trial.cut_short for trial in plant.told[:-1])


def test_a_placement_in_force_that_meets_the_deadline_is_left_alone():
    plant = SimulatedPlant(lambda _: Behaviour(2e-4))

    assert plant.search().outcome is Outcome.MET
    assert plant.path == []


@pytest.mark.parametrize("seed", range(4))
def test_pins_that_miss_are_evidence_and_get_no_trial(seed):
    plant, pins = SimulatedPlant(only((1, 0)), seed), {"control": 1, "bulk": 1}
    plant.own_pins = lambda: pins

    result = plant.search()

    assert (result.outcome, plant.in_force) == (Outcome.MET, (1, 0))
    assert (1, 1) not in [cpus for _, cpus in plant.path]
    first = result.experience.trials[0]
    assert (first.assignment, first.latency_us) == (pins, {"control": 600})


def test_where_none_meets_the_deadline_the_best_is_held():
    plant = SimulatedPlant(only((0, 1), replace(BAD, miss_us=300)))

    result = plant.search()

    assert (result.outcome, plant.in_force) == (Outcome.UNMET, (0, 1))
    assert result.winner.percentiles_us == {"control": 300}
    assert not plant.stored[0].met


def test_the_budget_bounds_the_trials():
    plant = SimulatedPlant(lambda _: BAD, cpus=8, budget=5)

    assert plant.search().outcome is Outcome.UNMET
    assert (plant.progress.trials, plant.in_force) == (5, None)


def test_a_maximum_fails_a_placement_whose_percentile_holds():
    spiky = Behaviour(3e-4, miss_us=5000)
    plant = SimulatedPlant(only((1, 1), GOOD, spiky), max_us=1000)

    assert (plant.search().outcome, plant.in_force) == (Outcome.MET, (1, 1))
    assert all(trial.cut_short for trial in plant.told[:-1])


@pytest.mark.parametrize("rate_hz", [0, 20])
def test_too_few_samples_are_unknown_and_move_nothing(rate_hz):
    plant = SimulatedPlant(lambda _: Behaviour(rate_hz=rate_hz))

    result = plant.search()

    assert (result.outcome, plant.path) == (Outcome.UNKNOWN, [])
    assert result.baseline.percentiles_us == {"control": None}
    assert plant.now_s < 12


def test_a_task_that_is_slow_because_it_is_stuck_is_still_rescued():
    plant = SimulatedPlant(only((1, 0), GOOD, replace(BAD, rate_hz=20)))

    assert (plant.run(persist(plant, plant.job, Progress())).outcome, plant.in_force) == (Outcome.MET, (1, 0))


@pytest.mark.parametrize(
    ("harm", "limits", "within_s"),
    [
        (Behaviour(rate_hz=0), {}, 0.8),
        (Behaviour(bulk=Usage(0.3, 0.7, 0.0)), {}, 2.1),
        (Behaviour(usual_us=5000), {"ceiling_us": 1000}, 0.21),
    ],
)
def test_a_harmful_trial_is_undone_at_once_and_never_kept(harm, limits, within_s):
    plant = SimulatedPlant(lambda cpus: harm if cpus else BAD, cpus=1, **limits)

    result = plant.search()

    (start_s, _), (end_s, back) = plant.path
    assert (result.outcome, back, plant.told[0].starved) == (Outcome.UNMET, None, True)
    assert end_s - start_s <= within_s


def test_the_miss_budget_ends_the_search():
    plant = SimulatedPlant(lambda _: BAD, cpus=8, miss_budget=500)

    result = plant.search()

    assert (result.upset.cause, plant.in_force) == (Cause.BUDGET, None)
    assert 500 < plant.progress.misses < 600


def test_a_closed_gate_allows_no_move():
    plant = SimulatedPlant(only((1, 0)))
    plant.forbidden = "the arm is enabled"

    result = plant.search()

    assert (result.outcome, result.reason, plant.path) == (Outcome.UNMET, "the arm is enabled", [])


@pytest.mark.parametrize("cause", [Cause.HOST, Cause.TASKS, Cause.RIVAL, Cause.LOAD])
def test_an_upset_discards_only_the_trial_in_force(cause):
    plant, progress = SimulatedPlant(only((1, 0)), seed=1), Progress()
    for _ in range(100):
        plant.tick()  # The detector needs to know the load before it changes.

    def upset_the_winner():
        if plant.in_force == (1, 0) and cause is Cause.LOAD:
            plant.packets_per_s = 10_000
        elif plant.in_force == (1, 0):
            plant.upsets.append(Upset(cause, "something happened"))

    assert plant.search(progress, upset_the_winner).upset.cause is cause
    assert plant.in_force is None
    plant.packets_per_s, tried, plant.path = 1000, {cpus for _, cpus in plant.path} - {(1, 0), None}, []

    assert plant.search(progress).outcome is Outcome.MET
    assert tried
    assert tried.isdisjoint(cpus for _, cpus in plant.path)


def test_lost_samples_are_never_met():
    plant, progress = SimulatedPlant(only((0, 0), Behaviour(lost=1)), cpus=1), Progress()

    assert plant.search(progress).upset.cause is Cause.LOST
    assert (plant.search(progress).outcome, plant.in_force) == (Outcome.UNMET, None)


@pytest.mark.parametrize("seed", range(5))
def test_with_no_deadline_the_figures_come_from_windows_that_did_not_pick_the_winner(seed):
    plant = SimulatedPlant(only((1, 1), GOOD, slower(GOOD, 2)), seed, deadline_us=None)

    result = plant.search()

    assert (result.outcome, plant.in_force) == (Outcome.BEST, (1, 1))
    assert [cpus for _, cpus in plant.path[-6:]] == [None, (1, 1)] * 3
    assert result.winner.tallies["control"].samples == result.baseline.tallies["control"].samples == 15_000
    assert plant.now_s < 70


@pytest.mark.parametrize("seed", range(5))
def test_with_no_gain_it_goes_back_and_says_so(seed):
    plant = SimulatedPlant(lambda _: GOOD, seed, deadline_us=None)

    result = plant.search()

    assert (result.outcome, plant.in_force) == (Outcome.BEST, None)
    assert result.reason.startswith("no gain")


def test_improve_lowers_a_tail_that_already_meets_its_deadline():
    plant = SimulatedPlant(only((0, 1), GOOD, slower(GOOD, 1.8)))

    result = plant.search(improve=True)

    assert (result.outcome, result.winner.ending, plant.in_force) == (Outcome.MET, Ending.CONFIRMED, (0, 1))


def test_the_placement_in_force_does_not_duel_with_itself():
    plant = SimulatedPlant(lambda _: GOOD, cpus=1, deadline_us=None)
    plant.accepted = plant.problem.placement({"control": 0, "bulk": 0})

    result = plant.search()

    assert (result.winner, plant.progress.trials, len(plant.told)) == (None, 1, 1)


@pytest.mark.parametrize("deadline_us", [200.0, None])
def test_assignments_that_give_a_wide_task_the_same_cpus_get_one_trial(deadline_us):
    plant = SimulatedPlant(lambda _: BAD, deadline_us=deadline_us)
    control, bulk = plant.problem.tasks
    plant.problem = replace(plant.problem, tasks=(control, replace(bulk, width=2)))

    plant.search()

    assert plant.progress.trials == 2
    assert len({tuple(trial.assignment.values()) for trial in plant.told}) == 4


def test_a_screened_placement_is_not_said_to_pass_or_miss_and_may_trail_the_baseline():
    plant = SimulatedPlant(lambda cpus: slower(GOOD, 3) if cpus else GOOD, deadline_us=None)

    plant.search()

    trials = [decision for decision in plant.decisions if decision.event == "trial"]
    assert {(trial.reason.split(":")[0], trial.numbers["best"]) for trial in trials} == {
        ("clearly worse", None)
    }


def with_a_task_that_has_no_deadline(behave, tail_us, seed):
    plant = SimulatedPlant(behave, seed)
    plant.job = replace(plant.job, goals={**plant.job.goals, "audio": Goal()})
    plant.problem = replace(
        plant.problem, tasks=(*plant.problem.tasks, Task("audio", Role.CRITICAL, cpus={0}))
    )
    plant.present = lambda: frozenset({"control", "bulk", "audio"})
    plain_tick = plant.tick

    def tick():
        plain = plain_tick()
        return replace(
            plain, batches={**plain.batches, "audio": Batch(np.full(100, tail_us(plant.in_force)))}
        )

    plant.tick = tick
    return plant


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("least_us", [100.0, 500.0])
def test_a_deadline_is_met_at_the_least_cost_to_a_critical_task_without_one(seed, least_us):
    tails_us = {None: 100.0, (1, 0): least_us}
    plant = with_a_task_that_has_no_deadline(
        only(None, BAD, GOOD), lambda cpus: tails_us.get(cpus, 2000.0), seed
    )

    assert (plant.search().outcome, plant.in_force) == (Outcome.MET, (1, 0))


@pytest.mark.parametrize(("audio_us", "kept"), [(100.0, (1, 0)), (2000.0, None)])
def test_a_tail_is_not_lowered_at_the_cost_of_a_critical_task_without_a_deadline(audio_us, kept):
    behave = only((1, 0), slower(GOOD, 0.5), GOOD)
    plant = with_a_task_that_has_no_deadline(behave, lambda cpus: audio_us if cpus else 100.0, 0)

    assert (plant.search(improve=True).outcome, plant.in_force) == (Outcome.MET, kept)
