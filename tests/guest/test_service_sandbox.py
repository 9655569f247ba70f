"""All that the hardened unit must still allow."""

import json
import os
import socket
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from rtaffinity.paths import DEFAULT_CONFIG
from tests.guest.installed import (
    FOLDER,
    REPORTED,
    STATE_DIR,
    Bystanders,
    Reporter,
    Unit,
    configure,
    decisions,
    instance,  # noqa: F401
    package,
    show,
    start_afresh,
    status_once,
    until,
)
from tests.guest.machine import CGROUPS, cpus_in, sh, user_masks

# Each line needs something of the sandbox. The last gives the samples.
SYSTEM_TEST = f"""set -e
test "$(id -un)" = nobody
{FOLDER}/ping -qc1 127.0.0.1 >/dev/null
echo hello | socat -u - TCP:127.0.0.1:$1
scratch=$(mktemp)
cyclictest -q -m -p20 -i20000 -h1000 -D1 >$scratch
grep -q Histogram $scratch
rm $scratch
yes 40 | head -n 5000
"""
# Its latency is low only while the interrupt and the task are both on CPU 1.
JOINT_TEST = """
latency=900
[ "$(cat /proc/irq/$1/smp_affinity_list)" = 1 ] && taskset -cp $2 | grep -q ': 1$' && latency=40
yes $latency | head -n 5000
"""


@pytest.fixture(scope="module")
def bystanders():
    with package() as cleanup:
        yield Bystanders(cleanup)


@pytest.fixture
def cleanup(bystanders, instance):  # noqa: F811
    with ExitStack() as cleanup:
        yield cleanup
        start_afresh()
    until(lambda: not bystanders.disturbed(), within_s=30, why=bystanders.disturbed)


def verdicts(status):
    return {task["verdict"] for task in status["tasks"].values() if task["role"] == "critical"}


def script(name, text, *arguments):
    (FOLDER / name).write_text(text)
    return ["sh", str(FOLDER / name), *map(str, arguments)]


@contextmanager
def container(name):
    """On 6.1 starting it wipes every mask, with or without rtaffinity, so they are put back."""
    masks = user_masks()
    sh(f"mkdir {FOLDER}/box && cp /bin/busybox {FOLDER}/box")
    sh(f"podman run -d --name {name} --network none --rootfs {FOLDER}/box /busybox sleep 900")
    try:
        yield
    finally:
        sh(f"podman rm -f -t 0 {name}")
        until(lambda: "cpuset" not in (CGROUPS / "cgroup.subtree_control").read_text())
        for (tid, _), mask in masks.items():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(tid, mask)


def test_tracing_a_users_system_test_containers_and_metrics(cleanup):
    # QEMU 7.2 can hang when a busy guest patches a tracepoint, so do it while the guest is idle.
    sh("echo 1 | tee /sys/kernel/tracing/instances/guest-keep*/events/timer/hrtimer_start/enable")
    sh(f"cp /bin/busybox {FOLDER}/ping && setcap cap_net_raw=ep {FOLDER}/ping")
    cleanup.enter_context(container("vision"))
    peer = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    command = "cyclictest --default-system -q -p20 -i20000 -D900"
    cyclic = cleanup.enter_context(closing(Unit("cyclic", command, "LimitRTPRIO=20")))
    probed = cleanup.enter_context(closing(Unit("probed", "sleep infinity")))
    test = {
        "command": script("test", SYSTEM_TEST, peer.getsockname()[1]),
        "user": "nobody",
        "timeout": "2min",
    }
    traced = {"exe": "/usr/bin/cyclictest", "unit": "cyclic.service", "policy": "fifo"}
    tasks = {
        "cyclic": {"match": traced, "deadline": "1s", "percentile": 90},
        "probed": probed.task(**REPORTED | {"latency": test}),
        "vision": {"match": {"container": "vision"}},
    }
    configure(tasks, metrics=9798)
    sh("systemctl start rtaffinityd")

    seen = status_once(lambda now: verdicts(now) == {"met"} or "exited" in str(now["tasks"]["probed"]))
    assert verdicts(seen) == {"met"}, str(seen)
    assert seen["tasks"]["cyclic"]["pids"] == [cyclic.pid] and seen["tasks"]["vision"]["pids"]
    with peer.accept()[0] as call:
        assert call.recv(16) == b"hello\n"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:9798") as page:
        assert b'task="cyclic"' in page.read()


def test_a_joint_search_moves_a_nic_interrupt_once_the_gate_opens(nic_irq, cleanup):
    affinity, parked = f"/proc/irq/{nic_irq}/smp_affinity_list", Path("/tmp/parked")
    loop = cleanup.enter_context(closing(Unit("joint", "sleep infinity")))
    before = cpus_in(affinity), loop.cpus
    test = {"command": script("joint", JOINT_TEST, nic_irq, loop.pid)}
    tasks = {"joint": loop.task(**REPORTED | {"latency": test}), "rx": {"match": {"irq": "enet0-rx-0"}}}
    gate = {"command": ["test", "-e", str(parked)], "user": "nobody"}
    configure(tasks, mode="tune", cpus=[0, 1], trials={"only_if": gate})
    sh("systemctl start rtaffinityd")
    assert status_once(lambda now: now["state"] == "forbidden")["trials"] == 0

    parked.touch()
    cleanup.callback(parked.unlink)
    assert until(lambda: decisions("result"))[0]["numbers"]["outcome"] == "met"
    assert (cpus_in(affinity), loop.cpus) == ({1}, {1})
    assert json.loads(sh("rtaffinity release --json"))["irqs"] == [nic_irq]
    assert (cpus_in(affinity), loop.cpus) == before


def test_a_policy_file_is_enforced_with_a_read_only_state_directory(cleanup):
    loop = cleanup.enter_context(closing(Reporter("loop", cpus=[3])))
    usual = loop.cpus
    (FOLDER / "policy.pl").write_text("assign(Loop) :- Loop = 3.\n")
    configure({"loop": loop.task(**REPORTED)}, mode="enforce", policy=str(FOLDER / "policy.pl"))
    sh(f"mount --bind -o ro {STATE_DIR} {STATE_DIR}")
    cleanup.callback(sh, f"umount --lazy {STATE_DIR}")

    sh("systemctl start rtaffinityd")
    assert status_once(lambda now: verdicts(now) == {"met"})["trials"] == 0 and loop.cpus == {3}
    sh("systemctl restart rtaffinityd")
    assert loop.cpus == {3}
    sh("rtaffinity release")
    assert loop.cpus == usual


def test_with_no_configuration_it_says_what_to_run_and_does_not_loop(cleanup):
    DEFAULT_CONFIG.unlink(missing_ok=True)
    sh("systemctl start rtaffinityd.socket")
    assert "systemctl status rtaffinityd" in sh("! rtaffinity status 2>&1")
    until(lambda: show("ActiveState") == "failed")
    started = show("InvocationID")
    time.sleep(5)
    assert (show("ActiveState"), show("InvocationID")) == ("failed", started)
    assert "rtaffinity init" in show("StatusText")
