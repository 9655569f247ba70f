"""The shield over a whole machine."""

import json
import os
import random
import time
from contextlib import suppress
from pathlib import Path

import pytest

from rtaffinity.cpulist import parse_cpu_mask
from rtaffinity.errors import Error
from rtaffinity.placement import Placer
from tests.guest.machine import cpus_in, isolated_cpus, set_online, sh, user_masks
from tests.placement.faults import at_every_write, at_write, dies_at_write, refuse
from tests.placement.subjects import mask, on, until

WORKQUEUES = Path("/sys/devices/virtual/workqueue/cpumask")
RPS = Path("/sys/class/net/lo/queues/rx-0/rps_cpus")
IDLE = Path("/sys/devices/system/cpu/cpu1/power/pm_qos_resume_latency_us")
_PF_NO_SETAFFINITY = 0x04000000
# Set it to 1 to strike at every write, which takes some minutes.
STRIDE = int(os.environ.get("RTAFFINITY_STRIDE", 17))


def kernel_threads():
    """The masks of those that can be moved. An interrupt's thread follows that only when it fires."""
    found = {}
    for pid in Path("/proc/2/task/2/children").read_text().split():
        with suppress(FileNotFoundError, ProcessLookupError):
            name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(") ")
            if not int(rest.split()[6]) & _PF_NO_SETAFFINITY and not name.startswith("irq/"):
                found[int(pid), name] = mask(int(pid))
    return found | {(2, "kthreadd"): mask(2)}


def machine():
    files = [
        *Path("/proc/irq").glob("*/smp_affinity"),
        Path("/proc/irq/default_smp_affinity"),
        WORKQUEUES,
        RPS,
    ]
    masks = {path: parse_cpu_mask(path.read_text()) for path in files}
    return user_masks([os.getpid()]) | kernel_threads() | masks | {IDLE: IDLE.read_text()}


def changes(before):
    return {key: (before[key], now) for key, now in machine().items() if before.get(key, now) != now}


@pytest.fixture
def steered():
    RPS.write_text("3")
    yield
    RPS.write_text("0")


@pytest.fixture
def motion(service):
    return service("motion")


def shield(placer, motion, cpu, **others):
    members = {"control": motion.whole(critical=True)} | {name: one.whole() for name, one in others.items()}
    placement = {"control": on(cpu)} | {name: on(0) for name in others}
    placer.apply(placement, members, {"shield": True, "idle_latency_us": 10})
    return members


@pytest.mark.usefixtures("steered", "grown_up")
def test_everything_unnamed_leaves_and_comes_back(placer, service, motion, nic_irq):
    logger, pinned = service("logger"), service("pinned", "CPUAffinity=1")
    servo = service("servo", "CPUAffinity=1", "CPUSchedulingPolicy=fifo", "CPUSchedulingPriority=1")
    before, usual = machine(), mask(1)
    placer.apply({"logger": on(0)}, {"logger": logger.whole()})  # This may turn the cpuset controller on.
    placer.accept()

    members = shield(placer, motion, 1, logger=logger)
    placer.accept()
    assert 1 in placer.shield.cpus
    spared = {motion.pid, servo.pid}
    on_it = {key for key, cpus in (user_masks([os.getpid()]) | kernel_threads()).items() if 1 in cpus}
    assert {tid for tid, _ in on_it} == spared
    assert [text.partition(" (")[0] for text in placer.shield.left] == [f"thread {servo.pid}"]
    assert 1 not in cpus_in(f"/proc/irq/{nic_irq}/smp_affinity_list") | mask(pinned.pid)
    assert not any(1 in parse_cpu_mask(path.read_text()) for path in (WORKQUEUES, RPS))
    assert IDLE.read_text() == "10\n"

    later = service("later")
    until(lambda: placer.follow(members) and 1 not in mask(later.pid))
    motion.restart()
    members = members | {"control": motion.whole(critical=True)}
    placer.follow(members)
    sh("systemctl daemon-reload")
    placer.follow(members)
    assert (mask(motion.pid), 1 in mask(1), placer.drift()) == ({1}, False, [])

    shield(placer, motion, 3, logger=logger)
    assert (mask(pinned.pid), 3 in mask(later.pid), IDLE.read_text()) == ({1}, False, "0\n")
    placer.revert()
    placer.release()
    assert (changes(before), mask(later.pid), mask(motion.pid)) == ({}, usual, usual)


def test_a_link_that_goes_down_holds_up_no_trial(placer, motion, nic_irq):
    before = machine()
    members = shield(placer, motion, 1)
    placer.accept()
    sh("ip link set enet0 down")  # The move of its quiet interrupt is still pending.
    placer.apply({"control": on(3)}, members)
    placer.accept()
    assert mask(1) == before[1, "systemd"]
    sh("ip link set enet0 up")
    placer.release()
    assert changes(before) == {}


def test_the_napi_threads_of_a_tasks_own_interface_stay(placer, motion):
    def on_cpu_1():
        napi = {name: cpus for (_, name), cpus in kernel_threads().items() if name.startswith("napi/")}
        return {name[5:].rpartition("-")[0] for name, cpus in napi.items() if 1 in cpus}

    threaded = "echo {} | tee /sys/class/net/enet[01]/threaded"
    sh(threaded.format(1))
    try:
        placer.exempt(set(), frozenset(), frozenset({"enet0"}))
        assert on_cpu_1() == {"enet0", "enet1"}
        shield(placer, motion, 1)
        assert on_cpu_1() == {"enet0"}
        placer.release()
        assert on_cpu_1() == {"enet0", "enet1"}
    finally:
        sh(threaded.format(0))


def test_the_system_keeps_a_cpu(placer, motion):
    before, ordinary = machine(), frozenset(range(4)) - isolated_cpus()
    placer.apply({"control": ordinary}, {"control": motion.whole(critical=True)}, {"shield": True})
    assert mask(1) == {0}
    placer.release()
    assert changes(before) == {}


def test_a_cpu_that_goes_and_returns_is_given_back_to_everyone(placer, motion, unplug):
    before = machine()
    members = shield(placer, motion, 0)
    placer.accept()
    unplug(3)
    for _ in range(4):
        time.sleep(0.6)
        placer.follow(members)
    assert 0 not in mask(1)
    with suppress(Error):
        placer.release()
    set_online(3, True)
    time.sleep(1)
    placer.release()
    # The kernel itself moves an interrupt off a CPU that goes.
    assert {key: change for key, change in changes(before).items() if not isinstance(key, Path)} == {}


@pytest.mark.usefixtures("steered", "nic_irq", "spawn")
def test_kills_and_failures_among_its_writes(run_dir, motion):
    def move_and_revert(placer):
        shield(placer, motion, 3)
        placer.revert()

    before, writes = machine(), []
    with Placer(run_dir) as placer:
        shield(placer, motion, 1)
        placer.accept()
        with at_every_write(lambda: writes.append(None)):
            move_and_revert(placer)
    accepted, halfway = machine(), 0
    for number in range(random.Random(len(writes)).randrange(STRIDE), len(writes), STRIDE):
        dies_at_write(number, Placer(run_dir), move_and_revert)
        halfway += bool(changes(accepted))
        with Placer(run_dir) as placer:
            assert changes(accepted) == {}, number
            with at_write(number, refuse), suppress(Error):
                move_and_revert(placer)
        assert changes(accepted) == {}, number
    print(f"{len(writes)} writes, and {halfway} kills left the shield halfway")
    assert halfway
    with Placer(run_dir) as placer:
        placer.release()
    assert changes(before) == {}


def test_tune_reaches_it_although_it_moves_the_interrupts(scene, cli, nic_irq):
    before = machine()
    scene.start("control", alone=1, batch=100)
    config = scene.configure({"control": {"deadline": "200us"}}, shield=True, trials={"ceiling": "10s"})
    assert nic_irq in json.loads(cli("check", "--config", config, "--json").stdout)["shield"]["irqs"]
    done = cli("tune", "--config", config, "--json", timeout=300)
    result = json.loads(done.stdout)
    assert (result["outcome"], result["settings"]) == ("met", {"shield": True}), done.stderr
    assert result["trials"] <= 2, done.stderr
    assert cli("release").returncode == 0
    assert changes(before) == {}
