"""A second thread, which answers questions while the loop is busy with something long.

The two never work on the daemon's state at once. The loop holds `lock` at all times, except in blocks
that it marks as `covering`. Those change nothing that an answer walks through, and they include every
trial and undo. The stand-in only reads: a call that changes something waits for the loop.
"""

import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import RLock, Thread

from rtaffinity.tuning.plant import Decision

LONGEST_SILENCE_S = 0.5
# A reply gives up the interpreter at each system call, and by default waits 5 ms to get it back.
_SWITCH_INTERVAL_S = 0.0003


class StandIn:
    def __init__(self) -> None:
        self.lock = RLock()
        """Take it to touch a connection from within a covered block."""
        self._is_covering = self._is_closed = False
        self.lock.acquire()

    def start(self, descriptor: int, serve: Callable[[], None], note: Callable[[Decision], None]) -> None:
        """In covered blocks, `serve` is called when the descriptor is readable, and now and then."""
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        Thread(target=self._run, args=(descriptor, serve, note), name="stand-in", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    @contextmanager
    def covering(self) -> Iterator[None]:
        if self._is_covering:
            yield
            return
        self._is_covering = True
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()
            self._is_covering = False

    def _run(self, descriptor: int, serve: Callable[[], None], note: Callable[[Decision], None]) -> None:
        while True:
            with suppress(OSError):  # The descriptor is closed right after us.
                select.select([descriptor], [], [], LONGEST_SILENCE_S)
            started_s = time.thread_time()
            with self.lock:
                if self._is_closed:
                    return
                try:
                    serve()
                except Exception as error:  # Nothing would start this thread again.
                    note(Decision("error", f"a client got no answer: {error!r}"))
            time.sleep(time.thread_time() - started_s)  # A flood of calls leaves an undo half of the time.
