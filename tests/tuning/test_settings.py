"""When a search tries the shield and the idle latency, on a simulated machine."""

from dataclasses import replace

import pytest

from rtaffinity.model.causes import Cause, CauseKind, Findings
from rtaffinity.model.settings import IDLE_LATENCY, SHIELD, Consent
from rtaffinity.model.starvation import ThreadLoad
from rtaffinity.tuning.recall import recall
from rtaffinity.tuning.result import Outcome
from tests.tuning.simulated import BAD, GOOD, Behaviour, SimulatedMachine

ON = {SHIELD: True}
OPTIONAL = Consent({}, {SHIELD: True, IDLE_LATENCY: 10})


def machine_with(consent, behave, **options):
    """`behave` takes the CPUs of control and bulk, and the settings."""
    machine = SimulatedMachine(lambda cpus: behave(cpus, machine.settings) if cpus else BAD, **options)
    machine.job = replace(machine.job, consent=consent)
    return machine


def needing(*names):
    return lambda cpus, settings: GOOD if cpus[0] != cpus[1] and settings.keys() >= {*names} else BAD


def blame(machine, causes):
    tick = machine.tick
    machine.tick = lambda: replace(tick(), findings={"control": Findings(100, 50, 5, causes())})


def tried(machine):
    return [set(one.numbers["settings"]) for one in machine.events("trial")]


def test_a_dropped_trial_says_why_it_was_late():
    machine = SimulatedMachine(lambda _: BAD)
    blame(machine, lambda: (Cause(CauseKind.THREAD, "backup", excess_us=900, cpu=1),))
    machine.search()
    assert machine.events("trial")[0].reason.endswith(", mostly because backup ran on CPU 1")


@pytest.mark.parametrize("seed", range(5))
def test_jobs_on_every_cpu_are_met_by_the_second_trial(seed):
    machine = machine_with(OPTIONAL, needing(SHIELD), seed=seed, cpus=4)
    result = machine.search()
    assert (result.outcome, tried(machine), machine.accepted.settings) == (Outcome.MET, [set(), {SHIELD}], ON)
    (other,) = result.record.other_trials
    assert (other.number, other.settings, len(result.record.trials)) == (1, {}, 1)


@pytest.mark.parametrize(
    ("cause", "consent", "first_trials"),
    [
        (Cause(CauseKind.THREAD, "cron"), OPTIONAL, [{SHIELD}]),
        (Cause(CauseKind.SOFTIRQ, "NET_RX"), OPTIONAL, [{SHIELD}]),
        (Cause(CauseKind.IRQ, "eth0"), Consent({}, {SHIELD: "/plant"}), [set(), {SHIELD}]),
        (Cause(CauseKind.IDLE, "C6"), OPTIONAL, [{IDLE_LATENCY}]),
        (Cause(CauseKind.THREAD, "bulk", "bulk"), OPTIONAL, [set(), set(), set(), {SHIELD}]),
    ],
)
def test_the_causes_say_which_setting_comes_first(cause, consent, first_trials):
    machine = machine_with(consent, needing(*first_trials[-1]), cpus=4)
    blame(machine, lambda: (replace(cause, excess_us=500.0),))
    assert (machine.search().outcome, tried(machine)[: len(first_trials)]) == (Outcome.MET, first_trials)


@pytest.mark.parametrize("pins", [{}, {"control": 1, "bulk": 1}])
def test_time_that_nothing_explains_brings_no_shield_before_a_move_has_failed(pins):
    machine = machine_with(OPTIONAL, needing(), cpus=4)
    machine.pins = pins
    causes = Cause(CauseKind.THREAD, "bulk", "bulk", 600.0), Cause(CauseKind.UNKNOWN, excess_us=400.0)
    blame(machine, lambda: causes)
    assert (machine.search().outcome, tried(machine)) == (Outcome.MET, [set()])


def test_a_placement_that_does_without_it_has_none():
    machine = machine_with(OPTIONAL, needing())
    assert (machine.search().outcome, machine.accepted.settings) == (Outcome.MET, {})


def test_it_is_never_tried_without_consent_and_always_with_always():
    for consent, expected in ((Consent(), set()), (Consent(ON), {SHIELD})):
        machine = machine_with(consent, lambda *_: BAD)
        assert machine.search().outcome is Outcome.UNMET
        assert tried(machine) == [expected] * 4


@pytest.mark.parametrize("seed", range(3))
def test_the_search_goes_on_under_the_shield_and_asks_again_what_failed_without(seed):
    machine = machine_with(
        OPTIONAL, lambda cpus, settings: GOOD if cpus == (2, 0) and settings else BAD, seed=seed, cpus=3
    )
    assert (machine.search().outcome, machine.in_force) == (Outcome.MET, (2, 0))


def test_the_idle_latency_gets_its_turn_unless_it_is_futile():
    machine = machine_with(OPTIONAL, needing(IDLE_LATENCY))
    assert (machine.search().outcome, machine.accepted.settings[IDLE_LATENCY]) == (Outcome.MET, 10)
    machine = machine_with(OPTIONAL, needing(IDLE_LATENCY))
    machine.job = replace(machine.job, futile=frozenset({IDLE_LATENCY}))
    assert machine.search().outcome is Outcome.UNMET
    assert IDLE_LATENCY not in set().union(*tried(machine))


@pytest.mark.parametrize("under_shield", [Behaviour(is_starved=True), BAD])
def test_a_shield_that_spoils_every_placement_does_not_hide_the_one_that_holds_without(under_shield):
    def behave(cpus, settings):
        first.setdefault("cpus", cpus)
        return under_shield if settings else GOOD if cpus == first["cpus"][::-1] else BAD

    first = {}
    machine = machine_with(Consent({}, ON), behave)
    assert (machine.search().outcome, machine.accepted.settings) == (Outcome.MET, {})


@pytest.mark.parametrize("consent", [Consent({}, ON), Consent(ON)])
def test_it_is_not_tried_where_the_crowded_threads_would_starve(consent):
    machine, both = machine_with(consent, needing(SHIELD)), frozenset({0, 1})
    poller = ThreadLoad("thread poller", None, 50, burst_s=2.0, cpus=both)
    victim = ThreadLoad("rtaffinity itself", None, max_stall_s=1.0, cpus=both)
    machine.problem = replace(machine.problem, threads=(poller, victim))
    assert machine.search().outcome is Outcome.UNMET
    assert {SHIELD} not in tried(machine)
    assert "thread poller would starve rtaffinity itself" in machine.events("warning")[0].reason


def test_it_is_recalled_only_while_the_configuration_allows_it():
    machine = machine_with(OPTIONAL, needing(SHIELD))
    scenario, policies = machine.search().record.scenario, machine.runner.machine.policies
    assert recall(policies, scenario, OPTIONAL, by_rule=False).settings == ON
    for consent in (Consent(), Consent({}, {SHIELD: "/sys/fs/cgroup/plant"})):
        assert recall(policies, scenario, consent, by_rule=False) is None


def driver_on(cpu, priority=90):
    return ThreadLoad(
        f"thread driver{cpu}",
        None,
        priority,
        0.1,
        0.002,
        cpus=frozenset({cpu}),
        tid=100 + cpu,
        is_left_alone=True,
    )


@pytest.mark.parametrize(("others", "settings"), [((), set()), (("cron",), {SHIELD})])
@pytest.mark.parametrize("seed", range(4))
def test_a_pinned_loop_goes_at_once_where_no_pinned_thread_outranks_it(seed, others, settings):
    """The shield leaves such threads alone, so trying it with the loop where it is would waste a trial."""
    free = 1 + seed
    machine = machine_with(OPTIONAL, lambda cpus, _: GOOD if cpus[0] == free else BAD, seed=seed, cpus=8)
    loop = ThreadLoad("thread control", "control", 50, 0.01, 1e-5, 0.05, frozenset({0}))
    drivers = (driver_on(cpu, 10 if cpu == free else 90) for cpu in range(8))
    machine.problem = replace(machine.problem, threads=(loop, *drivers))
    machine.pins = {"control": 0, "bulk": 7}
    driver = Cause(CauseKind.THREAD, "driver0", excess_us=2000.0, cpu=0, tid=100, priority=90)
    causes = driver, *(replace(driver, culprit=name, tid=7) for name in others)
    blame(machine, lambda: causes)
    assert (machine.search().outcome, tried(machine)) == (Outcome.MET, [settings])


SLOW = Behaviour(miss_rate=0.05, miss_us=5000)
QUOTA = Cause(CauseKind.THROTTLED, "the quota of /plant", excess_us=4900.0, incidents=1)


def test_a_pinned_loop_under_a_quota_gets_no_trial_of_the_shield():
    machine = machine_with(OPTIONAL, lambda *_: SLOW, cpus=4)
    machine.pins = {"control": 1, "bulk": 0}
    blame(machine, lambda: (QUOTA,))
    assert "a CPU quota" in machine.search().reason and tried(machine) == []


@pytest.mark.parametrize(
    ("cause", "miss_us"), [(QUOTA, 5000), (Cause(CauseKind.OWN, excess_us=450.0, incidents=1), 550)]
)
def test_two_dropped_trials_that_show_what_no_placement_cures_end_the_search(cause, miss_us):
    machine = machine_with(Consent(), lambda *_: replace(SLOW, miss_us=miss_us), cpus=4)
    bulk = Cause(CauseKind.THREAD, "bulk", "bulk", 4900.0, 1, cpu=0)
    blame(machine, lambda: (cause if machine.in_force else bulk,))
    assert "no placement can cure that" in machine.search().reason
    assert len(tried(machine)) == 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("task", ["bulk", None])
def test_a_pinned_loop_stays_where_it_is_if_its_culprit_can_go(task, seed):
    machine = machine_with(OPTIONAL, needing() if task else needing(SHIELD), seed=seed, cpus=8)
    machine.pins = {"control": 5}
    blame(machine, lambda: (Cause(CauseKind.THREAD, "other", task, 2000.0, 1, cpu=5),))
    assert (machine.search().outcome, len(tried(machine)), machine.in_force[0]) == (Outcome.MET, 1, 5)
