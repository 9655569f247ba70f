"""The .deb, from a new user's first commands to its purge."""

import json
from contextlib import closing
from pathlib import Path

from rtaffinity.paths import DEFAULT_CONFIG
from tests.guest.installed import (
    DEB,
    FOLDER,
    Bystanders,
    Unit,
    attempt,
    configure,
    instance,  # noqa: F401
    only_the_package,
    show,
    status_once,
    until,
)
from tests.guest.machine import sh

TRACES = "find /etc /usr /var /run -xdev -ipath '*rtaffinity*' -not -name rtaffinity.pth"


def test_from_the_first_five_commands_to_the_purge():
    with only_the_package() as cleanup:
        sh("echo 1 | tee /sys/kernel/tracing/instances/guest-keep*/events/timer/hrtimer_start/enable")
        command = "cyclictest --default-system -q -p20 -i20000 -D1800"
        robot = cleanup.enter_context(closing(Unit("robot", command, "LimitRTPRIO=20")))
        bystanders, usual, traces = Bystanders(cleanup), robot.cpus, sh(TRACES)
        cleanup.callback(sh, "dpkg --purge rtaffinity")

        sh(f"apt-get install -y {DEB}")
        for unit in ("rtaffinityd.service", "rtaffinityd.socket"):
            assert (show("ActiveState", unit), show("UnitFileState", unit)) == ("inactive", "disabled")
        assert sh("systemd-analyze verify --man=no rtaffinityd.service rtaffinityd.socket 2>&1") == ""
        sh("rtaffinity init")
        assert attempt("rtaffinity check").returncode in (0, 1)
        sh("systemctl enable --now rtaffinityd")
        told = json.loads(sh("rtaffinity status --json"))
        name = next(name for name, task in told["tasks"].items() if robot.pid in task["pids"])
        assert told["mode"] == "observe"
        status_once(lambda now: now["tasks"][name]["samples"])
        assert not bystanders.disturbed()

        (FOLDER / "policy.pl").write_text("assign(Robot) :- Robot = 3.\n")
        configure({"robot": robot.task(cpus=[2, 3])}, mode="enforce", policy=str(FOLDER / "policy.pl"))
        sh("systemctl reload rtaffinityd")
        until(lambda: robot.cpus == {3})

        sh("dpkg --remove rtaffinity")
        assert robot.cpus == usual and show("AllowedCPUs", "robot") == "" and not bystanders.disturbed()
        assert show("LoadState") == "not-found" and not Path("/usr/lib/rtaffinity").exists()
        assert DEFAULT_CONFIG.exists()

        assert "warning" not in sh("dpkg --purge rtaffinity 2>&1")
        assert sh(TRACES) == traces
