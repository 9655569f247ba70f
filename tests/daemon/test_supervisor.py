from dataclasses import replace
from itertools import pairwise

import pytest
from rtaffinityd.activity import State

from rtaffinity.config.values import Mode
from rtaffinity.errors import Error
from rtaffinity.tuning.plant import Cause, Upset
from tests.daemon.simulated import SimulatedSite
from tests.tuning.simulated import BAD, GOOD, Behaviour, only, slower

LIGHT, HEAVY = 1000, 8000
BEST = {LIGHT: (0, 1), HEAVY: (1, 0)}


def two_loads(seed=0, bad=BAD, **options):
    site = SimulatedSite(lambda cpus: GOOD if cpus == BEST[site.packets_per_s] else bad, seed=seed, **options)
    return site


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("miss_rate", [1, 0.5, 0.03])
def test_a_new_load_is_searched_and_a_known_one_is_recalled_within_5_s(seed, miss_rate):
    site = two_loads(seed, Behaviour(miss_rate))
    site.live(60)
    assert (site.in_force, site.state) == (BEST[LIGHT], State.HOLDING)

    site.packets_per_s = HEAVY
    assert site.live(60, until=lambda: site.in_force == BEST[HEAVY]) < 20
    site.live(60)
    assert site.searches == 2

    trials = site.supervisor.trials
    for load in (LIGHT, HEAVY, LIGHT):
        site.packets_per_s = load
        assert site.live(60, until=lambda load=load: site.in_force == BEST[load]) < 5
        site.live(30)
        assert site.held.assignment["control"] == BEST[load][0]
    assert (site.searches, site.supervisor.trials, len(site.events("switch"))) == (2, trials, 3)


@pytest.mark.parametrize(("seed", "miss_rate", "burst"), [(0, 8e-4, 1), (1, 5e-4, 10), (2, 5e-4, 100)])
def test_a_steady_noisy_load_that_meets_its_deadline_starts_no_search_in_a_day(seed, miss_rate, burst):
    site = SimulatedSite(lambda _: Behaviour(miss_rate, burst), seed=seed, tick_s=1)

    site.live(24 * 3600)

    assert site.misses > 0.8 * miss_rate * 86_400_000
    assert (site.events("search"), site.path) == ([], [])


@pytest.mark.parametrize(
    ("miss_rate", "burst", "within_s"), [(1, 1, 2), (0.05, 1, 2), (0.01, 3, 45), (3e-3, 10, 600)]
)
def test_misses_with_no_visible_change_of_load_start_a_search(miss_rate, burst, within_s):
    site = SimulatedSite(lambda _: GOOD)
    site.live(100)

    site.behave = only((1, 1), GOOD, Behaviour(miss_rate, burst))

    assert site.live(900, until=lambda: site.state is not State.HOLDING) < within_s
    site.live(900, until=lambda: site.held)
    assert site.in_force == (1, 1)


def test_one_stall_starts_no_search():
    site = SimulatedSite(lambda _: Behaviour(1.0) if 50 < site.now_s < 50.5 else Behaviour(2e-4))

    site.live(200)

    assert site.misses > 400
    assert site.events("search") == []


def test_where_nothing_meets_the_deadline_the_best_is_held_and_searches_thin_out():
    site = SimulatedSite(only((0, 1), replace(BAD, miss_us=300)), tick_s=0.5)

    site.live(3 * 3600)

    waits_s = [result.numbers["backoff_s"] for result in site.events("result")]
    assert (site.in_force, site.held.met, site.state) == ((0, 1), False, State.BACKOFF)
    assert waits_s[0] >= 300
    assert all(later == 2 * earlier for earlier, later in pairwise(waits_s))
    assert len(waits_s) == site.searches <= 6

    site.packets_per_s = HEAVY
    assert site.live(60, until=lambda: site.state is State.SEARCHING) < 10


def test_a_cycle_of_hopeless_loads_does_not_thrash():
    site = SimulatedSite(lambda _: BAD, tick_s=0.5)

    for load in [LIGHT, HEAVY] * 30:
        site.packets_per_s = load
        site.live(60)

    assert site.searches <= 10


def test_a_restart_keeps_the_placement_and_starts_no_search():
    site = two_loads()
    site.live(60)
    moves = site.moves

    site.restart()
    site.live(600)

    assert (site.moves, site.searches) == (moves, 1)


def test_observe_moves_nothing():
    site = two_loads(mode=Mode.OBSERVE)

    site.live(120)

    assert (site.path, site.supervisor.vigil.recent()["control"].verdict) == ([], "unmet")


def test_enforce_applies_what_is_stored_and_never_searches():
    site = two_loads()
    site.live(60)
    site.held = site.accepted = None

    site.restart(Mode.ENFORCE)
    site.live(10)
    assert site.in_force == BEST[LIGHT]

    site.packets_per_s = HEAVY
    site.live(600)
    assert (site.in_force, site.searches, site.state) == (BEST[LIGHT], 1, State.BACKOFF)


@pytest.mark.parametrize("gate", ["forbidden", "pause"])
def test_the_gates_cover_a_switch_to_a_stored_policy(gate):
    site = two_loads()
    for load in (HEAVY, LIGHT):
        site.packets_per_s = load
        site.live(90)
    setattr(site, gate, "the arm is enabled")

    site.packets_per_s = HEAVY
    site.live(120)
    assert site.in_force == BEST[LIGHT]

    setattr(site, gate, None)
    site.live(120)
    assert (site.in_force, site.searches, site.miss) == (BEST[HEAVY], 2, None)


def test_a_miss_while_forbidden_is_made_up_for_and_unverified_until_that_load_returns():
    def behave(cpus):
        return GOOD if cpus == (1, 0) else slower(GOOD, 1.6) if site.packets_per_s == LIGHT else BAD

    site = SimulatedSite(behave)
    site.live(30)
    site.forbidden, site.packets_per_s = "the arm is enabled", HEAVY
    site.live(60)
    site.packets_per_s = LIGHT
    site.live(60)
    assert (site.path, site.state, len(site.events("forbidden"))) == ([], State.FORBIDDEN, 1)

    site.forbidden = None
    site.live(600)
    assert (site.in_force, site.miss) == ((1, 0), None)
    assert site.held.unverified

    site.forbidden, site.packets_per_s = "the arm is enabled", HEAVY
    assert 20 < site.live(60, until=lambda: not site.held.unverified) < 30


def test_a_miss_whose_load_cannot_be_seen_is_verified_only_behind_a_closed_gate():
    def behave(cpus):
        return GOOD if cpus == (1, 0) else BAD if site.forbidden else slower(GOOD, 1.6)

    site = SimulatedSite(behave)
    site.forbidden = "the spindle turns"
    site.live(30)
    site.forbidden = None
    site.live(600)
    assert site.held.unverified

    site.forbidden = "the spindle turns"
    site.live(40)
    assert not site.held.unverified


def test_a_pause_undoes_the_trial_in_force():
    site = two_loads()
    site.live(60, until=lambda: site.trial)

    site.pause = "maintenance"
    site.supervisor.interrupt()
    site.live(600)

    assert (site.in_force, site.moves, site.state) == (None, 2, State.PAUSED)


def test_a_rival_in_a_trial_is_not_raced():
    site = two_loads()

    for _ in range(2000):
        site.live(0.05)
        if site.trial:
            site.upsets.append(Upset(Cause.RIVAL, "someone else changed it"))

    assert site.moves == 2


def test_a_search_that_fails_to_run_is_undone_and_tried_again_soon():
    site = two_loads()
    working = site.advisor

    def broken(scenario):
        site.advisor = working
        raise Error("the search's child process died")

    site.advisor = broken
    site.live(60)

    assert (len(site.events("error")), site.in_force) == (1, BEST[LIGHT])


def test_retune_changes_nothing_that_holds_unless_asked_to_improve():
    site = SimulatedSite(only((1, 1), GOOD, slower(GOOD, 1.8)))

    site.supervisor.retune(improve=False)
    site.live(120)
    assert (site.path, len(site.events("result"))) == ([], 1)

    site.supervisor.retune(improve=True)
    site.live(200)
    assert site.in_force == (1, 1)
