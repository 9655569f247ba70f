"""What the daemon and its children cost."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


class Cost:
    def __init__(self) -> None:
        self.cpu_s = 0.0
        self.resident_bytes = 0
        self.started_s: float = psutil.Process().create_time()

    def measure(self) -> None:
        cpu_s, self.resident_bytes = 0.0, 0
        for pid in _family(os.getpid()):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                times = process.cpu_times()
                cpu_s += times.user + times.system + times.children_user + times.children_system
                self.resident_bytes += process.memory_info().rss
        # A grandchild that its parent never waited for takes its time with it, but a counter cannot fall.
        self.cpu_s = max(self.cpu_s, cpu_s)


def _family(pid: int) -> Iterator[int]:
    """psutil would read every process of the machine to find them."""
    yield pid
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            for child in (thread / "children").read_text().split():
                yield from _family(int(child))
