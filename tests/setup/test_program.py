"""The configuration that `tune` makes for a program that is chosen on the command line."""

import os
import uuid
from types import SimpleNamespace

import pytest

from rtaffinity import paths
from rtaffinity.cli.setup.program import ChosenProgram
from rtaffinity.config import load_config
from rtaffinity.errors import Error
from rtaffinity.linux.follower import Follower
from tests.daemon.stored import memory, store
from tests.tasks.puppet import Puppet


@pytest.fixture
def start(request):

    def start(name, *arguments):
        request.addfinalizer((app := Puppet(*arguments)).stop)
        app(f"rename({name!r})")
        return app

    return start


@pytest.fixture(autouse=True)
def as_a_stranger(monkeypatch, instance):
    """Our own children would pass for parts of rtaffinity, which no match chooses."""
    monkeypatch.setattr(paths, "DEFAULT_CONFIG", instance / "etc.yaml")
    monkeypatch.setattr(os, "getpid", lambda: 2**22)


def unique():
    return f"app{uuid.uuid4().hex[:8]}"


def matched(program):
    [members] = Follower(program.config.tasks).refresh().values()
    return {thread.tid for thread in members.threads}


def real_time(app, name, policy=os.SCHED_FIFO):
    os.sched_setscheduler(tid := app(f"spawn({name!r})"), policy, os.sched_param(1))
    return tid


@pytest.mark.parametrize(
    "name",
    ["a: b #c", "x}, y: {z", "null", "*w[0]", "\"q' \\", "a\nmode: x", " pad ", "“q”", "é😀\x1b", b"\xffraw"],
)
def test_an_odd_name_stays_text(start, instance, capsys, name):
    app = start(name)
    program = ChosenProgram({"name": os.fsdecode(name).replace("*", "[*]").replace("[0]", "[[]0]")}, None)

    program.show(is_placed=True)

    (saved := instance / "saved.yaml").write_text(capsys.readouterr().out.partition(":\n\n")[2])
    assert load_config(saved) == program.config
    assert (program.config.mode, matched(program)) == ("enforce", {app.pid})


def test_only_real_time_threads_are_matched_where_there_are_any(root, start):
    app = start(name := unique())
    gui = app("spawn('gui')")
    assert matched(ChosenProgram({"name": name}, None)) == {app.pid, gui}
    servo = real_time(app, servo_name := unique())
    assert matched(ChosenProgram({"name": name}, None)) == {servo}
    bus = real_time(app, "bus", os.SCHED_RR)
    assert matched(ChosenProgram({"name": name}, None)) == {servo, bus}
    assert matched(ChosenProgram({"name": name}, "gui")) == {gui}
    assert matched(ChosenProgram({"pid": bus}, None)) == {bus}
    assert matched(ChosenProgram({}, servo_name)) == {servo}

    real_time(start(unique()), servo_name)
    with pytest.raises(Error, match="2 processes have"):
        ChosenProgram({}, servo_name)


def test_a_pid_becomes_a_match_that_outlasts_a_restart_unless_it_has_a_twin(start, capsys):
    first = start(name := unique(), name)
    program = ChosenProgram({"pid": first.pid}, None)
    assert (program.config.tasks[0].match.pid, matched(program)) == (None, {first.pid})

    second = start(name, name)
    assert second.pid in matched(program)
    program = ChosenProgram({"pid": first.pid}, None)
    program.show(is_placed=True)
    assert matched(program) == {first.pid}
    assert "Nothing but its PID" in capsys.readouterr().out


def test_the_options_arrive_unrounded(start):
    start(name := unique())
    config = ChosenProgram({"name": name}, None, 1234.5, shield=True, window_us=2e6, percentile=99.5).config
    assert (config.tasks[0].deadline_us, config.tasks[0].percentile, config.trials.window_s) == (
        1234.5,
        99.5,
        2,
    )
    assert config.consent.optional["shield"] is True

    [task] = (config := ChosenProgram({"name": name}, None).config).tasks
    assert (task.role, task.deadline_us, config.shield) == ("critical", None, None)


def test_a_placement_is_its_own_only_if_it_made_it_or_its_text_was_saved(start, capsys):
    start(name := unique())
    program, namesake = ChosenProgram({"name": name}, None), ChosenProgram({"name": f"{name}*"}, None)

    def is_refused(one):
        try:
            one.refuse_to_displace(SimpleNamespace(memory=memory()))
        except Error:
            return True
        return False

    assert not is_refused(program)
    store(**{name: 0})
    assert is_refused(program)
    program.remember(memory().accepted)
    assert (is_refused(program), is_refused(namesake)) == (False, True)
    store(**{name: 1})
    assert is_refused(program)
    paths.DEFAULT_CONFIG.write_text(program.text)
    assert (is_refused(program), is_refused(namesake)) == (False, True)
    memory().imported.save("assign(_).", as_start=False)
    assert is_refused(program)

    program.show(is_placed=True)
    assert "which exists already" in capsys.readouterr().out
