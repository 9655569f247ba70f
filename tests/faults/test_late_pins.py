"""A placed program that pins itself long after its start, through the real commands."""

import os

import pytest

from tests.cli.test_tune import DEADLINE, tune


def test_only_a_background_task_is_confined_and_check_says_so(cli, scene):
    if "cgroup v1" not in cli("check", "--config", scene.configure({})).stdout:
        pytest.skip("on cgroup v2 the tests' own unit may own their processes; the guest tests cover it")
    first, second = scene.cpus
    scene.start("control", cpus=[second])
    scene.start("logger")
    scene.configure({"control": DEADLINE, "logger": {"cpus": [second]}})
    assert "A cpuset would confine logger. " in cli("check", "--config", scene.config).stdout

    assert tune(cli, scene)[1]["assignment"] == {"control": second, "logger": second}

    os.sched_setaffinity(scene.processes["control"].pid, {first})
    with pytest.raises(OSError, match="Invalid argument"):
        os.sched_setaffinity(scene.processes["logger"].pid, {first})
