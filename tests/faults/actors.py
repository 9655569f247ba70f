"""The real entry points, forked from this process so that a run costs no imports, and doomed to a fault."""

import ctypes
import gc
import mmap
import os
import signal
import struct
import sys
import time
import traceback

import rtaffinityd.service  # noqa: F401
from rtaffinityd.main import main as daemon_main

import rtaffinity.cli.tuning  # noqa: F401
from rtaffinity.cli.main import main as rtaffinity_main
from tests.placement.faults import at_write

_libc = ctypes.CDLL(None)


def kill_after(delay_s):
    """A fault: the kernel sends SIGKILL that much later, whatever the process is doing by then."""

    def arm(_):
        timer, event = ctypes.c_void_p(), struct.pack("@Pi", 0, signal.SIGKILL).ljust(64, b"\0")
        assert _libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
        expiry = struct.pack("@4l", 0, 0, *divmod(1 + int(delay_s * 1e9), 10**9))
        assert _libc.timer_settime(timer, 0, expiry, None) == 0

    return arm


class Actor:
    """`fault` strikes at write `number`, counted over files, cgroups and masks."""

    def __init__(self, log, program, *arguments, number=-1, fault=None):
        self.status, self._mark = None, mmap.mmap(-1, 1)  # Shared with the child.
        self.pid = os.fork()
        if not self.pid:
            try:
                self._act(log, program, [*map(str, arguments)], number, fault)
            except SystemExit as end:
                os._exit(end.code or 0)
            except BaseException:
                traceback.print_exc()
            os._exit(70)

    @property
    def was_hit(self):
        return bool(self._mark[0])

    def has_ended(self):
        if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        return self.status is not None

    def stop(self, number):
        if self.status is None:
            os.kill(self.pid, number)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def _act(self, log, program, arguments, number, fault):
        gc.freeze()
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        sys.stdout = sys.stderr = open(2, "w", buffering=1)  # noqa: SIM115

        def strike(owner):
            self._mark[0] = 1
            fault(owner)

        with at_write(number, strike):
            {"rtaffinity": rtaffinity_main, "rtaffinityd": daemon_main}[program](arguments)
