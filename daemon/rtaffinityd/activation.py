"""What systemd hands to the service, and what the service tells it. Without systemd all of it is idle."""

import os
import socket
import time
from typing import NamedTuple

from systemd import daemon


class Inherited(NamedTuple):
    operator: socket.socket | None
    latency: socket.socket | None


def inherited_sockets() -> Inherited:
    """The two differ in type, so they need no names."""
    sockets = {sock.type: sock for sock in (socket.socket(fileno=fd) for fd in daemon.listen_fds())}
    for sock in sockets.values():
        sock.set_inheritable(False)
    return Inherited(sockets.get(socket.SOCK_STREAM), sockets.get(socket.SOCK_DGRAM))


class Notifier:
    def __init__(self) -> None:
        self._watchdog_every_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 4e6
        self._watchdog_due_s = 0.0
        self._line = ""

    def ready(self) -> None:
        daemon.notify("READY=1")

    def reloading(self) -> None:
        daemon.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        daemon.notify("STOPPING=1")

    def alive(self, line: str, now_s: float) -> None:
        if line != self._line:
            self._line = line
            daemon.notify(f"STATUS={line}")
        if self._watchdog_every_s and now_s >= self._watchdog_due_s:
            self._watchdog_due_s = now_s + self._watchdog_every_s
            daemon.notify("WATCHDOG=1")
