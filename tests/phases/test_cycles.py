"""The real supervisor on a simulated node with phases."""

from bisect import bisect

import numpy as np
import pytest

from rtaffinity.config.values import Mode
from rtaffinity.tuning.plant import Cause, Upset
from tests.phases.cycles import BEST, FLOOD, HEAVY, LIGHT, CyclingSite
from tests.tuning.simulated import BAD, GOOD, Behaviour

CYCLE = [12.3, 11.6]
LEARNT = 16


def learnt(then=CYCLE * 4):
    """The heavy phase is much the worse to be caught in."""
    site = CyclingSite([*CYCLE * (LEARNT // 2), *then], window_s=4)
    site.behave = lambda cpus: (
        GOOD if cpus == BEST[site.load] else BAD if site.load == HEAVY else Behaviour(0.03)
    )
    site.live(site.ends_s[LEARNT - 1] + 6)
    assert (site.in_force, site.state) == (BEST[LIGHT], "holding")
    return site


@pytest.mark.parametrize(
    ("lengths_s", "options"),
    [
        (CYCLE * 13, {}),
        (CYCLE * 13, {"bad": Behaviour(0.03)}),
        ([20.3, 15.6, 12] * 9, {"loads": (LIGHT, HEAVY, FLOOD)}),
        (np.random.default_rng(0).normal(16, 0.4, 26), {}),
    ],
)
def test_a_learnt_cycle_misses_five_times_less_and_spares_the_flash(lengths_s, options):
    foreseeing, reacting = (CyclingSite(lengths_s, foresees=f, window_s=4, **options) for f in (True, False))
    for site in (foreseeing, reacting):
        site.until_phase(16)
    writes = foreseeing.flash_writes

    assert 5 * foreseeing.until_phase(24)[0] < reacting.until_phase(24)[0]
    assert foreseeing.flash_writes == writes


@pytest.mark.parametrize("seed", range(3))
def test_random_phases_cost_no_more_misses_or_moves(seed):
    lengths_s = np.random.default_rng(seed).uniform(10, 30, 21)
    (misses, moves), (blind_misses, blind_moves) = (
        CyclingSite(lengths_s, foresees=foresees, window_s=4).until_phase(20) for foresees in (True, False)
    )
    assert misses <= blind_misses
    assert moves <= blind_moves


def test_a_winner_is_confirmed_over_repeats_of_a_short_phase_and_no_trial_outlasts_one():
    site = CyclingSite(CYCLE * 20)
    site.until_phase(9)
    while site.now_s < site.ends_s[24]:
        site.live(0.05)
        next_end_s = site.ends_s[bisect(site.ends_s, site.now_s)]
        assert not (site.supervisor.progress.trying and site.trial) or next_end_s - site.now_s > 0.1

    winners = [entry for entry in site.events("trial") if entry.numbers["ending"] == "confirmed"]
    assert {tuple(entry.numbers["assignment"].values()) for entry in winners} == {BEST[LIGHT], BEST[HEAVY]}
    assert all(entry.numbers["samples"]["control"] >= 20_000 for entry in winners)
    assert site.until_phase(31)[0] < 1500


def test_an_operators_request_for_a_lower_tail_is_served_across_repeats():
    site = CyclingSite(CYCLE * 20)
    site.behave = lambda cpus: Behaviour(usual_us=50 if cpus == (1, 1) else 120)
    site.until_phase(LEARNT)

    site.supervisor.retune(improve=True)
    site.live(400, until=lambda: not site.supervisor.is_retuning)

    assert (site.in_force, len(site.events("result")), site.searches) == ((1, 1), 1, 1)


@pytest.mark.parametrize("end", ["pause", "host"])
def test_a_waiting_search_ends_with_a_pause_or_a_change_of_the_host(end):
    site = CyclingSite(CYCLE * 20)
    site.live(400, until=lambda: "returns" in site.supervisor.state[1])
    assert site.supervisor.state[0] == "searching"
    assert not site.trial

    if end == "pause":
        site.supervisor.interrupt()
    else:
        site.upsets.append(Upset(Cause.HOST, "interrupts moved"))
        site.live(0.05)

    assert "returns" not in site.supervisor.state[1]


@pytest.mark.parametrize("elsewhere", [BAD, GOOD])
def test_a_switch_is_undone_if_its_phase_does_not_come(elsewhere):
    site = learnt(then=[300, 10])
    behave, moves = site.behave, site.moves
    site.behave = lambda cpus: elsewhere if cpus == BEST[HEAVY] else behave(cpus)

    misses = site.misses
    site.live(60)

    assert (site.in_force, site.held.assignment["control"]) == (BEST[LIGHT], BEST[LIGHT][0])
    assert (site.moves - moves, site.trial) == (2, None)
    assert site.misses - misses < 400


def test_the_switch_comes_just_before_the_worse_phase():
    site = learnt()
    site.live(20, until=lambda: site.in_force == BEST[HEAVY])
    assert 0 <= site.ends_s[LEARNT] - site.now_s + 1e-6 < 1


def test_an_upset_during_a_glance_is_survived():
    site = learnt(then=[30, 60])
    site.live(60, until=lambda: site.now_s > site.ends_s[LEARNT] and site.trial)
    site.upsets.append(Upset(Cause.HOST, "interrupts moved"))
    site.live(20)
    assert site.held.assignment["control"] == BEST[HEAVY][0]


def test_a_search_that_a_change_of_load_spoilt_is_not_backed_off_from():
    site = CyclingSite([300], loads=(LIGHT,), window_s=4)
    site.live(20)
    site.behave = lambda cpus: GOOD if cpus == BEST[HEAVY] and site.load == LIGHT else BAD
    site.live(60, until=lambda: site.in_force == BEST[HEAVY])
    site.ends_s, site.loads = [site.now_s + 0.5, site.now_s + 20, 1000], [LIGHT, HEAVY, LIGHT, LIGHT]

    site.live(45)

    assert site.events("result")[1].numbers["outcome"] == "unmet"
    assert (site.in_force, site.held.met) == (BEST[HEAVY], True)


def test_a_late_phase_is_still_met_at_its_first_misses():
    site = learnt(then=[CYCLE[0] + 1.5, 12, 12])
    assert site.until_phase(LEARNT + 1)[0] < 500
    assert site.in_force == BEST[HEAVY]


@pytest.mark.parametrize("gate", ["forbidden", "pause", "rival"])
def test_no_switch_passes_a_gate(gate):
    site = learnt()
    setattr(site, gate, "the arm is enabled")
    assert site.until_phase(LEARNT + 4)[1] == 0


def test_enforce_foresees_and_observe_only_predicts():
    site = learnt(then=CYCLE * 8)
    site.restart(Mode.ENFORCE)
    site.until_phase(LEARNT + 4)
    assert site.until_phase(LEARNT + 8)[0] < 1000

    site.restart(Mode.OBSERVE)
    assert site.until_phase(LEARNT + 12)[1] == 0
    assert site.phases.outlook


def test_a_placement_that_holds_in_every_phase_stays():
    site = learnt(then=CYCLE * 8)
    site.behave = lambda _: GOOD
    site.restart()
    assert site.until_phase(LEARNT + 10) == (0, 0)
