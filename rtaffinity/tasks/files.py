"""Files that a selector names, and that change under it: pid files and links to programs."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from rtaffinity.tasks.globs import compile_globs
from rtaffinity.tasks.procfs import Procfs, age_s

Version = tuple[int, int, int] | None
Identity = tuple[int, int]
"""A process's id and start time."""

_TIMESTAMP_SLACK_S = 1.0
_PID = re.compile(r"\s*([0-9]{1,9})(?!\S)")


def version_of(path: Path) -> Version:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino, status.st_size


def identify(procfs: Procfs, pid: int) -> Identity | None:
    stat = procfs.stat(pid, pid)
    return (pid, stat.start_ticks) if stat else None


class Pidfile:
    """Each version of the file is bound to one process, so a later holder of its PID is never taken."""

    def __init__(self, procfs: Procfs, path: Path) -> None:
        self.process: Identity | None = None
        self._procfs = procfs
        self._path = path
        self._version: Version = None

    def refresh(self) -> bool:
        """Returns whether the file names another process now."""
        version = version_of(self._path)
        if version == self._version:
            return False
        self._version, before = version, self.process
        self.process = self._read(written_at_s=version[0] / 1e9) if version else None
        return self.process != before

    def _read(self, written_at_s: float) -> Identity | None:
        content = b""
        with suppress(OSError):
            if self._path.is_file():  # Opening a FIFO would block.
                with self._path.open("rb") as file:
                    content = file.read(64)
        pid = _PID.match(content.decode("utf-8-sig", errors="replace"))
        process = identify(self._procfs, int(pid[1])) if pid else None
        if process is None:
            return None
        file_age_s = time.time() - written_at_s
        # /run starts empty, so a file there that seems older than the boot only shows that the clock was
        # set since, as it is on every board with no battery.
        has_clock_stepped = file_age_s > age_s(0) and self._path.resolve().is_relative_to("/run")
        is_stale = file_age_s > age_s(process[1]) + _TIMESTAMP_SLACK_S
        return None if is_stale and not has_clock_stepped else process


class Program:
    """An `exe` glob. The kernel shows paths with their links resolved, so the glob's links are resolved too.

    Earlier targets stay valid: after an upgrade turns the link, the old program is still running.
    """

    def __init__(self, glob: str) -> None:
        self._glob = glob
        self._targets = {glob if "/" in glob else f"*/{glob}"}
        self._fixed_part = Path(re.sub(r"[^/]*[*?[].*", "", glob))
        self._version: Version = None
        self.pattern = compile_globs(*self._targets)

    def refresh(self) -> bool:
        """Returns whether the glob leads somewhere new."""
        if "/" not in self._glob or (version := version_of(self._fixed_part)) == self._version:
            return False
        self._version = version
        target = os.path.realpath(self._glob)
        if target in self._targets:
            return False
        self._targets.add(target)
        self.pattern = compile_globs(*self._targets)
        return True
