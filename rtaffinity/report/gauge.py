"""One figure for a whole placement, which the heat map and the progress chart show."""

from bisect import bisect_left
from collections.abc import Mapping

from rtaffinity.config.units import format_duration
from rtaffinity.explain.explanation import Explanation
from rtaffinity.policy.outcomes import NEARLY_BEST

STEPS = (0.8, 1.0, 1.25, 2.0, 4.0)  # Times the limit: where one shade ends and the next begins.


class Gauge:
    """The worst task's tail: in microseconds, or as a share of its deadline where deadlines differ."""

    def __init__(self, explanation: Explanation) -> None:
        trials = explanation.subject.experience.trials
        tasks = [one.task for one in explanation.standings]
        timed = [task for task in tasks if any(task.name in trial.latency_us for trial in trials)]
        deadlines_us = {task.name: task.deadline_us for task in tasks if task.deadline_us}
        self.has_deadline = bool(deadlines_us)
        self.is_relative = len(set(deadlines_us.values())) > 1
        self.tasks = list(deadlines_us) or [task.name for task in timed]
        self._scales = deadlines_us if self.is_relative else dict.fromkeys(self.tasks, 1.0)
        self.limit: float | None = 1.0 if self.is_relative else next(iter(deadlines_us.values()), None)
        """Up to this a placement is good. With no deadline it is the policy's own yardstick."""
        if not deadlines_us:
            accepted = [one for one in explanation.trials if one.accepted and one.latency_us]
            readings = (self.read(one.latency_us) for one in accepted or explanation.trials)
            self.limit = NEARLY_BEST * min(filter(None, readings), default=0) or None

    @property
    def title(self) -> str:
        if len(self.tasks) == 1:
            return f"the tail latency of {self.tasks[0]}"
        share = " as a share of its deadline" * self.is_relative
        return f"the tail latency of the worst of {len(self.tasks)} critical tasks{share}"

    def read(self, latency_us: Mapping[str, float]) -> float | None:
        """None unless every task that counts has a figure."""
        if not latency_us.keys() >= self._scales.keys():
            return None
        return max((latency_us[task] / scale for task, scale in self._scales.items()), default=None)

    def show(self, value: float) -> str:
        return f"{value:.0%}" if self.is_relative else format_duration(value)

    def brief(self, value: float) -> str:
        """For a small cell, whose legend gives the unit."""
        if self.is_relative:
            return f"{100 * value:.0f}"
        if value < 10:
            return f"{value:.1f}"
        return f"{value:.0f}" if value < 9999.5 else f"{value / 1e3:.0f}k"

    def shade(self, value: float) -> int:
        return bisect_left(STEPS, value / (self.limit or value))

    def bounds(self) -> list[float]:
        return [step * self.limit for step in STEPS] if self.limit else []
