"""One writer for each run directory."""

import fcntl
import os
import struct
import time
from pathlib import Path

from rtaffinity.errors import Error

_FLOCK = struct.Struct("@hhqqi0q")
# A POSIX lock names its holder and is not inherited, but does not keep its own process out.
_holders: dict[Path, int] = {}
_PATIENCE_S = 60.0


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
