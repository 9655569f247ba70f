"""The shield's interrupts, steering and workqueues, and the idle latency, on a made-up /proc and /sys."""

import errno
import json
import os
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtaffinity import paths
from rtaffinity.cpulist import format_cpu_list, format_cpu_mask, parse_cpu_list, parse_cpu_mask
from rtaffinity.errors import Error
from rtaffinity.model.members import Members
from rtaffinity.model.settings import shielded_cpus
from rtaffinity.placement import ImmovableIrq, Placer, irqs, shield_files
from rtaffinity.placement.journal import Journal, Original, UndoRecord
from rtaffinity.placement.kernel import Kernel
from rtaffinity.placement.unnamed import UnnamedThreads
from tests.host.trees import CPU, write
from tests.placement.faults import at_write, dies_at_write, refuse
from tests.placement.subjects import on

WORKQUEUES, DEFAULT = "sys/devices/virtual/workqueue/cpumask", "proc/irq/default_smp_affinity"
RPS = "sys/class/net/{}/queues/rx-0/rps_cpus"
IRQ = "proc/irq/{}/smp_affinity"
IDLE = CPU + "/cpu{}/power/pm_qos_resume_latency_us"
MASKS = {WORKQUEUES: "f", DEFAULT: "f", RPS.format("eth0"): "c", RPS.format("eth1"): "e"}
MASKS |= {RPS.format("lo"): "0"}
MASKS |= {IRQ.format(7): "f", IRQ.format(8): "4", IRQ.format(9): "1", IRQ.format(10): "6"}
CONTROL = {"control": Members(critical=True)}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """CPUs 2 and 3 share a core. As in the kernel, a write is whole, and an IRQ's two files agree."""

    def kernel(path, text):
        os.write(os.open(os.devnull, os.O_WRONLY), b"")  # Where a fault strikes.
        cpus = parse_cpu_list(text) if path.name.endswith("_list") else parse_cpu_mask(text)
        if path.parent.name == "10":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        Path(str(path).removesuffix("_list")).write_text(format_cpu_mask(cpus))
        if path.name.startswith("smp_affinity"):
            path.with_name("smp_affinity_list").write_text(format_cpu_list(cpus))

    for module in (irqs, shield_files):
        monkeypatch.setattr(module, "write_file", kernel)
    files = {f"{CPU}/online": "0-3", f"{CPU}/possible": "0-3", "proc/sys/kernel/random/boot_id": "boot"}
    files |= {f"{CPU}/cpu{cpu}/topology/thread_siblings_list": "2-3" for cpu in (2, 3)}
    files |= {IDLE.format(cpu): limit for cpu, limit in enumerate(("0", "n/a", "500", "3"))}
    return write(tmp_path, files | MASKS | {IRQ.format(7) + "_list": "0-3"})


@pytest.fixture
def writer(tree, run_dir):
    return lambda: Placer(run_dir, masks_only=True, root=tree)


@pytest.fixture
def changed(tree):
    def shown(name):
        return (tree / name).read_text().strip()

    return lambda: {name: shown(name) for name, was in MASKS.items() if shown(name) != was}


def test_the_kernels_work_leaves_the_core_but_for_the_tasks_own_traffic(tree, writer, changed):
    with writer() as placer:
        placer.exempt(set(), on(8), frozenset({"eth1"}))
        placer.apply({"control": on(2)}, CONTROL, {"shield": True})
        assert changed() == {WORKQUEUES: "3", DEFAULT: "3", IRQ.format(7): "3", RPS.format("eth0"): "3"}
        assert (placer.shield.cpus, placer.shield.irqs) == ([2, 3], 1)
        placer.accept()
        write(tree, {IRQ.format(11): "3"})  # A driver is loaded, and its IRQ gets the default.
        placer.apply({"control": on(0)}, CONTROL, {"shield": True})
        assert changed() == dict.fromkeys((WORKQUEUES, DEFAULT, IRQ.format(7), IRQ.format(9)), "e")
    with writer() as placer:
        assert sorted(placer.release().irqs) == [7, 11]
    assert (changed(), (tree / IRQ.format(11)).read_text()) == ({}, "f")


def test_the_shield_takes_all_exclusive_cpus_of_a_critical_pod_as_it_comes_and_goes(tree, writer, changed):
    def kubelet(entries):
        write(tree, {"var/lib/kubelet/cpu_manager_state": json.dumps({"entries": entries})})
        with writer() as placer:
            placer.follow(CONTROL)
            return placer.shield.cpus, changed()[WORKQUEUES]

    with writer() as placer:
        placer.apply({"control": on(2)}, CONTROL, {"shield": True})
        placer.accept()
    assert kubelet({"another": {"camera": "1"}}) == ([2, 3], "3")
    assert kubelet({"arm": {"loop": "1-3"}}) == ([1, 2, 3], "1")
    assert kubelet(None) == ([2, 3], "3")
    with writer() as placer:
        placer.release()
    assert changed() == {}


def test_an_interrupt_passes_between_the_shield_and_a_task(writer, changed):
    members = CONTROL | {"rx": Members(irqs=on(7))}
    with writer() as placer:
        for placement, mask in (({}, "3"), ({"rx": on(2)}, "4"), ({}, "3"), ({"rx": on(2)}, "4")):
            placer.apply({"control": on(2)} | placement, members, {"shield": True})
            placer.accept()
            placer.reapply(members)
            assert (changed()[IRQ.format(7)], placer.original_cpus(members["rx"])) == (mask, on(0, 1, 2, 3))
        placer.release()
    assert changed() == {}


def test_an_interrupt_that_someone_moves_back_is_reported_and_left(tree, writer, changed):
    with writer() as placer:
        placer.apply({"control": on(2)}, CONTROL, {"shield": True})
        placer.accept()
        write(tree, {IRQ.format(7): "4", RPS.format("lo"): "6"})
        assert placer.follow(CONTROL) == ["despite the shield, IRQ 7 was put on CPUs 2 again by someone else"]
        assert (changed()[IRQ.format(7)], changed()[RPS.format("lo")], placer.drift()) == ("4", "2", [])
        placer.release()
    assert changed() == {IRQ.format(7): "4", RPS.format("lo"): "6"}


@pytest.mark.parametrize("is_followed", [False, True])
def test_an_interface_that_is_renamed_gets_its_steering_back(tree, writer, is_followed):
    with writer() as placer:
        placer.apply({"control": on(2)}, CONTROL, {"shield": True})
        placer.accept()
        (tree / "sys/class/net/eth0").rename(tree / "sys/class/net/arm")
        write(tree, {RPS.format("new"): "2"})
        if is_followed:
            placer.follow(CONTROL)
        placer.release()
    shown = {name: (tree / RPS.format(name)).read_text().strip() for name in ("arm", "eth1", "new")}
    assert shown == {"arm": "c", "eth1": "e", "new": "2"}


@pytest.mark.parametrize("named", [False, True])
def test_a_new_interrupt_that_cannot_move_holds_up_neither_a_trial_nor_the_release(tree, writer, named):
    """Its CPUs are those of the shield's default, so it seems to have inherited them."""
    (tree / IRQ.format(10)).unlink()
    with writer() as placer:
        placer.apply({"control": on(2)}, CONTROL, {"shield": True})
        placer.accept()
        write(tree, {IRQ.format(10): "3", IRQ.format(10) + "_list": "0-1"})
        if named:
            members = CONTROL | {"rx": Members(irqs=on(10))}
            with pytest.raises(ImmovableIrq):
                placer.apply({"control": on(2), "rx": on(2)}, members, {"shield": True})
        placer.apply({"control": on(0)}, CONTROL, {"shield": True})
        placer.release()
        assert (placer.shield, (tree / IRQ.format(10)).read_text().strip()) == (None, "3")


def test_the_system_gets_a_cpu_back_when_its_last_one_is_isolated(tree, writer, changed):
    with writer() as placer:
        placer.apply({"control": on(2)}, CONTROL, {"shield": True})
        placer.accept()
    write(tree, {"sys/fs/cgroup/cpuset.cpus.isolated": "0-1"})
    with writer() as placer:
        placer.follow(CONTROL)
        assert (placer.shield.cpus, changed()[WORKQUEUES]) == ([2], "b")
        assert Journal(paths.run_dir(), tree).load().record.shield.shielded == [on(2)]
        placer.release()
    assert changed() == {}


def test_a_thread_whose_pin_is_shielded_asks_for_every_other_ordinary_cpu(tree, run_dir):
    """Else a wider cpuset, or a CPU that returns, would make its mask pass for a pin of its own."""
    threads = UnnamedThreads(Kernel(run_dir, write(tree, {f"{CPU}/isolated": "3"})), UndoRecord())
    assert threads.request(Original("2", pinned=True), shielded=on(2), narrowed=on(0)) == {0, 1}
    assert threads.request(Original("2", pinned=False), shielded=on(2), narrowed=on(2)) == {0, 1, 2, 3}


def test_within_a_cgroup_it_touches_nothing_of_the_kernels(writer, changed):
    with writer() as placer:
        placer.apply({"control": on(2)}, CONTROL, {"shield": "/sys/fs/cgroup/plant"})
        assert changed() == {}


def test_a_writer_killed_at_any_write_is_undone(writer, changed):
    def move_and_revert(placer):
        for cpu in (2, 0):
            placer.apply({"control": on(cpu)}, CONTROL, {"shield": True})
        placer.revert()

    left = set()
    for number in count():
        killed = dies_at_write(number, writer(), move_and_revert)
        left.add(frozenset(changed().items()))
        with writer():
            assert changed() == {}, number
        if not killed:
            break
    assert len(left) > 10


def test_a_write_that_fails_on_the_way_back_is_made_again(writer, changed):
    with writer() as placer:
        placer.apply({"control": on(2)}, CONTROL, {"shield": True})
        placer.accept()
    accepted = changed()
    for number in count():
        with writer() as placer, at_write(number, refuse) as hit, suppress(Error):
            placer.apply({"control": on(2)}, CONTROL)
            placer.revert()
        assert changed() == accepted, number
        if not hit:
            break


def test_the_idle_latency_follows_the_critical_cpus_and_never_loosens_a_limit(tree, writer):
    def limits():
        return [(tree / IDLE.format(cpu)).read_text().strip() for cpu in range(4)]

    before = limits()
    with writer() as placer:
        placer.apply({"control": on(0, 1)}, CONTROL, {"idle_latency_us": 10})
        assert limits() == ["10", "n/a", "500", "3"]
        placer.accept()
        placer.apply({"control": on(0, 2, 3)}, CONTROL, {"idle_latency_us": 10})
        assert limits() == ["10", "n/a", "10", "3"]
        placer.apply({"control": on(2)}, CONTROL, {"idle_latency_us": 10})
        assert limits() == ["0", "n/a", "10", "3"]
        placer.release()
    assert limits() == before


CPU_SETS = st.frozensets(st.integers(0, 70), min_size=1)


@given(CPU_SETS)
def test_a_mask_is_written_in_groups_of_32_bits(cpus):
    text = format_cpu_mask(cpus)
    assert parse_cpu_mask(text) == cpus
    assert max(map(len, text.split(","))) <= 8


@given(*[st.frozensets(st.integers(0, 3), min_size=1)] * 3)
def test_the_system_always_keeps_an_ordinary_cpu(critical, siblings, ordinary):
    cpus = shielded_cpus(critical, siblings, ordinary)
    assert ordinary - cpus
    assert len((critical | siblings) - cpus) <= 1
    assert critical <= cpus or ordinary <= critical
