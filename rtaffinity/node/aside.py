"""Keeps rtaffinity's own threads off the CPUs of the critical tasks."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rtaffinity.model.members import Members


class Aside:
    def __init__(self) -> None:
        self._ours = self._current = frozenset(os.sched_getaffinity(0))

    def avoid(self, critical: Iterable[Members], children: Iterable[int] = ()) -> None:
        """A thread that may run wherever we may is not pinned, and there is no avoiding it."""
        taken: set[int] = set()
        for thread in (thread for members in critical for thread in members.threads):
            with suppress(OSError):
                mask = os.sched_getaffinity(thread.tid)
                taken |= set() if mask >= self._ours else mask
        self._move(self._ours - taken or self._ours, children)

    def close(self) -> None:
        self._move(self._ours, ())

    def _move(self, cpus: frozenset[int], children: Iterable[int]) -> None:
        if cpus != self._current:
            self._current = cpus
            for tid in (*(int(task.name) for task in Path("/proc/self/task").iterdir()), *children):
                with suppress(OSError):  # It has ended, or those CPUs are offline.
                    os.sched_setaffinity(tid, cpus)
