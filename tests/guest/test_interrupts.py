"""Interrupts as tasks."""

from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from rtaffinity.errors import Error
from rtaffinity.model.members import Members
from rtaffinity.placement import DriftKind, ImmovableIrq, Placer
from tests.guest.machine import cpus_in, sh
from tests.placement.faults import dies_at_write
from tests.placement.subjects import mask, on


def affinity(irq):
    return cpus_in(f"/proc/irq/{irq}/smp_affinity_list")


def test_a_nic_interrupt_is_moved_watched_and_put_back(placer, nic_irq):
    members, before = {"rx": Members(irqs=on(nic_irq))}, affinity(nic_irq)
    placer.apply({"rx": on(3)}, members)
    assert (affinity(nic_irq), placer.original_cpus(members["rx"]), placer.drift()) == ({3}, before, [])

    sh(f"echo 1 > /proc/irq/{nic_irq}/smp_affinity_list")
    placer.follow(dict(members))
    assert [(drift.kind, drift.found) for drift in placer.drift()] == [(DriftKind.IRQ, {1})]

    assert placer.release().irqs == [nic_irq]
    assert affinity(nic_irq) == before


def test_an_interrupt_that_cannot_go_back_yet_holds_up_nothing_else(placer, spawn, nic_irq):
    subject = spawn()
    members = {"rx": Members(irqs=on(nic_irq)), "loop": subject.whole()}
    before = affinity(nic_irq), mask(subject.pid)
    placer.apply(dict.fromkeys(members, on(3)), members)

    # The interrupt is quiet, so the move is still pending when its link goes down.
    sh("ip link set enet0 down")
    with suppress(Error):
        placer.release()
    assert mask(subject.pid) == before[1]
    sh("ip link set enet0 up")
    placer.release()
    assert affinity(nic_irq) == before[0]


def test_a_managed_interrupt_is_named_and_the_trial_undone(placer, spawn, nic_irq):
    queues = (path for path in Path("/sys/kernel/irq").glob("*/actions") if "-req.0" in path.read_text())
    managed, subject = int(next(queues).parent.name), spawn()
    members = {"rx": Members(irqs=on(nic_irq)), "disk": Members(irqs=on(managed)), "loop": subject.whole()}
    before = affinity(nic_irq), affinity(managed), mask(subject.pid)

    with pytest.raises(ImmovableIrq, match=rf"IRQ {managed} \(virtio\d+-req.0\) cannot be moved") as refusal:
        placer.apply(dict.fromkeys(members, on(3)), members)

    assert (refusal.value.irq, refusal.value.task) == (managed, "disk")
    assert (affinity(nic_irq), affinity(managed), mask(subject.pid)) == before


def test_a_kill_at_every_write_to_an_interrupt(spawn, run_dir, nic_irq):
    members, before = {"rx": Members(irqs=on(nic_irq))}, affinity(nic_irq)
    with Placer(run_dir) as placer:
        placer.apply({"rx": on(1)}, members)
        placer.accept()
    for number in count():
        killed = dies_at_write(number, Placer(run_dir), lambda placer: placer.apply({"rx": on(3)}, members))
        with Placer(run_dir) as placer:
            assert affinity(nic_irq) == {1}, number
            if not killed:
                placer.release()
                break
    assert affinity(nic_irq) == before
