"""The shield's part for the kernel's own work: interrupts, receive packet steering and unbound workqueues."""

import errno
from collections.abc import Iterator
from pathlib import Path

from rtaffinity.cpulist import format_cpu_mask
from rtaffinity.errors import Error
from rtaffinity.linux.files import numbers_in, read_cpus
from rtaffinity.linux.topology import read_isolated
from rtaffinity.model.settings import SHIELD
from rtaffinity.placement.actuator import DriftKind, Purpose, WritePass
from rtaffinity.placement.journal import MaskFile, UndoRecord
from rtaffinity.placement.kernel import Kernel, Mask, format_mask, parse_mask, write_file

_DEFAULT_IRQ = "proc/irq/default_smp_affinity"
_REFUSALS = (errno.EIO, errno.EPERM, errno.EACCES, errno.EINVAL)
WORKQUEUES = "sys/devices/virtual/workqueue/cpumask"


def irq_file(irq: int) -> str:
    return f"proc/irq/{irq}/smp_affinity"


def original_of(record: UndoRecord, name: str, found: Mask) -> Mask:
    """What a file that shows these CPUs would show without the shield. A new IRQ starts with the default."""
    files = record.shield.files if record.shield else {}
    entry = files.get(name) or (files.get(_DEFAULT_IRQ) if name.startswith("proc/irq/") else None)
    return parse_mask(entry.original) if entry and format_mask(found) in entry.given else found


class KernelMasks:
    """Each is a file with a hexadecimal mask, named by its path below the root."""

    def __init__(self, kernel: Kernel, record: UndoRecord) -> None:
        self._kernel, self._record = kernel, record
        self.left: dict[str, str] = {}
        self._due: dict[str, Mask] = {}
        self._fixed: set[str] = set()

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    @property
    def moved_irqs(self) -> int:
        files = self._record.shield.files if self._record.shield else {}
        return sum(name.endswith("/smp_affinity") for name, entry in files.items() if entry.given)

    def plan(self, shielded: Mask, insist: bool) -> None:
        """Enter the originals in the record. Without `insist`, what someone else has changed stays."""
        record, entry, self._due, self.left = self._record, self._record.shield, {}, {}
        assert entry
        is_wanted = SHIELD in record.settings and not entry.within
        if not (is_wanted or entry.files):
            return
        online = self._kernel.cpus()
        rest = online - shielded - read_isolated(self._kernel.root)
        of_tasks = {irq_file(n): one for n, one in record.irqs.items() if one.given}
        before, files = entry.files, {}
        for name, label, is_exempt in self._names():
            if name.endswith("/rps_cpus") and name not in before:
                self._follow_rename(before, name)
            if name in of_tasks:
                files[name] = MaskFile(format_mask(of_tasks[name].original))
            elif found := self._read(name):  # An empty mask steers no packets.
                target = original = original_of(record, name, found)
                if is_wanted and not is_exempt and original & shielded:
                    target = original - shielded if original & online - shielded else rest
                given = before[name].given if name in before else []
                files[name] = MaskFile(format_mask(original), [format_mask(found)] * (found != original))
                if target == found or name in self._fixed:
                    continue
                if given and found == original and not insist:
                    files[name].given = given
                    self.left[name] = f"{label} was put on CPUs {format_mask(found)} again by someone else"
                else:
                    files[name].given.append(format_mask(target))
                    self._due[name] = target
        entry.files = files

    def _follow_rename(self, files: dict[str, MaskFile], name: str) -> None:
        """An interface that is renamed keeps the mask that we gave it, and its entry must go along."""
        queue, found = name.partition("/queues/")[2], format_mask(self._read(name))
        alike = (old for old, file in files.items() if found in file.given and old.endswith(f"/{queue}"))
        if old := next((old for old in alike if not (self._kernel.root / old).exists()), None):
            files[name] = files.pop(old)

    def write(self, change: WritePass) -> None:
        due, self._due = self._due, {}
        for name, target in due.items():
            act = f"write CPUs {format_mask(target)} to {self._kernel.root / name}"
            with change.step(DriftKind.SHIELD, act):
                self._write(change, act, name, target)

    def _write(self, change: WritePass, act: str, name: str, target: Mask) -> None:
        assert self._record.shield
        entry, path = self._record.shield.files[name], self._kernel.root / name
        original, is_irq = parse_mask(entry.original), name.endswith("/smp_affinity")
        try:
            write_file(path, format_cpu_mask(target))
        except OSError as error:
            found = self._read(name)
            if is_irq and error.errno in _REFUSALS and (found == original or _refuses(path, found)):
                # The kernel manages it, or its chip takes no mask. A new one only seemed to inherit ours.
                entry.original, entry.given = format_mask(found), []
                self._fixed.add(name)
                return
            if found in (original, frozenset()):
                entry.given = []
            if path.exists():
                raise
            return
        found = self._read(name)
        if target != original:
            # A new interrupt may get only the online CPUs of the default.
            entry.given = sorted(map(format_mask, {target, found, found & self._kernel.cpus()}))
        elif found == original or not found:
            entry.given = []
            change.released.irqs += [int(path.parent.name)] if is_irq else []
        elif not is_irq:
            raise Error(f"it still shows CPUs {format_mask(found)}")
        elif change.purpose is not Purpose.TRIAL:
            # Without interrupt remapping, x86 makes a move only when the interrupt next fires.
            pending = f"an earlier move to CPUs {format_mask(found)} is still pending"
            change.fail(DriftKind.IRQ, act, Error(pending, "bring its link up"))

    def _names(self) -> Iterator[tuple[str, str, bool]]:
        """Each with its name in messages, and whether it belongs to a task or to its traffic."""
        root, record = self._kernel.root, self._record
        yield _DEFAULT_IRQ, "the default for new interrupts", False
        yield WORKQUEUES, "the unbound workqueues", False
        named = {irq for irq, entry in record.irqs.items() if entry.task in (record.in_force or {})}
        for irq in numbers_in(root / "proc/irq"):
            yield irq_file(irq), f"IRQ {irq}", irq in record.own_irqs or irq in named
        for path in root.glob("sys/class/net/*/queues/rx-*/rps_cpus"):
            interface = path.parts[-4]
            yield str(path.relative_to(root)), f"RPS of {interface}", interface in record.own_interfaces

    def _read(self, name: str) -> Mask:
        path = self._kernel.root / name
        # Newer kernels leave isolated partitions out of the workqueues' file, and show the request apart.
        requested = name == WORKQUEUES and read_cpus(f"{path}_requested", mask=True)
        return requested or read_cpus(path, mask=True)


def _refuses(path: Path, present: Mask) -> bool:
    """Whether an interrupt does not even take the CPUs that it has."""
    try:
        write_file(path, format_cpu_mask(present))
    except OSError as error:
        return error.errno in _REFUSALS
    return False
