"""Watches for others who change what we placed, and for CPUs that go from under it or return."""

import time

from rtaffinity.placement import Drift, DriftKind, Placer
from rtaffinity.tuning.plant import Cause, Upset

# A look reads every placed thread's mask. At rest, thousands of them are read less often.
_CPU_SHARE, _LONGEST_PAUSE_S = 0.003, 4.0


class Rivals:
    def __init__(self, placer: Placer) -> None:
        self.drift: list[Drift] = []
        self._placer = placer
        self._due_s = 0.0

    def is_due(self, now_s: float) -> bool:
        return bool(self.drift) or now_s >= self._due_s

    def look(self, now_s: float) -> tuple[list[Upset], set[str]]:
        """The drift that is new, and the tasks whose CPUs are online again."""
        started_s = time.thread_time()
        before, self.drift = self.drift, self._placer.drift()
        self._due_s = now_s + min((time.thread_time() - started_s) / _CPU_SHARE, _LONGEST_PAUSE_S)
        known = {(drift.task, drift.kind) for drift in before}
        new = [_upset(drift) for drift in self.drift if (drift.task, drift.kind) not in known]
        return new, _offline_tasks(before) - _offline_tasks(self.drift)


def _upset(drift: Drift) -> Upset:
    if drift.kind is DriftKind.OFFLINE:
        return Upset(Cause.HOST, drift.text)
    return Upset(Cause.RIVAL, f"someone else changed {drift}")


def _offline_tasks(drifts: list[Drift]) -> set[str]:
    return {drift.task for drift in drifts if drift.kind is DriftKind.OFFLINE}
