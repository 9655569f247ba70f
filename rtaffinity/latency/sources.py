"""All the latency sources of a configuration, behind one object for the loop to read."""

import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from rtaffinity.config.values import Source, SystemTest, TaskConfig
from rtaffinity.latency.inbox import Inbox
from rtaffinity.latency.reported import INTERVAL_S, Reported
from rtaffinity.latency.system_test import SystemTestRunner
from rtaffinity.model.batch import Batch
from rtaffinity.model.members import Members

SOCKET_NAME = "latency.sock"


class Sources:
    """Opens on entry only what the tasks need, and raises Error if it cannot.

    `owners` gives the tasks that a PID belongs to. `inherited` is the socket from systemd, and stays open.
    """

    def __init__(
        self,
        tasks: Sequence[TaskConfig],
        run_dir: Path,
        owners: Callable[[int], frozenset[str]],
        inherited: socket.socket | None = None,
    ) -> None:
        self._tasks = {task.name: task for task in tasks if task.latency}
        self._run_dir = run_dir
        self._owners = owners
        self._inherited = inherited
        self._members: Mapping[str, Members] = {}
        self._reported: Reported | None = None
        self._tests: dict[str, SystemTestRunner] = {}

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            if reporting := [name for name, task in self._tasks.items() if task.latency is Source.REPORTED]:
                inbox = Inbox(self._run_dir / SOCKET_NAME, self._inherited, cleanup)
                self._reported = Reported(reporting, inbox, self._owners)
            for name, task in self._tasks.items():
                if isinstance(task.latency, SystemTest):
                    self._tests[name] = cleanup.enter_context(closing(SystemTestRunner(name, task.latency)))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def interval_s(self) -> float:
        """How soon `read` is due again. It follows the rate of samples, so ask after each read."""
        return self._reported.interval_s if self._reported else INTERVAL_S

    @property
    def rejected(self) -> int:
        """Datagrams that were malformed or not believed."""
        return self._reported.rejected if self._reported else 0

    def filenos(self) -> list[int]:
        """Descriptors that call for a `read` when readable. They do not change while the sources are open."""
        return self._reported.filenos() if self._reported else []

    def follow(self, members: Mapping[str, Members]) -> None:
        """Say which threads each task has now."""
        self._members = members

    def read(self) -> dict[str, Batch]:
        """What is new, for the tasks that have anything. Never blocks."""
        batches = self._reported.read() if self._reported else {}
        for name, test in self._tests.items():
            if batch := test.read():
                batches[name] = batch
        return batches

    def start_window(self, seconds: float) -> None:
        """A new placement is in force: system tests start afresh, and run once."""
        for test in self._tests.values():
            test.start_window(seconds)

    def rest(self) -> None:
        """No trial is running: system tests repeat by their `every`."""
        for test in self._tests.values():
            test.rest()

    def failures(self) -> dict[str, str]:
        """Why a task has no samples, where that is known."""
        reasons = dict(self._reported.failures) if self._reported else {}
        return reasons | {name: test.failure for name, test in self._tests.items() if test.failure}

    def period_us(self, task: str) -> float | None:
        """The task's period, given or detected."""
        return self._tasks[task].period_us if task in self._tasks else None
