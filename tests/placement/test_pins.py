"""A program's own pins must not fail because of our cpuset."""

import os

import pytest

from rtaffinity.errors import Error
from rtaffinity.placement import Placer
from rtaffinity.placement.kernel import online_cpus, read_cpus
from tests.placement.subjects import cpuset, mask, masks, on, state, until, whole

pytestmark = pytest.mark.usefixtures("cpusets_of_our_own")


@pytest.fixture
def held(hierarchy):
    return lambda subject: read_cpus(hierarchy.folder(cpuset(subject.pid)) / "cpuset.cpus")


@pytest.fixture
def startup(hierarchy, monkeypatch):
    return lambda seconds: monkeypatch.setattr("rtaffinity.placement.pins.STARTUP_S", seconds)


@pytest.mark.parametrize("pins", [False, True])
def test_a_cpuset_closes_only_when_its_process_has_started(spawn, placer, held, startup, pins):
    startup(600)
    subject = spawn()
    placer.apply({"a": on(1)}, {"a": subject.whole()})
    assert (mask(subject.pid), held(subject)) == ({1}, online_cpus())
    if pins:
        subject.ask("thread", 0)

    startup(0)
    members = {"a": subject.whole()}
    placer.follow(members)
    assert (masks(subject.pid), placer.drift()) == ({on(1)}, [])
    assert held(subject) == (online_cpus() if pins else {1})


def test_a_process_that_was_measured_has_started_also_for_the_next_writer(spawn, run_dir, held, startup):
    startup(600)
    subject = spawn()
    members = {"a": subject.whole()}
    with Placer(run_dir) as placer:
        placer.take_as_running()
        placer.apply({"a": on(1)}, members)
        placer.accept()
    with Placer(run_dir) as placer:
        placer.reapply(members)
    assert held(subject) == {1}


def test_a_second_process_starts_outside_a_closed_cpuset(spawn, run_dir, startup):
    startup(600)
    first = spawn()
    with Placer(run_dir) as placer:
        placer.take_as_running()
        placer.apply({"a": on(1)}, {"a": first.whole()})
        spawn()  # A tick of the clock passes.
        second, child = spawn(), first.ask("child")
        members = {"a": whole(first.pid, second.pid, child)}
        placer.follow(members)
        assert mask(second.pid) == {1}
        assert cpuset(child) == cpuset(first.pid) != cpuset(second.pid)

        startup(0)
        until(lambda: placer.follow(members) == [] and cpuset(second.pid) == cpuset(first.pid))


def test_a_program_with_a_pinned_thread_may_pin_the_next_at_any_time(spawn, placer):
    subject = spawn()
    os.sched_setaffinity(subject.ask("thread"), {1})
    placer.apply({"a": on(1)}, {"a": subject.whole()})

    os.sched_setaffinity(late := subject.ask("thread"), {0})

    placer.follow({"a": subject.whole()})
    assert masks(subject.pid) == {on(1)}
    placer.release()
    assert mask(late) == {0}


def test_an_old_kernel_keeps_the_record_until_an_offline_cpu_returns(spawn, placer, run_dir, monkeypatch):
    """Only the reading of the online CPUs is faked. The guest unplugs a real one."""
    subject = spawn()
    before = state(subject)
    placer.apply({"a": on(0)}, {"a": subject.whole()})
    with monkeypatch.context() as patch:
        patch.setattr("rtaffinity.placement.mover.is_old_kernel", lambda: True)
        patch.setattr("rtaffinity.placement.record.online_cpus", lambda: online_cpus() - {1})
        with pytest.raises(Error, match="cannot give CPU 1 back"):
            placer.release()
    assert (run_dir / "undo.json").exists()

    assert placer.release().threads == 1
    assert (state(subject), (run_dir / "undo.json").exists()) == (before, False)
