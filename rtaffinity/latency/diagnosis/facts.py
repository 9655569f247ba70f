"""What /proc and /sys add to the scheduler's events: quotas, idle states, and whose thread a culprit is."""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rtaffinity.cpulist import parse_cpu_list
from rtaffinity.latency.diagnosis.analysis import Circumstances
from rtaffinity.latency.diagnosis.forks import ForkHistory
from rtaffinity.linux.cgroups import ContainerNames, parse_cgroups
from rtaffinity.linux.files import numbers_in
from rtaffinity.linux.procfs import Procfs, function_at
from rtaffinity.linux.quota import Quota, find_quotas
from rtaffinity.linux.topology import CPUS, read_idle_states, read_tickless
from rtaffinity.model.causes import Cause
from rtaffinity.model.members import Members, Thread

_CLOCK_MONOTONIC_COARSE = 6  # Its resolution is the timer tick.
_FIND_QUOTAS_NS, _READ_QUOTAS_NS = 5_000_000_000, 90_000_000
_READINGS_KEPT = 30
_NOTEWORTHY = 0.02  # Of an episode's excess. Less is the jitter of the usual, and blames nobody.


class ContextReader:
    def __init__(self, forks: ForkHistory, root: Path = Path("/")) -> None:
        self._forks = forks
        self._root, self._procfs, self._containers = root, Procfs(root), ContainerNames(root)
        idle_states = {
            (cpu, state.number): (state.name, 1000 * state.exit_us)
            for cpu in numbers_in(root / CPUS, "cpu")
            for state in read_idle_states(root, cpu)
        }
        tick_ns = round(1e9 * time.clock_getres(_CLOCK_MONOTONIC_COARSE))
        self.machine = Circumstances(idle_states=idle_states, tick_ns=tick_ns, tickless=read_tickless(root))
        self._members: Mapping[str, Members] = {}
        self._quotas: dict[int, list[Quota]] = {}
        self._throttled: dict[Quota, deque[tuple[int, int]]] = {}
        self._found = self._read = 0

    def follow(self, members: Mapping[str, Members], threads: Iterable[Thread], now: int) -> None:
        """A quota tells only its total, so that of these threads must be known from before a late cycle."""
        self._members = members
        if now - self._read < _READ_QUOTAS_NS:
            return
        if now - self._found > _FIND_QUOTAS_NS:
            self._found, self._quotas = now, {}
        known, self._read = self._quotas, now
        self._quotas = {
            pid: known[pid]
            if pid in known
            else find_quotas(parse_cgroups(self._procfs.cgroups(pid)), self._root)
            for pid in {thread.pid for thread in threads if not thread.priority}
        }
        self._throttled = {
            quota: self._throttled.get(quota) or deque(maxlen=_READINGS_KEPT)
            for quotas in self._quotas.values()
            for quota in quotas
        }
        for quota, readings in self._throttled.items():
            readings.append((now, quota.throttled_ns()))

    def of(self, thread: Thread, since: int) -> Circumstances:
        def throttled_ns(quota: Quota) -> int:
            readings = self._throttled[quota]
            before = next((total for when, total in reversed(readings) if when <= since), readings[0][1])
            return quota.throttled_ns() - before

        quotas = ((throttled_ns(quota), str(quota)) for quota in self._quotas.get(thread.pid, ()))
        held_ns, name = max(quotas, default=(0, None))
        return replace(self.machine, quota=name, throttled_ns=held_ns)

    def named(self, causes: Sequence[Cause]) -> list[Cause]:
        """The noteworthy ones, each with its culprit's process and task."""
        least_us = _NOTEWORTHY * sum(cause.excess_us for cause in causes)
        return [
            replace(self._identify(cause), delayed_by=tuple(self.named(cause.delayed_by)))
            for cause in causes
            if cause.excess_us >= least_us
        ]

    def function_name(self, address: int) -> str | None:
        return function_at(address, self._root)

    def _identify(self, cause: Cause) -> Cause:
        """Add what /proc has of a culprit that is a thread or, if that has ended, of whoever started it."""
        if not (tid := cause.tid):
            return cause
        if thread := self._living(tid):
            # The events have the priority that a PI mutex lends it.
            cause = replace(cause, culprit=cause.culprit or thread.name, priority=thread.priority)
            task = self._task_of(tid, thread.pid)
        elif thread := next(filter(None, map(self._living, self._forks.ancestors(tid))), None):
            cause, task = replace(cause, started_by=thread.name), self._task_of(tid, None)
            # A job begins on its parent's CPUs. If it stayed on them, moving the parent moves the next one.
            if cause.cpu in parse_cpu_list("".join(self._procfs.status(thread.tid, "Cpus_allowed_list"))):
                task = task or self._task_of(thread.tid, thread.pid)
        else:
            return replace(cause, task=self._task_of(tid, None))
        return replace(cause, task=task, pid=thread.pid, **self._containers.owner_of(thread.pid)._asdict())

    def _living(self, tid: int) -> Thread | None:
        pid = self._procfs.process_of(tid)
        return self._procfs.thread(pid, tid) if pid else None

    def _task_of(self, tid: int, pid: int | None) -> str | None:
        for task, members in self._members.items():
            if pid in members.whole_pids or any(thread.tid == tid for thread in members.threads):
                return task
        return None
