"""What systemd hands to the service, and what the service tells it. Without systemd all of it is idle."""

import os
import socket
import time
from contextlib import suppress

from systemd.daemon import listen_fds
from systemd.daemon import notify as sd_notify

_STEP_TIMEOUT_USEC = 30_000_000  # As the unit's WatchdogSec=, so a hang within a move is found as soon.
_WORKING_EVERY_S = 1.0


def notify(message: str) -> None:
    with suppress(OSError):  # A NOTIFY_SOCKET that nobody listens on must not break into a move.
        sd_notify(message)


def inherited_socket() -> socket.socket | None:
    """The operator socket, if systemd listens on our behalf."""
    descriptors = listen_fds()
    return socket.socket(fileno=descriptors[0]) if descriptors else None


class Notifier:
    def __init__(self) -> None:
        self._watchdog_every_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 4e6
        self._watchdog_due_s = self._working_due_s = 0.0
        self._line = ""

    def working(self) -> None:
        """A long move goes on. This puts off the watchdog, and the time limit of a start, reload or stop."""
        if (now_s := time.monotonic()) >= self._working_due_s:
            self._working_due_s = now_s + _WORKING_EVERY_S
            notify(f"EXTEND_TIMEOUT_USEC={_STEP_TIMEOUT_USEC}")

    def ready(self) -> None:
        notify("READY=1")

    def reloading(self) -> None:
        notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        notify("STOPPING=1\nSTATUS=")

    def failed(self, line: str) -> None:
        notify(f"STATUS={line}")

    def alive(self, line: str, now_s: float) -> None:
        if line != self._line:
            self._line = line
            notify(f"STATUS={line}")
        if self._watchdog_every_s and now_s >= self._watchdog_due_s:
            self._watchdog_due_s = now_s + self._watchdog_every_s
            notify("WATCHDOG=1")
