"""`tune` with no file, and a daemon on the configuration that it prints."""

import json
import os
import shutil
import sys
import uuid
from contextlib import ExitStack

import pytest

from tests.daemon.stored import memory, reboot, store
from tests.latency.bench import running
from tests.placement.subjects import mask, tids_of
from tests.scene import eventually

# A fifth of a CPU for two minutes at most. Copies of it strike at the same moments.
# The goal is a p99.9, so the deadline must lie above a busy virtual machine's own stalls.
LOAD = """
import time
for _ in range(600):
    time.sleep(0.2 - time.monotonic() % 0.2)
    until = time.monotonic() + 0.04
    while time.monotonic() < until: pass
"""
GOAL = ("--deadline", "28ms", "--window", "2s")


@pytest.fixture
def program(scene):
    """cyclictest, under a name that nothing else on the machine has."""
    link = scene.folder / f"loop{uuid.uuid4().hex[:8]}"
    link.symlink_to(shutil.which("cyclictest"))
    return link


def start(stack, program, cpu):
    """Returns its main thread, which is ordinary, and its real-time one."""
    pid = stack.enter_context(running(program, "--default-system", "-q", "-p1", "-i500", "-D120")).pid
    [worker] = eventually(lambda: [tid for tid in tids_of(pid) if tid != pid])
    eventually(lambda: os.sched_getscheduler(worker) == os.SCHED_FIFO)
    os.sched_setscheduler(pid, os.SCHED_OTHER, os.sched_param(0))
    os.sched_setaffinity(worker, {cpu})
    return pid, worker


def test_a_daemon_on_the_printed_text_keeps_the_result(sole_hog, scene, cli, daemon, program):
    free, taken = scene.cpus
    with ExitStack() as stack:
        stack.enter_context(running(sys.executable, "-Sc", LOAD, priority=2, cpu=taken))
        with ExitStack() as first_run:
            main, worker = start(first_run, program, taken)
            everywhere = mask(main)

            done = cli("tune", "--name", program.name, *GOAL)

            assert done.returncode == 0, done.stdout + done.stderr
            assert (mask(worker), mask(main)) == ({free}, everywhere)
            text = done.stdout[done.stdout.index("mode: enforce") :]
            again = cli("tune", "--name", program.name, *GOAL, "--json")
            assert json.loads(again.stdout)["configuration"] == text
            scene.config.write_text(text)
            assert not daemon.start().decisions("release")
            assert mask(worker) == {free}
            daemon.stop()
            reboot()

        _, worker = start(stack, program, taken)
        daemon.start().wait_for("restore")
        assert mask(worker) == {free}


def test_the_shield_is_kept_too(sole_hog, scene, cli, daemon, program, plant):
    if len(everywhere := os.sched_getaffinity(0)) > 2:
        pytest.skip("two strangers fill only two CPUs")
    with ExitStack() as stack:
        strangers = [stack.enter_context(running(sys.executable, "-Sc", LOAD, priority=2)).pid for _ in "ab"]
        for pid in strangers:
            plant.add(pid)
        _, worker = start(stack, program, scene.cpus[1])

        def is_shielded():
            return all(mask(pid).isdisjoint(mask(worker)) for pid in strangers)

        done = cli("tune", "--name", program.name, *GOAL, "--shield-within", plant, "--json")

        result = json.loads(done.stdout)
        assert (result["outcome"], result["settings"]) == ("met", {"shield": str(plant)}), done.stderr
        scene.config.write_text(result["configuration"])
        daemon.start().wait_until(lambda status: status["shield"])
        assert is_shielded()
        daemon.stop()
        reboot()
        assert mask(strangers[0]) == everywhere
        daemon.start().wait_for("restore")
        assert is_shielded()


def test_the_placement_of_other_tasks_is_not_given_back(scene, cli, daemon, program):
    scene.start("control")
    scene.configure({"control": {"deadline": "200us"}}, mode="enforce")
    store(control=scene.cpus[1])
    daemon.start().wait_for("restore")
    daemon.stop()
    with ExitStack() as stack:
        start(stack, program, scene.cpus[0])

        done = cli("tune", "--name", program.name, *GOAL)

    assert (done.returncode, "another configuration has placed control" in done.stderr) == (1, True)
    assert scene.mask("control") == scene.cpus[1:]
    assert memory().accepted.assignment == {"control": scene.cpus[1]}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--name", "no such program"), 1, "no running thread matches --name no such program"),
        (("--name", ""), 1, "no running thread matches"),
        (("--name", "no such program", "--config", "x.yaml"), 2, "either --config"),
        (("--name", "no such program", "--unit", "x"), 2, "only one of"),
        (("--config", "x.yaml", "--deadline", "1ms"), 2, "need one of"),
        (("--name", "no such program", "--percentile", "0.99"), 2, "looks like a fraction"),
        (("--name", "no such program", "--shield-within", "/nonexistent"), 2, "there is no cgroup"),
    ],
)
def test_a_wrong_command_line_is_explained(instance, cli, arguments, status, message):
    done = cli("tune", *arguments)
    assert (done.returncode, message in done.stderr, done.stdout) == (status, True, "")
