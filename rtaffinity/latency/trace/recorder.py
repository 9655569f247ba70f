"""The scheduler events of chosen threads, from all CPUs, in the order of time."""

import errno
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rtaffinity.cpulist import parse_cpu_list
from rtaffinity.errors import Error
from rtaffinity.latency.trace import activations as kinds
from rtaffinity.latency.trace.activations import Event
from rtaffinity.latency.trace.ring import RAW_OFFSET, TIME_OFFSET, Overflow, Ring
from rtaffinity.latency.trace.tracepoints import among, cover, read_tracepoints

_CPUS = Path("/sys/devices/system/cpu")
_PID_NAMESPACE = Path("/proc/self/ns/pid")  # Absent without CONFIG_PID_NS.
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_TRACEPOINTS = {
    "sched/sched_switch": ("prev_pid", "prev_state", "next_pid"),
    "sched/sched_waking": ("pid", "common_flags"),
    "timer/hrtimer_start": ("common_pid", "softexpires"),
}
_RING_SHARES = (2, 1, 1)
_FIRST_BYTES_IN_ALL = 8 << 20
_SMALLEST_SHARE, _LARGEST_SHARE = 32 << 10, 2 << 20
_IN_INTERRUPT = 0x08 | 0x10  # TRACE_FLAG_HARDIRQ, TRACE_FLAG_SOFTIRQ
_PINNED = 0x02  # HRTIMER_MODE_PINNED: the tick's and the scheduler's own timers.
_ASLEEP, _UNINTERRUPTIBLE, _DEAD = 0xFF, 0x02, 0x10 | 0x20
_NOTHING = -1
_KIND_OF_STATE = np.array(
    [_NOTHING]
    + [
        kinds.EXIT if s & _DEAD else kinds.BLOCK if s & _UNINTERRUPTIBLE else kinds.SLEEP
        for s in range(1, 256)
    ]
)
_SECOND = 1_000_000_000
_OTHER_SOURCES = "or choose `latency: reported` or a command"

_Table = NDArray[np.int64]
"""Events as columns, with the rows: thread, kind, time, expiry."""


class Recorder:
    def __init__(self) -> None:
        self._rings: dict[int, list[Ring]] = {}
        self._shares: dict[int, int] = {}
        self._largest_share = _LARGEST_SHARE
        self._incarnations: dict[int, int] = {}
        self._records: list[list[bytes]] = [[] for _ in _TRACEPOINTS]
        self._record_sizes = [0] * len(_TRACEPOINTS)
        self._ranges: list[range] = []
        self._early: _Table = np.empty((4, 0), np.int64)
        self._clock_offsets = [0]
        self._read_at, self._most_bytes_a_share = time.monotonic_ns(), 0
        self.room_s = 0.0
        """How long the smallest ring would last at the busiest one's rate; 0 until events show a rate."""
        self._lost = False
        if _PID_NAMESPACE.exists() and _PID_NAMESPACE.stat().st_ino != _HOST_PID_NAMESPACE:
            raise Error(
                "cannot trace from inside a PID namespace: tracepoints name threads by the host's ids",
                f"share the host's (--pid=host), {_OTHER_SOURCES}",
            )
        try:
            self._tracepoints = read_tracepoints(*_TRACEPOINTS)
            self.check_cpus()
        except OSError as error:
            self.close()
            raise explain(error) from error
        self._lost = False

    def covers(self, tid: int) -> bool:
        return any(tid in ids for ids in self._ranges)

    def choose(self, tids: Collection[int]) -> None:
        """A filter cannot be changed, so each ring is replaced, with an overlap. Raises OSError."""
        earlier, self._ranges = self._ranges, cover(tids)
        try:
            for cpu in list(self._rings):
                self._open(cpu)
        except OSError:
            self._ranges, self._lost = [ids for ids in earlier if ids in self._ranges], True
            raise

    def check_cpus(self) -> None:
        """A CPU's events end when it goes offline, and do not come back with it. Raises OSError."""
        online = parse_cpu_list((_CPUS / "online").read_text())
        for cpu in self._rings.keys() - online:
            self._retire(cpu)
        share = max(
            _SMALLEST_SHARE, _FIRST_BYTES_IN_ALL // sum(_RING_SHARES) >> (len(online) - 1).bit_length()
        )
        for cpu in online:
            incarnation = 0
            with suppress(FileNotFoundError):  # Made anew each time that the CPU comes online.
                incarnation = (_CPUS / f"cpu{cpu}/topology").stat().st_ino
            if cpu not in self._rings or incarnation != self._incarnations[cpu]:
                self._lost = True
                self._shares.setdefault(cpu, share)
                self._open(cpu)
                self._incarnations[cpu] = incarnation

    def read(self, now: int) -> dict[int, Iterable[Event]] | None:
        """Each thread's events up to `now`, a time before this call. None if some were lost."""
        for cpu in list(self._rings):
            if self._drain(self._rings[cpu]) and self._shares[cpu] < self._largest_share:
                self._shares[cpu] = min(4 * self._shares[cpu], self._largest_share)
                with suppress(OSError):  # The smaller rings stay, and an overflow is reported.
                    self._open(cpu)
        span_s, busiest = (now - self._read_at) / _SECOND, self._most_bytes_a_share
        self.room_s = span_s * min(self._shares.values()) / busiest if busiest and not self._lost else 0.0
        self._read_at, self._most_bytes_a_share = now, 0
        table = np.concatenate([self._early, *self._decode()], axis=1)
        if self._lost:
            self._lost, self._early = False, table[:, :0]
            return None
        # A later event may have a cause that reached another CPU's ring after that was read.
        early = table[2] > now
        self._early = table[:, early]
        order = np.flatnonzero(~early & (table[1] != _NOTHING))
        if not len(order):
            return {}
        order = order[np.argsort(table[2, order], kind="stable")]
        table = table[:, order[np.argsort(table[0, order], kind="stable")]]
        ends = [*(np.flatnonzero(table[0, 1:] != table[0, :-1]) + 1).tolist(), len(order)]
        return {
            int(table[0, start]): zip(*table[1:, start:end].tolist(), strict=True)
            for start, end in zip([0, *ends], ends, strict=False)
        }

    def close(self) -> None:
        for cpu in list(self._rings):
            self._retire(cpu)

    def _open(self, cpu: int) -> None:
        conditions = (
            f"(prev_state&{_ASLEEP}&&{among('prev_pid', self._ranges)})||{among('next_pid', self._ranges)}",
            among("pid", self._ranges),
            f"{among('common_pid', self._ranges)}&&!(common_flags&{_IN_INTERRUPT})&&!(mode&{_PINNED})",
        )
        rings = []
        try:
            with ExitStack() as undo:
                for tracepoint, condition, shares in zip(
                    self._tracepoints, conditions, _RING_SHARES, strict=True
                ):
                    rings.append(Ring(tracepoint.id, cpu, condition, shares * self._shares[cpu]))
                    undo.callback(rings[-1].close)
                undo.pop_all()
        except OSError as error:
            if error.errno == errno.ENODEV:  # The CPU has just gone offline.
                self._retire(cpu)
            elif error.errno == errno.ENOMEM and self._shares[cpu] > _SMALLEST_SHARE:
                self._largest_share = self._shares[cpu] = self._shares[cpu] // 2
                self._open(cpu)
            else:
                raise
        else:
            self._retire(cpu)
            self._rings[cpu] = rings

    def _retire(self, cpu: int) -> None:
        rings = self._rings.pop(cpu, [])
        self._drain(rings)
        for ring in rings:
            ring.close()

    def _drain(self, rings: list[Ring]) -> bool:
        """True if a ring is too small for its rate."""
        crowded = False
        for index, ring in enumerate(rings):
            try:
                if records := ring.take():
                    self._records[index].append(records)
                    self._record_sizes[index] = ring.record_size
                    crowded |= len(records) > ring.size // 3
                    share = len(records) // _RING_SHARES[index]
                    self._most_bytes_a_share = max(self._most_bytes_a_share, share)
            except Overflow:
                self._lost = crowded = True
        return crowded

    def _decode(self) -> list[_Table]:
        switches, wakings, timers = (self._take_records(index) for index in range(len(_TRACEPOINTS)))
        tables = [np.zeros((4, len(records)), np.int64) for records in (switches, switches, wakings, timers)]
        sleeps, runs, wakes, alarms = tables
        sleeps[0], runs[0] = switches["prev_pid"], switches["next_pid"]
        sleeps[1] = _KIND_OF_STATE[switches["prev_state"] & _ASLEEP]
        runs[1] = np.where(runs[0], kinds.RUN, _NOTHING)  # Thread 0 is the idle task.
        sleeps[2] = runs[2] = switches["time"]
        wakes[0], wakes[2] = wakings["pid"], wakings["time"]
        wakes[1] = np.where(wakings["common_flags"] & _IN_INTERRUPT, kinds.WAKE_IN_INTERRUPT, kinds.WAKE)
        alarms[0], alarms[1], alarms[2] = timers["common_pid"], kinds.TIMER, timers["time"]
        alarms[3] = timers["softexpires"]
        self._make_monotonic(alarms[3], alarms[2])
        return tables

    def _take_records(self, index: int) -> NDArray[np.void]:
        fields = self._tracepoints[index].fields
        layout = tuple((name, *fields[name]) for name in list(_TRACEPOINTS.values())[index])
        records, self._records[index] = b"".join(self._records[index]), []
        return np.frombuffer(records, _record_type(layout, self._record_sizes[index]))

    def _make_monotonic(self, expiries: _Table, armed: _Table) -> None:
        """The record does not name the timer's clock. Take the one on which the expiry is nearest."""
        ahead = expiries - armed
        if np.abs(ahead).max(initial=0) < _SECOND:
            return
        offsets = [0]
        for clock in (time.CLOCK_REALTIME, time.CLOCK_TAI, time.CLOCK_BOOTTIME):
            offset = _clock_offset(clock)
            # Keep a known offset to the nanosecond, or periods would no longer be exact.
            offset = next((known for known in self._clock_offsets if abs(known - offset) < 20_000), offset)
            if all(abs(offset - other) > _SECOND for other in offsets):
                offsets.append(offset)
        self._clock_offsets = offsets
        expiries -= np.array(offsets)[np.abs(ahead[:, None] - np.array(offsets, float)).argmin(axis=1)]


def explain(error: OSError) -> Error:
    remedy = {
        errno.EPERM: "run as root with CAP_SYS_ADMIN, and let the system call perf_event_open through",
        errno.EMFILE: "raise the limit on open files (LimitNOFILE=) by three for each CPU",
        errno.ENOMEM: "grant CAP_IPC_LOCK or raise LimitMEMLOCK=",
    }.get(
        errno.EPERM if isinstance(error, PermissionError) else error.errno or 0,
        "use a kernel with CONFIG_PERF_EVENTS and CONFIG_EVENT_TRACING",
    )
    return Error(f"cannot trace the scheduler: {error.strerror}", f"{remedy}, {_OTHER_SOURCES}")


@cache
def _record_type(layout: tuple[tuple[str, int, int], ...], record_size: int) -> np.dtype[np.void]:
    names = ["time", *(name for name, _, _ in layout)]
    formats = ["i8", *(f"i{size}" if size > 1 else "u1" for _, _, size in layout)]
    offsets = [TIME_OFFSET, *(RAW_OFFSET + offset for _, offset, _ in layout)]
    size = record_size or max(offsets) + 8
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def _clock_offset(clock: int) -> int:
    readings = [(time.monotonic_ns(), time.clock_gettime_ns(clock), time.monotonic_ns()) for _ in range(3)]
    before, reading, after = min(readings, key=lambda times: times[2] - times[0])
    return reading - (before + after) // 2
