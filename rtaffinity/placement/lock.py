"""One writer for each run directory."""

import fcntl
import os
import struct
from pathlib import Path

from rtaffinity.errors import Error

_FLOCK = struct.Struct("@hhqqi0q")
# A POSIX lock names its holder and is not inherited, but does not keep its own process out.
_holders: dict[Path, int] = {}


class WriterBusy(Error):
    def __init__(self, run_dir: Path, pid: int) -> None:
        super().__init__(
            f"another rtaffinity (PID {pid}) is placing tasks from {run_dir}",
            "stop it or wait for it to finish",
        )
        self.pid = pid


class WriterLock:
    def __init__(self, run_dir: Path) -> None:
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
        while (holder := self._take()) is not None:
            if holder != os.getpid():
                os.close(self._descriptor)
                raise WriterBusy(run_dir, holder)
        _holders[self._run_dir] = os.getpid()

    def _take(self) -> int | None:
        """None on success, or the holder's PID: our own if it has let go meanwhile."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, os.getpid())
            return int(_FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_GETLK, question))[4])
        return None

    def close(self) -> None:
        del _holders[self._run_dir]
        os.close(self._descriptor)
