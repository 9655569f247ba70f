"""Who started the latest threads. A short job has ended before anyone can ask /proc whose it was."""

import math
import struct
from collections.abc import Iterable, Iterator

from rtaffinity.latency.trace.ring import RAW_OFFSET, RECORD_SAMPLE, OverwrittenRing, PerfEvent
from rtaffinity.linux.tracepoints import Tracepoint

FORK, FORK_FIELDS = "sched/sched_process_fork", ("child_pid",)
_RING_BYTES = 64 << 10  # About 900 forks, and a whole page on every architecture.
_RECORD = struct.Struct("=I4xq4xH2xi")  # Type, time, the tracepoint, and the thread that was running.
_ID = struct.Struct("=i")


class ForkHistory:
    """A ring of its own on each CPU, since switches would soon overwrite the birth of a job."""

    def __init__(self, tracepoint: Tracepoint | None) -> None:
        """Without the tracepoint, it knows of no forks."""
        self._tracepoint = tracepoint
        self._rings: dict[int, OverwrittenRing] = {}

    def open(self, cpu: int) -> None:
        """Raises OSError."""
        if self._tracepoint:
            self._rings[cpu] = OverwrittenRing([PerfEvent(self._tracepoint.id)], _RING_BYTES, cpu=cpu)

    def close(self, cpus: Iterable[int]) -> None:
        for cpu in self._rings.keys() & cpus:
            self._rings.pop(cpu).close()

    def ancestors(self, tid: int) -> Iterator[int]:
        """The thread that started this one, then the one that started that, as far as the rings tell."""
        contents, born = [_content(ring) for ring in self._rings.values()], math.inf
        # An id may have been used before, so take the latest birth that precedes the child's.
        while births := [birth for birth in self._births(tid, contents) if birth[0] < born]:
            born, tid = max(births)
            yield tid

    def _births(self, tid: int, contents: Iterable[bytes]) -> Iterator[tuple[int, int]]:
        """The time and the parent of each thread with this id."""
        if not self._tracepoint:
            return
        number, offset = _ID.pack(tid), RAW_OFFSET + self._tracepoint.fields["child_pid"][0]
        for content in contents:
            at = offset - 1
            while (at := content.find(number, at + 1)) >= 0:
                type_, when, id_, parent = _RECORD.unpack_from(content, at - offset)
                if (type_, id_) == (RECORD_SAMPLE, self._tracepoint.id):
                    yield when, parent


def _content(ring: OverwrittenRing) -> bytes:
    head = ring.head
    return ring.copy(head, 0, ring.length(head))[: ring.length(head)]
