"""Reads latency, tasks, host and load, each as often as it needs, and makes ticks of them."""

import time

from rtaffinity.latency.sources import Sources
from rtaffinity.linux.counters import Counters, cheap_events
from rtaffinity.linux.load import LoadSampler
from rtaffinity.model.load import LoadSample, describe
from rtaffinity.model.problem import Role
from rtaffinity.node.view import View
from rtaffinity.tuning.machine import ChangeKind, Invalidation, Tick
from rtaffinity.tuning.phases.tracker import Tracker

TASKS_EVERY_S = 0.45  # Every fifth tick, with the little that each is late.
LOAD_EVERY_S = 0.95


class Sampler:
    def __init__(self, view: View, sources: Sources) -> None:
        self._view, self._sources = view, sources
        self._sampler, self.phases = LoadSampler(), Tracker()
        critical = {task.name for task in view.config.tasks if task.role is Role.CRITICAL}
        self._counters = Counters(critical, cheap_events())
        self._tasks_read_s = self._load_read_s = time.monotonic()
        self._own_cpu_s = time.process_time()
        self._named = {task.interface.name for task in view.config.tasks if task.interface}
        self._sampler.sample(view.members, self._load_read_s)
        sources.follow(view.members)

    def read_slow_parts(self) -> tuple[list[Invalidation], LoadSample | None]:
        """The tasks, the host and the load, where they are due."""
        now_s, sample = time.monotonic(), None
        if now_s - self._tasks_read_s < TASKS_EVERY_S:
            return [], None
        self._tasks_read_s = now_s
        changes = self._view.refresh_tasks()
        if now_s - self._load_read_s >= LOAD_EVERY_S:
            changes += self._view.refresh_host()
            sample = self._sample_load(now_s)
            counted = self._counters.read(self._view.members, now_s - sample.since_s)
            self._counters.admit(self._sampler, sample.usage)
            if change := self.phases.add(sample, now_s, counted):
                changes.append(Invalidation(ChangeKind.LOAD, f"the load changed: {change}"))
        self._sources.follow(self._view.members)
        return changes, sample

    def read_latency(self, with_stalls: bool) -> Tick:
        sources, now_s = self._sources, time.monotonic()
        batches, stalls_us = sources.read(), sources.stalls_us() if with_stalls else {}
        return Tick(now_s, batches, failures=sources.failures(), stalls_us=stalls_us, unix_s=time.time())

    def close(self) -> None:
        self._counters.close()

    def _sample_load(self, now_s: float) -> LoadSample:
        since_s, self._load_read_s = self._load_read_s, now_s
        # On a busy machine the tick's time is stale by now, and would skew this rate and the next.
        usage = self._sampler.sample(self._view.members, time.monotonic())
        # Containers' virtual interfaces come and go without end, and their traffic shows on a real one.
        nics = [nic for nic in self._view.host.interfaces.values() if nic.driver or nic.name in self._named]
        packets = {nic.name: nic.packets_hz or 0.0 for nic in nics}
        irqs = {nic.name: nic.interrupts_hz or 0.0 for nic in nics}
        before_s, self._own_cpu_s = self._own_cpu_s, time.process_time()
        own_running = (self._own_cpu_s - before_s) / (now_s - since_s)
        return LoadSample(since_s, usage, describe(usage, packets, irqs), own_running)
