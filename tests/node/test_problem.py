"""From real threads, through their measurement, to the placements that a search may try."""

import os
import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest

from rtaffinity.config.values import Config, Match, TaskConfig
from rtaffinity.linux.follower import Follower
from rtaffinity.linux.survey import SurveyedThread
from rtaffinity.linux.watcher import read_host
from rtaffinity.model.load import Usage
from rtaffinity.model.members import Members, Thread
from rtaffinity.model.problem import Interrupts, Role
from rtaffinity.model.space import Space
from rtaffinity.node.problem import NoSafePlacement, loaded_problem
from tests.host.trees import Machine
from tests.tasks.conftest import puppet  # noqa: F401

CONTROL, BULK = TaskConfig("control", Match(), Role.CRITICAL), TaskConfig("bulk", Match())
TIDS = iter(range(2**22, 2**23))


def thread(name, priority, running, wakeups_per_s, cpus=(0, 1), unmovable=None):
    one = Thread(next(TIDS), 0, 1, name, os.SCHED_FIFO * bool(priority), priority)
    burst_s, polls = running / (wakeups_per_s or 0.5), bool(running and not wakeups_per_s)
    return SurveyedThread(one, frozenset(cpus), running, wakeups_per_s, unmovable, burst_s, polls)


def loop(priority=80, cpus=(0, 1), hz=250):
    return thread("loop", priority, 0.02, hz, cpus)


def poller(priority=90, cpus=(0, 1)):
    return thread("poller", priority, 0.95, 0, cpus)


@pytest.fixture
def placements(tmp_path):
    def placements(tasks, others=(), usage=None, cpus=2, started_on=None):
        """The sets of CPUs that may be tried, given each task's threads and those of no task."""
        online = frozenset(range(cpus))
        view = SimpleNamespace(
            config=Config(tuple(tasks)),
            host=read_host(Machine(tmp_path / str(next(TIDS)), cpus=cpus).save()),
            members={task.name: Members(frozenset(t.thread for t in own)) for task, own in tasks.items()},
            wiring=SimpleNamespace(interrupts=Interrupts(), own_interrupts={}),
            follower=SimpleNamespace(real_time_threads=lambda: [*others, *chain(*tasks.values())]),
        )
        inspector = SimpleNamespace(
            allowed=lambda _: online,
            original_cpus=lambda _: started_on or online,
            at_one_moment=nullcontext,
            left_alone_by_shield=lambda _: set(),
        )
        space = Space(problem := loaded_problem(view, inspector, usage or {}))
        sets = (problem.placement(space.assignment(row)).values() for row in space)
        return {" ".join("".join(map(str, sorted(cpus))) for cpus in each) for each in sets}

    return placements


def test_a_loop_is_kept_from_under_a_poller_but_not_from_above_one(placements):
    assert placements({CONTROL: [loop()]}, [poller(cpus=[1])]) == {"0"}
    assert placements({CONTROL: [loop()]}, [poller(70, cpus=[1])]) == {"0", "1"}
    assert placements({CONTROL: [loop()], BULK: [poller()]}) == {"0 1", "1 0"}


def test_a_slow_loop_bears_longer_bursts(placements):
    bursts = thread("camera", 90, 0.08, 1, [1])
    assert placements({CONTROL: [loop(hz=250)]}, [bursts]) == {"0"}
    assert placements({CONTROL: [loop(hz=50)]}, [bursts]) == {"0", "1"}


def test_a_loop_keeps_a_second_cpu_to_escape_an_unpinned_poller(placements):
    assert placements({CONTROL: [loop()]}, [poller()]) == {"01"}


def test_a_poller_shares_its_cpu_with_its_own_threads_only_if_they_are_idle(placements):
    assert placements({CONTROL: [poller(), thread("main", 0, 0, 0)]}) == {"0", "1"}
    assert placements({CONTROL: [poller(), thread("log", 0, 0.01, 10)]}) == {"01"}


def test_what_starves_wherever_we_put_things_rules_nothing_out(placements):
    pinned = replace(CONTROL, cpus=frozenset({1}))
    assert placements({pinned: [poller(cpus=[1]), loop(cpus=[1])]}) == {"1"}
    assert placements({CONTROL: [loop()]}, [poller(cpus=[1]), loop(cpus=[1])]) == {"0"}


def test_a_poller_spares_pinned_threads_of_no_task_but_need_not_spare_the_kernels_own(placements):
    kernels = [thread(f"ktimers/{cpu}", 1, 0.01, 250, [cpu], "per-CPU") for cpu in range(3)]
    others = [*kernels, loop(cpus=[0]), thread("irq/30-eth0", 50, 0.01, 1000, [1], "per-CPU")]
    assert placements({BULK: [poller(cpus=range(3))]}, others, cpus=3) == {"2"}


def test_with_no_safe_placement_the_error_says_who_would_starve_whom(placements):
    with pytest.raises(NoSafePlacement, match=r"poller \(priority 90, process 1\) would starve thread loop"):
        placements({replace(CONTROL, cpus=frozenset({1})): [loop()]}, [poller(cpus=[1])])
    with pytest.raises(NoSafePlacement, match="would starve rtaffinity itself on CPU 0-1"):
        placements({CONTROL: [loop(99)]}, [poller(cpus=[0]), poller(cpus=[1])])


@pytest.mark.parametrize(
    ("task", "shares", "started_on", "width"),
    [
        (CONTROL, [0.3, 0.1, 0.1], range(8), 2),
        (CONTROL, [0.26, 0.26, 0.26], range(8), 3),
        (CONTROL, [0.3, 0.03, 0.02], range(8), 1),
        (CONTROL, [0.3, 0.2, 0.2], [0, 1], 1),
        (CONTROL, [0.4], range(8), 1),
        (CONTROL, [0.3, 0.2, 0.2], [7], 1),
        (BULK, [0.3, 0.2, 0.2], range(8), 1),
    ],
)
def test_busy_real_time_threads_that_ran_side_by_side_still_may(placements, task, shares, started_on, width):
    threads = [thread("stage", 50, share, 1000, started_on) for share in shares]
    assert set(map(len, placements({task: threads}, cpus=8, started_on=started_on))) == {width}


def test_a_slowdown_lets_a_job_of_two_cpus_have_one_or_share_one(placements):
    hogs = [thread("hog", 0, 1.0, 0) for _ in range(2)]
    usage = {"control": Usage(0.02), "bulk": Usage(1.98, 0.02, cpu_bound=2)}
    assert placements({CONTROL: [loop()], BULK: hogs}, usage=usage) == {"0 01", "1 01"}
    assert "0 1" in placements({CONTROL: [loop()], replace(BULK, slowdown=0.5): hogs}, usage=usage)

    usage = {"control": Usage(0.4), "bulk": Usage(1.0, cpu_bound=1)}
    assert "0 0" not in placements({CONTROL: [loop()], BULK: hogs[:1]}, usage=usage)
    assert "0 0" in placements({CONTROL: [loop()], replace(BULK, slowdown=0.5): hogs[:1]}, usage=usage)


def test_a_real_thread_is_measured_by_its_bursts_and_when_it_starts_to_poll(monkeypatch, puppet):  # noqa: F811
    # A true real-time poller would narrow the placements of every test that runs beside this one.
    monkeypatch.setattr("rtaffinity.linux.survey.REAL_TIME_POLICIES", {os.SCHED_BATCH})
    process = puppet()
    follower = Follower([TaskConfig("a", Match(pid=process.pid))])
    tid = process("spawn('bursts', 0.02, 0.1)")
    os.sched_setscheduler(tid, os.SCHED_BATCH, os.sched_param(0))
    os.sched_setscheduler(process.pid, os.SCHED_BATCH, os.sched_param(0))
    follower.refresh()
    time.sleep(0.7)
    (bursts,) = (one for one in follower.real_time_threads() if one.thread.tid == tid)
    assert (bursts.burst_s, bursts.polls) == (pytest.approx(0.02, rel=0.6), False)

    process(f"end({tid})")
    process.send("burn(5)")
    time.sleep(0.02)
    (main,) = (one for one in follower.real_time_threads() if one.thread.tid == process.pid)
    assert main.polls
