"""Diagnosis beside the latency sources: it takes their samples, and gives the causes of the late ones."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from statistics import median

import numpy as np

from rtaffinity.config.values import Source, TaskConfig
from rtaffinity.errors import Error
from rtaffinity.latency.diagnosis.diagnoser import Diagnoser
from rtaffinity.latency.diagnosis.explainer import Explainer
from rtaffinity.latency.diagnosis.facts import ContextReader
from rtaffinity.latency.diagnosis.faults import FaultTracing
from rtaffinity.latency.diagnosis.history import EventHistory
from rtaffinity.latency.diagnosis.survey import ObstacleSurvey
from rtaffinity.latency.trace.meter import ThreadSamples
from rtaffinity.latency.trace.recorder import remedy_for
from rtaffinity.latency.trace.tracer import Tracer
from rtaffinity.linux.procfs import Procfs
from rtaffinity.model.batch import Batch
from rtaffinity.model.causes import Findings
from rtaffinity.model.members import Members
from rtaffinity.model.tally import Histogram

_NOTHING = Findings()
_READS_KEPT = 8
_BEHIND_FOR_NS = 60_000_000_000


class Lateness:
    """Which of a task's samples are late. With no deadline, those are the ones beyond its percentile."""

    def __init__(self, task: TaskConfig) -> None:
        self._goal = task.goal
        self._histogram, self._samples = Histogram(), 0
        self.limit_us = self._goal.limit_us or 0.0

    def count(self, batch: Batch) -> int:
        if not self._goal.limit_us:
            self._histogram.add(batch.latency_us)
            self._samples += len(batch.latency_us)
            self.limit_us = self._histogram.largest_us(self._goal.allowance(self._samples) + 1)
        return int(np.count_nonzero(batch.latency_us > self.limit_us))


class Diagnosis:
    def __init__(self, tasks: Sequence[TaskConfig], tracer: Tracer) -> None:
        """Raises Error."""
        self._tracer = tracer
        self._lateness = {task.name: Lateness(task) for task in tasks}
        self._reporting = {task.name for task in tasks if task.latency is Source.REPORTED}
        self._counted: dict[str, Findings] = {}
        self._unread: deque[tuple[str, Batch, list[ThreadSamples]]] = deque(maxlen=_READS_KEPT * len(tasks))
        try:
            self._history = EventHistory(tracer.cpus)
        except OSError as error:
            raise Error(f"cannot record why cycles are late: {error.strerror}", remedy_for(error)) from error
        self._facts, self._faults = ContextReader(self._history.forks), FaultTracing(self._history, Procfs())
        self._explainer = Explainer(self._history, self._facts, self._faults, tracer.slack_ns)
        self._diagnoser = Diagnoser(self._explainer, self._faults)
        self._survey = ObstacleSurvey(self._history, self._facts)

    @property
    def is_behind(self) -> bool:
        """Whether events have lately been overwritten before they were asked for."""
        return 0 < self._explainer.overwritten_at > time.monotonic_ns() - _BEHIND_FOR_NS

    def note(self, batches: Mapping[str, Batch]) -> None:
        """Of the read that the tracer has just made."""
        for task, lateness in self._lateness.items():
            if not (batch := batches.get(task)) or not len(batch.latency_us):
                continue
            late, before = lateness.count(batch), self._counted.get(task, _NOTHING)
            self._counted[task] = Findings(before.samples + len(batch.latency_us), before.late + late)
            if late:
                threads = [] if task in self._reporting else self._tracer.latest(task)
                self._unread.append((task, batch, threads))

    def read(self, members: Mapping[str, Members], in_search: bool) -> dict[str, Findings]:
        with suppress(OSError):  # That CPU's time is then unknown.
            self._history.follow_cpus(self._tracer.cpus)
        traced, now = self._tracer.threads, time.monotonic_ns()
        self._facts.follow(members, traced, now)
        self._faults.follow(traced, now)
        self._explainer.follow(traced)
        findings, self._counted = self._counted, {}
        while self._unread:
            task, batch, threads = self._unread.popleft()
            limit_ns = 1000 * self._lateness[task].limit_us
            if task in self._reporting:
                threads = self._tracer.look_back(task)
                limit_ns = _traced_limit_ns(limit_ns, batch, threads)
            threads = [each for each in threads if each.thread in traced]
            found = self._diagnoser.explain(task, threads, limit_ns, hurry=in_search)
            findings[task] += replace(found, explained=min(found.explained, findings[task].late))
        if in_search:
            tasks = {task: self._tracer.threads_of(task) for task in self._lateness}
            for task, surveyed in self._survey.take(tasks).items():
                findings[task] = findings.get(task, _NOTHING) + surveyed
        return findings

    def close(self) -> None:
        self._history.close()


def _traced_limit_ns(limit_ns: float, reported: Batch, threads: Sequence[ThreadSamples]) -> float:
    """A program may report less than a response time, or more. A delay lengthens both by as much."""
    traced = [latency for thread in threads for latency in map(itemgetter(1), thread.samples)]
    latency_ns = 1000 * reported.latency_us
    on_time = latency_ns[latency_ns <= limit_ns]
    return median(traced) + limit_ns - float(np.median(on_time)) if traced and len(on_time) else limit_ns
