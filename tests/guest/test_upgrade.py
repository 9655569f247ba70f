"""From the package of 0.2.0 to this one, with a placement in force and a full database."""

import json
import os
import subprocess
from contextlib import closing
from operator import eq, ge
from pathlib import Path

import pytest

from tests.guest.installed import (
    DEB,
    FOLDER,
    REPORTED,
    Bystanders,
    Reporter,
    Unit,
    configure,
    decisions,
    instance,  # noqa: F401
    only_the_package,
    show,
    status_once,
)
from tests.guest.machine import cpus_in, sh

EARLIER = next(Path("/opt/rtaffinity/earlier/dist").glob("rtaffinity_0.2.0_*.deb"), None)
HOME, FULL = 3, 128
# Run by 0.2.0 itself. So many real searches would take hours, so its one is stored under other loads.
FILL = f"""
from dataclasses import replace
from pathlib import Path
from rtaffinity.store.store import Store

store = Store(Path("/var/lib/rtaffinity/policies.db"), print)
search, power = store.latest(), 0
while len(store.ids()) < {FULL}:
    power += 1
    store.save(replace(search, scenario=replace(search.scenario, load={{"packets:eth9": 100 * 2.0**power}})))
"""


def ask(line):
    return json.loads(sh(f"rtaffinity {line} --json"))


def stored():
    kept = "id", "held", "outcome", "trials", "policy"
    return [[policy[key] for key in kept] for policy in ask("explain --list")["policies"]]


def holds():
    return status_once(lambda now: now["state"] == "holding" and now["tasks"]["loop"]["verdict"] == "met")


@pytest.mark.skipif(not EARLIER, reason="EARLIER does not name the commit of 0.2.0")
def test_an_upgrade_moves_nothing_and_loses_nothing(nic_irq):
    with only_the_package() as cleanup:
        bystanders = Bystanders(cleanup)
        loop = cleanup.enter_context(closing(Reporter("loop", cpus=[HOME])))
        logger = cleanup.enter_context(closing(Unit("logger", "sleep infinity", "CPUAffinity=0")))

        def cpus():
            return loop.cpus, logger.cpus, cpus_in(f"/proc/irq/{nic_irq}/smp_affinity_list")

        original = cpus()
        sh(f"dpkg -i {EARLIER}")
        cleanup.callback(sh, "dpkg --purge rtaffinity")
        tasks = {"loop": loop.task(cpus=[2, HOME], **REPORTED), "logger": logger.task(cpus=[1])}
        configure(tasks | {"rx": {"match": {"irq": nic_irq}, "cpus": [1]}}, mode="tune")
        sh("systemctl enable --now rtaffinityd")
        status_once(lambda now: now["assignment"])
        before, pid = holds(), show("MainPID")
        subprocess.run(["/usr/lib/rtaffinity/bin/python", "-I", "-c", FILL], check=True)
        policies, trials, placed = stored(), ask("explain")["tried"], ({HOME}, {1}, {1})
        sh(f"rtaffinity export --output {FOLDER}/policy.pl")
        assert (len(policies), cpus()) == (FULL, placed)

        with subprocess.Popen(f"apt-get install -y {DEB}", shell=True) as upgrade:
            while upgrade.poll() is None:
                # The cpusets of 0.2.0 are widened, which on Linux 6.1 also widens the masks for a moment.
                assert all(map(ge if os.uname().release.startswith("6.1.") else eq, cpus(), placed))
        after = holds()
        assert (upgrade.returncode, cpus()) == (0, placed)
        assert "0.2.0" not in sh("rtaffinity --version") and show("MainPID") != pid
        assert (after["assignment"], after["policy"]) == (before["assignment"], before["policy"])
        assert after["trials"] == 0 and not decisions("error", "recovery", "restore", "rival", "trial")
        assert stored() == policies
        assert [one["latency_us"] for one in ask("explain")["tried"]] == [one["latency_us"] for one in trials]
        assert ask(f"report --id {FULL} --output {FOLDER}/report.html")["policy"] == before["policy"]
        assert ask(f"import {FOLDER}/policy.pl")["assignment"] == before["assignment"]

        sh("rtaffinity release")
        assert cpus() == original and not bystanders.disturbed(loop, logger)
