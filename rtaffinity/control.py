"""The client of the daemon's varlink socket. It loads only the standard library, so commands start fast."""

import errno
import json
import socket
import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rtaffinity import paths
from rtaffinity.errors import Error

INTERFACE = "io.rtaffinity.control"
SOCKET_NAME = "control.sock"
MAX_REASON_CHARACTERS = 500
PATIENCE_S = 20  # Socket activation may have to start the daemon first.

Reply = dict[str, Any]


class NoDaemon(Error):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"no daemon is running: nothing listens on {path}",
            "start it with `systemctl start rtaffinityd` or `rtaffinityd --config FILE`",
        )


class DaemonGone(Error):
    def __init__(self) -> None:
        super().__init__("the daemon stopped, or closed the connection", "see `systemctl status rtaffinityd`")


def is_listening(path: Path | None = None) -> bool:
    """Whether the daemon, or systemd on its behalf, holds the socket.

    A real connection would make systemd start the service. One of the wrong type never gets that far.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe, suppress(OSError):
        return probe.connect_ex(str(path or paths.run_dir() / SOCKET_NAME)) == errno.EPROTOTYPE
    return False


def is_daemon(writer_pid: int) -> bool:
    """Whether the lock's holder answers on the socket. It may be a `tune` beside a stopped service."""
    with suppress(OSError):  # From another PID namespace it cannot be seen.
        if b"rtaffinityd" not in Path(f"/proc/{writer_pid}/cmdline").read_bytes():
            return False
    return is_listening()


def call(method: str, *, patience_s: int = PATIENCE_S, **parameters: object) -> Reply:
    return next(_exchange(method, parameters, False, patience_s))


def follow(method: str, **parameters: object) -> Iterator[Reply]:
    """The replies to a call with `more`. The daemon sends one at least every second."""
    return _exchange(method, parameters, True, PATIENCE_S)


def _exchange(method: str, parameters: Reply, more: bool, patience_s: int) -> Iterator[Reply]:
    request = {"method": f"{INTERFACE}.{method}", "parameters": parameters, "more": more}
    try:
        with closing(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)) as daemon:
            _connect(daemon, patience_s)
            daemon.sendall(json.dumps(request).encode() + b"\0")
            for message in _messages(daemon):
                if "error" in message:
                    details = message.get("parameters", {})
                    unexplained = f"the daemon answered {message['error']} {json.dumps(details)}"
                    raise Error(details.get("message", unexplained), details.get("remedy"))
                yield message["parameters"]
                if not message.get("continues"):
                    return
    except (TimeoutError, BlockingIOError):
        remedy = "see `systemctl status rtaffinityd`"
        raise Error(f"the daemon did not answer within {patience_s} s", remedy) from None
    except ConnectionError:
        raise DaemonGone from None


def _connect(daemon: socket.socket, patience_s: int) -> None:
    path = paths.run_dir() / SOCKET_NAME
    # Python's own timeout would fail at once on a full backlog, where the kernel's waits for a turn.
    daemon.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("@qq", patience_s, 0))
    try:
        daemon.connect(str(path))
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raise NoDaemon(path) from None
    except BlockingIOError:
        raise
    except OSError as error:
        remedy = "run as root" if isinstance(error, PermissionError) else "check RTAFFINITY_RUN_DIR"
        raise Error(f"cannot connect to {path}: {error.strerror or error}", remedy) from None
    daemon.settimeout(patience_s)


def _messages(daemon: socket.socket) -> Iterator[Reply]:
    unfinished = bytearray()
    while received := daemon.recv(1 << 16):
        *ends, rest = received.split(b"\0")
        for end in ends:
            yield json.loads(unfinished + end)
            unfinished.clear()
        unfinished += rest
    raise DaemonGone
