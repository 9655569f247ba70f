"""The requested affinity of interrupts."""

import errno
from pathlib import Path

from rtaffinity.errors import Error
from rtaffinity.placement.kernel import Mask, format_mask, read_cpus, read_file, write_file
from rtaffinity.placement.record import IrqEntry


class ImmovableIrq(Error):
    """The kernel manages this interrupt's CPUs itself. Plan around it."""

    def __init__(self, irq: int, task: str | None) -> None:
        super().__init__(
            f"IRQ {irq} ({actions(irq) or 'no handler'}) cannot be moved: the kernel manages its CPUs",
            "leave it out of the tasks",
        )
        self.irq = irq
        self.task = task


def affinity_file(irq: int) -> Path:
    return Path(f"/proc/irq/{irq}/smp_affinity_list")


def actions(irq: int) -> str:
    """Empty while the link is down."""
    try:
        return read_file(f"/sys/kernel/irq/{irq}/actions").strip()
    except FileNotFoundError:
        return ""


def affinity(irq: int) -> Mask | None:
    """None if there is no such interrupt."""
    try:
        return read_cpus(affinity_file(irq))
    except FileNotFoundError:
        return None


def is_same(irq: int, entry: IrqEntry) -> bool:
    now = actions(irq)
    return affinity(irq) is not None and (now == entry.actions or not now or not entry.actions)


def move(irq: int, cpus: Mask, task: str | None) -> None:
    try:
        write_file(affinity_file(irq), format_mask(cpus))
    except OSError as error:
        # From Linux 6.12 the file of such an interrupt is read-only; before, a write gives EIO.
        if error.errno in (errno.EIO, errno.EPERM) or not affinity_file(irq).stat().st_mode & 0o200:
            raise ImmovableIrq(irq, task) from error
        raise
    if (found := affinity(irq)) not in (cpus, None):
        # Without interrupt remapping, x86 makes a move only when the interrupt next fires.
        raise Error(f"an earlier move to CPUs {format_mask(found)} is still pending", "bring its link up")
