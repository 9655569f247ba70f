"""The undo record on disk: a line of JSON that vouches for it, then the record as another."""

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rtaffinity.durable import write_atomically
from rtaffinity.errors import Error
from rtaffinity.model.problem import Placement
from rtaffinity.placement.kernel import Mask, format_mask, parse_mask, read_file
from rtaffinity.placement.record import (
    Bequests,
    BystanderEntry,
    CpusetEntry,
    IrqEntry,
    Original,
    ProcessEntry,
    Record,
    ThreadEntry,
    UnitEntry,
)

VERSION = 2
"""Format 1 lacks `running_ticks` and `cpus`."""


class Loaded(NamedTuple):
    record: Record
    remark: str | None = None
    lost: bool = False
    """There was a record of this boot, but no copy of it can be read."""


class Journal:
    """Nothing is synced: the record matters only while this kernel runs, and with it the page cache."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "undo.json"
        self._spare = run_dir / "undo.spare.json"
        self._boot_id = read_file("/proc/sys/kernel/random/boot_id").strip()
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
                    return Loaded(_decode(json.loads(body)), remark if damaged or stale else None)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise Error(f"cannot read the undo record {path}: {error.strerror}") from error
            except (ValueError, LookupError, TypeError, RecursionError):
                pass
            damaged = True
        if stale:
            return Loaded(Record(), f"dropped the undo record {stale}: it is from an earlier boot")
        remark = f"the undo record {self.path} and its spare copy are damaged"
        return Loaded(Record(), remark if damaged else None, lost=damaged)

    def save(self, record: Record) -> None:
        if record.is_empty:
            self._on_disk = None
            self._spare.unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)
            self.path.with_suffix(".new").unlink(missing_ok=True)
            return
        body = json.dumps(_encode(record), separators=(",", ":")).encode() + b"\n"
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


def _text(mask: Mask | None) -> str | None:
    return None if mask is None else format_mask(mask)


def _mask(text: str | None) -> Mask | None:
    return None if text is None else parse_mask(text)


def _placement_text(placement: Placement | None) -> dict[str, str] | None:
    return None if placement is None else {task: format_mask(cpus) for task, cpus in placement.items()}


def _placement(text: dict[str, str] | None) -> Placement | None:
    return None if text is None else {task: parse_mask(cpus) for task, cpus in text.items()}


def _bequests_text(bequests: Bequests) -> list[Any]:
    return [(format_mask(mask), format_mask(cpus), pinned) for mask, (cpus, pinned) in bequests.items()]


def _bequests(rows: list[Any]) -> Bequests:
    return {parse_mask(mask): Original(parse_mask(cpus), pinned) for mask, cpus, pinned in rows}


def _encode(record: Record) -> dict[str, Any]:
    def process(entry: ProcessEntry) -> dict[str, Any]:
        threads = [
            (tid, t.start_ticks, format_mask(t.original.cpus), t.original.pinned, t.task, _text(t.given))
            for tid, t in entry.threads.items()
        ]
        return vars(entry) | {"bequests": _bequests_text(entry.bequests), "threads": threads}

    def unit(entry: UnitEntry) -> dict[str, Any]:
        return vars(entry) | {"allowed_cpus": _text(entry.allowed_cpus), "pins": _text(entry.pins)}

    def cpuset(entry: CpusetEntry) -> dict[str, Any]:
        return vars(entry) | {
            "default": (_text(entry.default.cpus), entry.default.pinned),
            "unit": entry.unit and unit(entry.unit),
            "given": _text(entry.given),
            "bequests": _bequests_text(entry.bequests),
        }

    masks = [(tid, start, format_mask(mask)) for tid, (start, mask) in record.bystanders.masks.items()]
    return vars(record) | {
        "accepted": _placement_text(record.accepted),
        "trial": _placement_text(record.trial),
        "pins": _placement_text(record.pins),
        "cpus": _text(record.cpus),
        "processes": {pid: process(entry) for pid, entry in record.processes.items()},
        "cpusets": {path: cpuset(entry) for path, entry in record.cpusets.items()},
        "irqs": [
            (irq, e.actions, _text(e.original), e.task, _text(e.given)) for irq, e in record.irqs.items()
        ],
        "bystanders": vars(record.bystanders) | {"masks": masks},
    }


def _decode(data: Any) -> Record:
    def process(entry: Any) -> ProcessEntry:
        threads = {
            tid: ThreadEntry(start, Original(parse_mask(cpus), pinned), task, _mask(given))
            for tid, start, cpus, pinned, task, given in entry["threads"]
        }
        return ProcessEntry(**entry | {"bequests": _bequests(entry["bequests"]), "threads": threads})

    def unit(entry: Any) -> UnitEntry:
        return UnitEntry(
            **entry | {"allowed_cpus": _mask(entry["allowed_cpus"]), "pins": _mask(entry["pins"])}
        )

    def cpuset(entry: Any) -> CpusetEntry:
        cpus, pinned = entry["default"]
        return CpusetEntry(
            entry["task"],
            Original(parse_mask(cpus), pinned),
            entry["unit"] and unit(entry["unit"]),
            _mask(entry["given"]),
            _bequests(entry["bequests"]),
        )

    masks = {tid: (start, parse_mask(mask)) for tid, start, mask in data["bystanders"]["masks"]}
    parsed = {
        "accepted": _placement(data["accepted"]),
        "trial": _placement(data["trial"]),
        "pins": _placement(data["pins"]),
        "cpus": _mask(data.get("cpus", "")),
        "processes": {int(pid): process(entry) for pid, entry in data["processes"].items()},
        "cpusets": {path: cpuset(entry) for path, entry in data["cpusets"].items()},
        "irqs": {
            irq: IrqEntry(actions, parse_mask(original), task, _mask(given))
            for irq, actions, original, task, given in data["irqs"]
        },
        "bystanders": BystanderEntry(**data["bystanders"] | {"masks": masks}),
    }
    return Record(**data | parsed)
