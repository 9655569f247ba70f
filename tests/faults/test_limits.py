"""The limits on harm hold outside a search's windows too. Time is simulated."""

from concurrent.futures import Future
from dataclasses import replace

from rtaffinity.config.values import Command, Mode, SystemTest, Trials
from rtaffinity.tuning.plant import Cause, Upset
from rtaffinity.tuning.result import Outcome
from tests.daemon.simulated import SimulatedSite
from tests.latency.results import parse_result
from tests.tuning.simulated import BAD, GOOD, Advisor, Behaviour, SimulatedPlant


class Stuck(Advisor):
    """It names one candidate, and then never answers."""

    def ask(self):
        return Future() if self._plant.told else super().ask()


def stuck_after_one_trial(lingering, **limits):
    plant = SimulatedPlant(lambda cpus: lingering if cpus and plant.told else BAD, **limits)
    plant.advisor = lambda scenario: Stuck(plant, scenario)
    return plant


def test_the_ceiling_undoes_a_trial_that_waits_for_the_next():
    plant, spikes = stuck_after_one_trial(Behaviour(1, miss_us=5000), ceiling_us=1000), []

    def watch():
        spikes.append(bool(plant.trial and plant.told))
        if plant.now_s > 10:
            plant.upsets.append(Upset(Cause.HOST, "enough"))

    plant.search(each_tick=watch)

    assert sum(spikes) == 1


def test_misses_of_a_trial_that_waits_for_the_next_count_against_the_budget():
    plant = stuck_after_one_trial(Behaviour(1), miss_budget=400)

    assert plant.search().upset.cause is Cause.BUDGET
    assert plant.in_force is None and plant.progress.misses <= 500


def test_a_system_test_that_ends_within_a_tick_is_heard():
    plant, results = SimulatedPlant(lambda _: Behaviour(rate_hz=0)), []
    plant.job = replace(plant.job, tested={"control": SystemTest(Command(("cat", "samples")))})
    plant.start_window = lambda _: results.append({"control": parse_result("50\n" * 5000)})
    tick = plant.tick
    plant.tick = lambda: replace(tick(), batches=results.pop() if results else {})

    assert plant.search().outcome is Outcome.MET


def test_a_stored_placement_that_spends_the_budget_is_tried_once():
    site = SimulatedSite(lambda cpus: GOOD if cpus == (1, 0) else BAD)
    site.live(60)
    site.job = replace(site.job, limits=Trials(miss_budget=5))
    site.behave, site.held, site.accepted, site.path = lambda _: BAD, None, None, []
    site.restart(Mode.ENFORCE)

    site.live(60)

    assert [cpus for _, cpus in site.path] == [(1, 0), None]
