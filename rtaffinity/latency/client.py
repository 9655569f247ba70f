"""Report a loop's own latency to the daemon. This file needs only the standard library and may be copied.

with Reporter("control") as reporter:
    while running:
        ...
        reporter.record(latency_us)
"""

import os
import socket
import time
from array import array

_SEND_EVERY_S = 0.02
_STALE_AFTER_S = 1.0
_LINES_PER_DATAGRAM = 128
_DATAGRAMS_PER_SEND = 4  # Bounds the time that one call takes from the loop.
_MAX_LATENCY_US = 1e12
_MAX_NAME_BYTES = 255


class Reporter:
    """Sends one task's samples in batches and never blocks. Give each thread its own.

    What the socket does not take waits in a fixed ring of `capacity` samples, for a second at most.
    The daemon is told how many were dropped, so that a gap cannot pass for a good window.
    """

    def __init__(self, task: str, path: str | os.PathLike[str] | None = None, capacity: int = 8192) -> None:
        if not task.strip() or not task.isprintable() or len(task.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"{task!r} is not a task name: one line of 1 to {_MAX_NAME_BYTES} bytes")
        if capacity < 1:
            raise ValueError(f"the capacity must be at least 1, not {capacity}")
        run_dir = os.environ.get("RTAFFINITY_RUN_DIR") or "/run/rtaffinity"
        self._path = os.fspath(path or f"{run_dir}/latency.sock")
        self._task = task.encode()
        self._capacity = capacity
        self._latency_us = array("d", [0.0]) * capacity
        self._recorded_s = array("d", [0.0]) * capacity
        self._oldest = self._next = 0
        self._untold_drops = 0
        self._refused = False
        self._send_at_s = 0.0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self.dropped = 0
        """Samples that will never reach the daemon."""

    @property
    def pending(self) -> int:
        """Samples that wait to be sent."""
        return self._next - self._oldest

    def record(self, latency_us: float) -> None:
        """Add a sample. Being early counts as 0; NaN counts as a dropped sample."""
        now_s = time.monotonic()
        if latency_us != latency_us:
            self._count_drop()
        else:
            if self.pending == self._capacity:
                self._drop_oldest()
            slot = self._next % self._capacity
            self._latency_us[slot] = min(max(0.0, latency_us), _MAX_LATENCY_US)
            self._recorded_s[slot] = now_s
            self._next += 1
        if now_s >= self._send_at_s or (self.pending >= _LINES_PER_DATAGRAM and not self._refused):
            self._send(_DATAGRAMS_PER_SEND)

    def flush(self) -> bool:
        """Send what waits, as a loop should before it pauses. True if nothing is left."""
        self._send(self._capacity)
        return not self.pending

    def close(self) -> None:
        self.flush()
        self._socket.close()

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, datagrams: int) -> None:
        now_s = time.monotonic()
        self._send_at_s = now_s + _SEND_EVERY_S
        if self._refused:
            while self.pending and self._recorded_s[self._oldest % self._capacity] < now_s - _STALE_AFTER_S:
                self._drop_oldest()
        for _ in range(datagrams):
            if not (self.pending or self._untold_drops) or not self._send_datagram():
                return

    def _send_datagram(self) -> bool:
        batch = range(self._oldest, min(self._next, self._oldest + _LINES_PER_DATAGRAM))
        lines = [b"%s %.3f\n" % (self._task, self._latency_us[i % self._capacity]) for i in batch]
        if self._untold_drops:
            lines.insert(0, b"%s lost=%d\n" % (self._task, self._untold_drops))
        try:
            self._socket.sendto(b"".join(lines), self._path)
        except OSError as error:
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                self._untold_drops = 0  # No daemon is measuring, so no window has a gap.
            self._refused = True
            return False
        self._oldest, self._untold_drops, self._refused = batch.stop, 0, False
        return True

    def _drop_oldest(self) -> None:
        self._oldest += 1
        self._count_drop()

    def _count_drop(self) -> None:
        self.dropped += 1
        self._untold_drops += 1
