"""The last moments of every CPU, in rings that the kernel overwrites. Times are in nanoseconds.

A busy CPU has too many events for Python. So they are decoded only around a late cycle, and only on the
CPUs that had a part in it.
"""

import errno
import resource
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from rtaffinity.latency.diagnosis import timeline
from rtaffinity.latency.diagnosis.forks import FORK, FORK_FIELDS, ForkHistory
from rtaffinity.latency.diagnosis.timeline import Event
from rtaffinity.latency.trace.ring import (
    RAW_OFFSET,
    RECORD_SAMPLE,
    SAMPLE_ID,
    TIME_OFFSET,
    TYPE_SOFTWARE,
    OverwrittenRing,
    PerfEvent,
    keep_registered,
)
from rtaffinity.linux.tracepoints import Tracepoint, read_tracepoints
from rtaffinity.model.causes import X86_VECTORS
from rtaffinity.model.members import Thread

_TRACEPOINTS = {
    "sched/sched_switch": (
        timeline.SWITCH,
        "prev_comm prev_pid prev_prio prev_state next_comm next_pid next_prio",
    ),
    "sched/sched_waking": (timeline.WAKING, "pid target_cpu"),
    "sched/sched_migrate_task": (timeline.MIGRATE, "pid orig_cpu dest_cpu"),
    "irq/irq_handler_entry": (timeline.IRQ, "name"),
    "irq/irq_handler_exit": (timeline.IRQ_EXIT, ""),
    **{f"irq_vectors/{vector}_entry": (timeline.IRQ, "") for vector in X86_VECTORS},
    **{f"irq_vectors/{vector}_exit": (timeline.IRQ_EXIT, "") for vector in X86_VECTORS},
    "irq/softirq_entry": (timeline.SOFTIRQ, "vec"),
    "irq/softirq_exit": (timeline.SOFTIRQ_EXIT, ""),
    "workqueue/workqueue_execute_start": (timeline.WORK, "function"),
    "workqueue/workqueue_execute_end": (timeline.WORK_EXIT, ""),
    "power/cpu_idle": (timeline.IDLE, "state"),
    "nmi/nmi_handler": (timeline.NMI, "delta_ns"),
}
_FIELDS = {name: ("common_pid", *fields.split()) for name, (_, fields) in _TRACEPOINTS.items()}
_FAULT_EVENTS = [PerfEvent(config, TYPE_SOFTWARE, SAMPLE_ID) for config in (2, 5, 6)]  # Start, minor, major.
_RECORD = struct.Struct("=I2xHqIH")  # Type, size, time, the size of the fields, and the tracepoint.
_CPU_BYTES = 16 << 20, 256 << 10, 4 << 20
"""Of all rings together, and the least and the most of one. 50,000 switches a second take 7 MiB of it."""
_FAULT_BYTES = 8 << 20, 16 << 10, 1 << 20
MAX_FAULT_THREADS = 256
_PROBE_BYTES = 512  # They hold the start of a whole record.
_LEAD_BYTES = 4096  # From before the start, to show what was going on by then.
_MOST_BYTES = 192 << 10  # About 3,000 events, which take Python 10 ms.


class RecordFormat:
    def __init__(self, name: str, tracepoint: Tracepoint) -> None:
        """Raises struct.error if the fields are in another order."""
        self.kind = _TRACEPOINTS[name][0]
        self.vector = name.partition("irq_vectors/")[2].removesuffix("_entry").encode()
        layout, position = f"={TIME_OFFSET}xq", TIME_OFFSET + 8
        for field in _FIELDS[name]:
            offset, size = tracepoint.fields[field]
            code = {1: "b", 2: "h", 4: "i", 8: "q"}.get(size, f"{size}s")
            layout += f"{RAW_OFFSET + offset - position}x{code.upper() if field == 'function' else code}"
            position = RAW_OFFSET + offset + size
        self.unpack, self.size = struct.Struct(layout).unpack_from, position


class EventHistory:
    def __init__(self, incarnations: Mapping[int, int], root: Path = Path("/")) -> None:
        """Raises OSError."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each event is an open file.
        self._formats: dict[int, RecordFormat] = {}
        tracepoints = read_tracepoints({**_FIELDS, FORK: FORK_FIELDS}, root, may_lack=True)
        self._release = keep_registered(tracepoint.id for tracepoint in tracepoints.values())
        self.forks = ForkHistory(tracepoints.pop(FORK, None))
        for name, tracepoint in tracepoints.items():
            with suppress(struct.error):  # As with one that is absent, its time is then unknown.
                self._formats[tracepoint.id] = RecordFormat(name, tracepoint)
        self._cpus: dict[int, tuple[OverwrittenRing, int]] = {}
        self._incarnations: Mapping[int, int] = {}
        self._faults: dict[Thread, OverwrittenRing] = {}
        try:
            self.follow_cpus(incarnations)
        except OSError:
            self.close()
            raise

    def follow_cpus(self, incarnations: Mapping[int, int]) -> None:
        """A CPU's number here changes each time that it comes online. Raises OSError."""
        if incarnations == self._incarnations:
            return
        for cpu in [cpu for cpu in self._cpus if incarnations.get(cpu) != self._incarnations.get(cpu)]:
            self._cpus.pop(cpu)[0].close()
            self.forks.close([cpu])
        self._incarnations, events = dict(incarnations), [PerfEvent(id_) for id_ in self._formats]
        for cpu in incarnations.keys() - self._cpus.keys():
            try:
                ring = OverwrittenRing(events, _share(len(incarnations), *_CPU_BYTES), cpu=cpu)
                self._cpus[cpu] = ring, time.monotonic_ns()
                self.forks.open(cpu)
            except OSError as error:
                if error.errno != errno.ENODEV:  # The CPU has just gone offline.
                    raise

    def follow_faults(self, threads: Iterable[Thread]) -> None:
        """A ring for each thread: on its CPU's, the faults of a neighbour would crowd out all else."""
        wanted = sorted(threads, key=lambda thread: (-thread.priority, thread.tid))[:MAX_FAULT_THREADS]
        for thread in self._faults.keys() - wanted:
            self._faults.pop(thread).close()
        for thread in set(wanted) - self._faults.keys():
            with suppress(OSError):  # It may have exited.
                size = _share(len(wanted), *_FAULT_BYTES)
                self._faults[thread] = OverwrittenRing(_FAULT_EVENTS, size, tid=thread.tid)

    def excerpt(self, start: int, end: int, in_all: bool = False) -> "Excerpt":
        """Its limit on size is for each CPU, or `in_all` for one who will decode them all."""
        sharing = len(self._cpus) if in_all and self._cpus else 1
        most = max(_MOST_BYTES // sharing // 8 * 8, 2 * _LEAD_BYTES)
        parts = {cpu: self._cut(ring, since, start, end, most) for cpu, (ring, since) in self._cpus.items()}
        return Excerpt(parts, self._formats, end)

    def faults(self, thread: Thread, start: int, end: int) -> tuple[list[tuple[int, int]], int]:
        """When the thread took page faults, and since when all of them are known."""
        if not (ring := self._faults.get(thread)):
            return [], start
        head = ring.head
        if _RECORD.unpack(ring.copy(head, 0, _RECORD.size))[2] < start:
            return [], start
        content = ring.copy(head, 0, ring.length(head))
        records = np.frombuffer(content, np.int64, ring.length(head) // 24 * 3).reshape(-1, 3)
        if not len(records):  # The thread has filled the whole ring meanwhile.
            return [], end
        since = max(start, int(records[-1, 1]))
        _, times, ids = records[(records[:, 1] >= since) & (records[:, 1] <= end)][::-1].T
        if len(times) < 2:
            return [], since
        is_start = ids == records[records[:, 2] > 0, 2].min()  # Ids count up as events are opened.
        pairs = np.flatnonzero(is_start[:-1] & ~is_start[1:])
        return _joined(times[pairs], times[pairs + 1]), since

    def close(self) -> None:
        for ring in (*self._faults.values(), *(ring for ring, _ in self._cpus.values())):
            ring.close()
        self.forks.close(self._cpus)
        self._cpus, self._faults = {}, {}
        self._release()

    def _cut(self, ring: OverwrittenRing, since: int, start: int, end: int, most: int) -> tuple[bytes, int]:
        """The records from the end back to the start, and since when they are whole."""
        head = ring.head
        length = ring.length(head)
        newest = self._find(ring, head, 0, length, end)
        limit = min(length, newest + most)
        oldest = min(limit, self._find(ring, head, newest, limit, start) + _PROBE_BYTES + _LEAD_BYTES)
        content = ring.copy(head, newest, oldest - newest)
        content = content[: max(0, ring.length(head) - newest)]
        if not any(content[-_PROBE_BYTES // 2 :]):  # No record is so long: the ring has yet to be filled.
            return content, since if content else end
        return content, max(since, _first_record(content[-_PROBE_BYTES:], self._formats)[1] or end)

    def _find(self, ring: OverwrittenRing, head: int, low: int, high: int, when: int) -> int:
        """An offset that is at most one probe before the newest record of that time or earlier."""
        while high - low > _PROBE_BYTES:
            middle = (low + high) // 16 * 8
            if _first_record(ring.copy(head, middle, _PROBE_BYTES), self._formats)[1] > when:
                low = middle
            else:
                high = middle
        return low


class Excerpt:
    """A copy of every CPU's records for a span of time."""

    def __init__(
        self, parts: Mapping[int, tuple[bytes, int]], formats: Mapping[int, RecordFormat], end: int
    ) -> None:
        self._parts, self._formats, self._end = parts, formats, end
        self._decoded: dict[int, list[Event]] = {}

    @property
    def cpus(self) -> Iterable[int]:
        return self._parts.keys()

    def whole_since(self, cpu: int) -> int:
        return self._parts[cpu][1] if cpu in self._parts else self._end

    def cpus_of(self, tid: int) -> list[int]:
        number = struct.pack("=i", tid)
        return [cpu for cpu, (content, _) in self._parts.items() if number in content]

    def on(self, cpu: int) -> list[Event]:
        if cpu not in self._decoded:
            self._decoded[cpu] = list(self._decode(self._parts[cpu][0]))[::-1] if cpu in self._parts else []
        return self._decoded[cpu]

    def _decode(self, content: bytes) -> Iterator[Event]:
        formats, read_header, length = self._formats, _RECORD.unpack_from, len(content)
        offset = _first_record(content, formats)[0]
        while offset + _RECORD.size <= length:
            type_, size, _, _, id_ = read_header(content, offset)
            if not size or offset + size > length:
                break
            if type_ == RECORD_SAMPLE and (form := formats.get(id_)) and size >= form.size:
                fields = form.unpack(content, offset)
                if form.kind != timeline.IRQ:
                    yield form.kind, *fields
                else:  # A name of any length is further on in the record, and the field says where.
                    name = form.vector or content[offset + RAW_OFFSET + (fields[2] & 0xFFFF) : offset + size]
                    yield timeline.IRQ, *fields[:2], name
            offset += size


def _first_record(content: bytes, formats: Mapping[int, RecordFormat]) -> tuple[int, int]:
    """Its offset and its time. Records have no marks between them, so it is known by its header."""
    offset = content.find(b"\x09\0\0\0")
    while 0 <= offset <= len(content) - _RECORD.size:
        _, size, when, raw_size, id_ = _RECORD.unpack_from(content, offset)
        if size == RAW_OFFSET + raw_size and id_ in formats and not offset % 8:
            return offset, when
        offset = content.find(b"\x09\0\0\0", offset + 1)
    return len(content), 0


def _joined(starts: np.ndarray, ends: np.ndarray) -> list[tuple[int, int]]:
    """The trap and the return lie outside the two events, and take about as long as a plain fault."""
    if not len(starts):
        return []
    ends = ends + int(np.median(ends - starts).clip(max=5000))
    breaks = np.flatnonzero(starts[1:] > ends[:-1])
    return list(zip(starts[np.r_[0, breaks + 1]].tolist(), ends[np.r_[breaks, -1]].tolist(), strict=True))


def _share(rings: int, in_all: int, least: int, most: int) -> int:
    return max(least, min(most, in_all >> (rings - 1).bit_length()))
