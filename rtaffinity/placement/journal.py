"""The undo record, its file, and the lock that allows it one writer.

The record holds all that is needed to go back, with no configuration, in a fresh process. It runs ahead of
the kernel: an entry is made before its change, and dropped only after the change is undone.
"""

import fcntl
import json
import os
import struct
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rtaffinity.codec import from_data, to_json
from rtaffinity.durable import write_atomically
from rtaffinity.errors import Error
from rtaffinity.model.settings import SettingValue
from rtaffinity.placement.kernel import Mask, format_mask, now_ticks, parse_mask, read_file

VERSION = 3

_FLOCK = struct.Struct("@hhqqi0q")
# A POSIX lock names its holder and is not inherited, but does not keep its own process out.
_holders: dict[Path, int] = {}
_PATIENCE_S = 60.0


class Original(NamedTuple):
    cpu_list: str
    """As text, which stays short on a machine with hundreds of CPUs."""
    pinned: bool
    """False if the thread had all of its cpuset, and so should follow that when it widens."""

    @classmethod
    def of(cls, mask: Mask, cpuset_cpus: Mask) -> "Original":
        return cls(format_mask(mask), pinned=not mask >= cpuset_cpus)

    @property
    def cpus(self) -> Mask:
        return parse_mask(self.cpu_list)


InheritedMasks = dict[str, Original]
"""A thread born with one of these CPU lists has it from us. Each maps to what it would have had instead."""


@dataclass(slots=True)
class ThreadEntry:
    start_ticks: int
    original: Original
    task: str | None = None
    given: Mask | None = None
    """The mask it has from us, if any."""


@dataclass
class ProcessEntry:
    """It lists unmanaged threads too, so that those born later can be told from them."""

    start_ticks: int
    process_group: int
    since_ticks: int
    """Children born before this inherited nothing from us."""
    service: str | None = None
    whole: str | None = None
    """The task that owns all its threads."""
    cpuset: str | None = None
    """The cgroup in `UndoRecord.cpusets` that it is meant to be in."""
    inherited: InheritedMasks = field(default_factory=dict)
    threads: dict[int, ThreadEntry] = field(default_factory=dict)
    container_cpus: str | None = None
    """What its container had when it was last placed."""

    def given_masks(self, pid: int) -> InheritedMasks:
        """Linux does not tell which thread made another, so the main thread is taken to have, if it fits."""
        masks = {t.given: t.original for t in reversed(self.threads.values()) if t.given is not None}
        if main := self.threads.get(pid):
            if main.given is None:
                masks.pop(main.original.cpus, None)
            else:
                masks[main.given] = main.original
        return {format_mask(mask): original for mask, original in masks.items()}


@dataclass
class UnitEntry:
    allowed_cpus: Mask
    """Its own AllowedCPUs; empty if it had none."""
    drop_in: str
    """The file that systemd writes when the property is set."""
    drop_in_text: str | None
    """What that file held before."""
    pins: Mask
    """Its CPUAffinity."""


@dataclass
class CpusetEntry:
    """A cpuset of our own, or that of a systemd unit."""

    task: str
    default: Original
    """What a process born in it would have had without us."""
    unit: UnitEntry | None = None
    given: Mask | None = None
    """None once it is being given up."""
    inherited: InheritedMasks = field(default_factory=dict)


@dataclass
class IrqEntry:
    actions: str
    """The names of its handlers. A driver reload can give the number to another device."""
    original: Mask
    task: str | None = None
    given: Mask | None = None


@dataclass
class SettingEntry:
    value: SettingValue
    files: dict[str, str]
    """The text for each path, so that a process that does not know the setting can write it again."""
    cpus: Mask = frozenset()
    """Those of the critical tasks, in the placement that it goes with."""


@dataclass
class FileEntry:
    setting: str
    original: str
    given: str | None = None
    found: str | None = None
    """The given text as the kernel showed it afterwards."""


@dataclass
class MaskFile:
    original: str
    given: list[str] = field(default_factory=list)
    """The CPU lists that it may have from the shield."""


@dataclass
class ShieldEntry:
    since_ticks: int
    """Threads born before this inherited nothing from it."""
    within: str | None = None
    shielded: list[Mask] = field(default_factory=list)
    """The CPUs that threads are kept off. There are several sets while the shield moves."""
    exclusive: Mask = frozenset()
    """The CPUs that kubelet has given to the critical tasks' containers."""
    threads: dict[int, tuple[int, Original]] = field(default_factory=dict)
    """Start time and original by thread id, also of those that did not have to move."""
    files: dict[str, MaskFile] = field(default_factory=dict)


@dataclass
class BystanderEntry:
    """The masks of threads that are not ours, on a kernel that may wipe them."""

    masks: dict[int, tuple[int, str]] = field(default_factory=dict)
    """Start time and CPU list by thread id, of those that cannot run everywhere."""
    surveyed_ticks: int = 0
    landmarks: list[int] = field(default_factory=list)
    """Inodes that change when something happens that wipes masks."""
    exposed: bool = False
    """We are doing such a thing now."""
    spills: bool = False
    """Only in formats 1 and 2: we turned the controller on, which may put new services on isolated CPUs."""


@dataclass
class UndoRecord:
    accepted: dict[str, Mask] | None = None
    trial: dict[str, Mask] | None = None
    accepted_settings: dict[str, SettingEntry] = field(default_factory=dict)
    trial_settings: dict[str, SettingEntry] = field(default_factory=dict)
    settled: bool = True
    """False while the kernel may lag behind this record."""
    since_ticks: int = field(default_factory=now_ticks)
    processes: dict[int, ProcessEntry] = field(default_factory=dict)
    cpusets: dict[str, CpusetEntry] = field(default_factory=dict)
    confined: frozenset[str] = frozenset()
    """The tasks whose cpusets may be narrowed."""
    pins: dict[str, Mask] = field(default_factory=dict)
    """By confined task, the CPUs that it has pinned itself to, and so may ask for after a restart."""
    cpus: Mask = frozenset()
    """Every CPU that has been online while something was placed. An undo must not lose one for good."""
    controllers: list[str] = field(default_factory=list)
    """The cgroups in whose `cgroup.subtree_control` we turned cpuset on, parents first."""
    irqs: dict[int, IrqEntry] = field(default_factory=dict)
    files: dict[str, FileEntry] = field(default_factory=dict)
    shield: ShieldEntry | None = None
    own_irqs: frozenset[int] = frozenset()
    own_interfaces: frozenset[str] = frozenset()
    """These carry the critical tasks' traffic, so the shield leaves them where they are."""
    bystanders: BystanderEntry = field(default_factory=BystanderEntry)

    @property
    def in_force(self) -> dict[str, Mask] | None:
        return self.accepted if self.trial is None else self.trial

    @property
    def settings(self) -> dict[str, SettingEntry]:
        return self.accepted_settings if self.trial is None else self.trial_settings

    @property
    def tasks(self) -> set[str]:
        return {*(self.accepted or ()), *(self.trial or ())}

    @property
    def is_empty(self) -> bool:
        held = self.processes or self.cpusets or self.controllers or self.irqs or self.files or self.shield
        return self.in_force is None and not held


class Loaded(NamedTuple):
    record: UndoRecord
    remark: str | None = None
    lost: bool = False
    """There was a record of this boot, but no copy of it can be read."""
    is_old: bool = False


class Journal:
    """The file is a line of JSON that vouches for the record, and then the record as another.

    Nothing is synced: the record matters only while this kernel runs, and with it the page cache.
    """

    def __init__(self, run_dir: Path, root: Path = Path("/")) -> None:
        self.path = run_dir / "undo.json"
        self._spare = run_dir / "undo.spare.json"
        self._boot_id = read_file(root / "proc/sys/kernel/random/boot_id").strip()
        self._on_disk: bytes | None = None

    def load(self) -> Loaded:
        damaged, stale = False, None
        for path in (self.path, self._spare):
            try:
                head, _, body = path.read_bytes().partition(b"\n")
                header = json.loads(head)
                if header["boot_id"] != self._boot_id:
                    stale = stale or path  # Or its header is damaged, which only the other copy can show.
                    continue
                if header["version"] > VERSION:
                    raise Error(
                        f"the undo record {path} has format {header['version']}, from a newer rtaffinity",
                        "run `rtaffinity release` with that version, or reboot",
                    )
                if header["crc32"] == zlib.crc32(body):
                    remark = f"the undo record {self.path} is damaged, so its spare copy was used"
                    data = json.loads(body)
                    if is_old := isinstance(data["irqs"], list):  # The checksum does not cover the version.
                        _upgrade(data)
                    record = from_data(data, UndoRecord)
                    return Loaded(record, remark if damaged or stale else None, is_old=is_old)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise Error(f"cannot read the undo record {path}: {error.strerror}") from error
            except (ValueError, LookupError, TypeError, RecursionError):
                pass
            damaged = True
        if stale:
            return Loaded(UndoRecord(), f"dropped the undo record {stale}: it is from an earlier boot")
        remark = f"the undo record {self.path} and its spare copy are damaged"
        return Loaded(UndoRecord(), remark if damaged else None, lost=damaged)

    def save(self, record: UndoRecord) -> None:
        if record.is_empty:
            self._on_disk = None
            self._spare.unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)
            self.path.with_suffix(".new").unlink(missing_ok=True)
            return
        body = to_json(record).encode() + b"\n"
        if body == self._on_disk:
            return
        self._on_disk = None
        header = {"version": VERSION, "boot_id": self._boot_id, "crc32": zlib.crc32(body)}
        content = json.dumps(header).encode() + b"\n" + body
        draft = self.path.with_suffix(".new")
        write_atomically(self.path, content, draft)
        try:
            write_atomically(self._spare, content, draft)
        except OSError:
            with suppress(OSError):
                self._spare.unlink()  # A stale copy would mislead.
        self._on_disk = body


def _upgrade(data: Any) -> None:
    """Formats 1 and 2 have every mask as a CPU list, and rows where format 3 has dictionaries."""

    def parse(entry: Any, *keys: str) -> None:
        entry.update({key: parse_mask(entry[key]) for key in keys if entry.get(key) is not None})

    for process in data["processes"].values():
        process["threads"] = {
            str(tid): {
                "start_ticks": start,
                "original": original,
                "task": task,
                "given": given and parse_mask(given),
            }
            for tid, start, *original, task, given in process["threads"]
        }
    for entry in (*data["processes"].values(), *data["cpusets"].values()):
        entry["inherited"] = {mask: original for mask, *original in entry["bequests"]}
        parse(entry, "given")
        parse(entry.get("unit") or {}, "allowed_cpus", "pins")
    data["irqs"] = {
        str(irq): {
            "actions": actions,
            "original": parse_mask(was),
            "task": task,
            "given": given and parse_mask(given),
        }
        for irq, actions, was, task, given in data["irqs"]
    }
    for masks in filter(None, (data["accepted"], data["trial"], data["pins"])):
        parse(masks, *masks)
    parse(data, "cpus")
    data["bystanders"]["masks"] = {str(tid): rest for tid, *rest in data["bystanders"]["masks"]}


class WriterBusy(Error):
    def __init__(self, run_dir: Path, pid: int) -> None:
        super().__init__(
            f"another rtaffinity (PID {pid}) is placing tasks from {run_dir}",
            "stop it or wait for it to finish",
        )
        self.pid = pid


class WriterLock:
    """Whoever holds it `briefly` is waited for. That shows as a lock on one byte, not on the whole file."""

    def __init__(self, run_dir: Path, briefly: bool = False) -> None:
        self._run_dir = run_dir.resolve()
        if _holders.get(self._run_dir) == os.getpid():
            raise WriterBusy(run_dir, os.getpid())
        try:
            run_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
            # Whoever can read the file can lock it, and so keep the writer out.
            self._descriptor = os.open(run_dir / "writer.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise Error(
                f"cannot keep an undo record in {run_dir}: {error.strerror}",
                "run as root, or set RTAFFINITY_RUN_DIR to a folder that you can write",
            ) from error
        give_up = time.monotonic() + _PATIENCE_S
        while not self._take(length=int(briefly)):
            question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            kind, _, _, length, pid = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_GETLK, question))
            if kind != fcntl.F_UNLCK and (not length or time.monotonic() > give_up):
                os.close(self._descriptor)
                raise WriterBusy(run_dir, pid)
            time.sleep(0.01)
        _holders[self._run_dir] = os.getpid()

    def _take(self, length: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, length)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close(self) -> None:
        del _holders[self._run_dir]
        os.close(self._descriptor)
