"""The figures behind the pages' charts, and the filling in of the templates that draw them.

Places on an axis are percentages, so that a chart fits any width while its text keeps its size.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rtaffinity.cli.explain.headline import show_goal, show_late
from rtaffinity.cli.explain.subject import Subject, TrialRow
from rtaffinity.config.units import format_duration, show_us
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.model.goal import Goal
from rtaffinity.model.problem import Cpu, Kind, Placement, Problem, Role, Task
from rtaffinity.model.relations import Level, groups
from rtaffinity.model.search_record import Buckets
from rtaffinity.text import count, first_of, grouped, printable, show_assignment

MAX_TICKS = 6
_FASTEST_SHOWN = 0.02  # The quickest samples may lie decades below the rest, and say nothing of the tail.
STEPS = (0.8, 1.0, 1.25, 2.0, 4.0)  # Times the limit: where one shade ends and the next begins.
MAX_ROOMY_CPUS = 32
MAX_ROOMY_TASKS = 40
_MARGIN = 1.12
_MANTISSAS = ((1, 1.2, 1.4, 1.6, 1.8, 2, 2.5, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float | None]) -> "LogAxis":
        present = [value for value in values if value] or [1.0]
        return cls(min(present) / _MARGIN, max(present) * _MARGIN)

    def at(self, value: float) -> float:
        """From 0 at the low end to 100 at the high one."""
        return round(100 * math.log(max(value, self.low) / self.low) / math.log(self.high / self.low), 2)

    def ticks(self) -> list[float]:
        """Round values, as many as a phone has room for."""
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        for mantissas in _MANTISSAS:
            values = (mantissa * 10.0**decade for decade in decades for mantissa in mantissas)
            ticks = [value for value in values if self.low <= value <= self.high]
            if len(ticks) <= MAX_TICKS:
                return ticks
        return ticks[:: math.ceil(len(ticks) / MAX_TICKS)]


@dataclass(frozen=True)
class LinearAxis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float | None]) -> "LinearAxis":
        """It always holds zero."""
        present = [0.0, *(value for value in values if value)]
        margin = 0.03 * (max(present) - min(present)) or 1.0
        return cls(min(present) - margin, max(present) + margin)

    def at(self, value: float, length: float = 100) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(length * share, 2)

    def ticks(self) -> list[float]:
        """Up to eleven round values."""
        span = self.high - self.low
        decade = max(10.0 ** math.floor(math.log10(span) - 1), 1e-300)
        step = next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor * 10 >= span)
        return [step * at for at in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def draw(template: str, **values: object) -> str:
    """Users' text stays text."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters |= {"us": show_us, "cpu_list": format_cpu_list, "pairs": show_assignment}
    environment.globals |= {"count": count, "first_of": first_of, "goal": show_goal, "late": show_late}
    return environment.get_template(template).render(values)


def _shown(value: object) -> object:
    """Names may hold control characters, and bytes that are not UTF-8."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "\N{EN DASH}" if value is None else value


@dataclass(frozen=True)
class Curve:
    label: str
    buckets: Buckets
    percentile_us: float | None
    max_us: float | None
    late: int | None

    @property
    def samples(self) -> int:
        return sum(count for _, count in self.buckets)

    @property
    def start_us(self) -> float:
        passed = list(accumulate(count for _, count in self.buckets))
        return max(self.buckets[bisect_left(passed, _FASTEST_SHOWN * passed[-1])][0], 0.1)


@dataclass(frozen=True)
class TailChart:
    task: str
    goal: Goal
    curves: list[Curve]
    latency: LogAxis
    share: LogAxis

    @property
    def levels(self) -> dict[str, float]:
        """The share of samples beyond each labelled percentile."""
        nines = range(1, math.floor(-math.log10(self.share.low)) + 1)
        return {"p50": 0.5} | {f"p{100 - 100 / 10**count:.10g}": 10.0**-count for count in nines}

    def path(self, curve: Curve) -> str:
        """Steps, since between two samples the share does not change."""
        total = slower = curve.samples
        path = "M0 0"
        for latency_us, samples in curve.buckets:
            slower -= samples
            path += f"H{self.latency.at(latency_us)}V{100 - self.share.at(slower / total):.2f}"
        return path


def tail_chart(task: str, goal: Goal, curves: list[Curve]) -> TailChart | None:
    """None if there are no samples."""
    if not (curves := [curve for curve in curves if curve.buckets]):
        return None
    ends_us = (end for curve in curves for end in (curve.start_us, curve.buckets[-1][0]))
    latency = LogAxis.around([goal.deadline_us, goal.max_us, *ends_us])
    rarest = 1 / max(goal.samples_per_miss, *(curve.samples for curve in curves))
    return TailChart(task, goal, curves, latency, LogAxis(rarest / 1.5, 1.0))


class ScoreScale:
    """The objective's score: in microseconds, or as a share of the scale where the tasks' scales differ."""

    def __init__(self, subject: Subject) -> None:
        record, self._objective = subject.record, subject.objective
        scales_us = set(self._objective.scales_us.values())
        self.has_deadline = self._objective.has_deadline
        self.is_relative = len(scales_us) > 1
        self.tasks = self._objective.tasks
        self._unit = 1.0 if self.is_relative else max(scales_us, default=1.0)
        self.limit = self._shown(self._objective.limit(record.trials, record.assignment))
        """Up to this a placement is good."""
        self._basis = "deadline" if self.has_deadline else "baseline" if record.baseline_us else "lowest"

    @property
    def title(self) -> str:
        if len(self.tasks) == 1:
            return f"the tail latency of {self.tasks[0]}"
        if (groups := len(self._objective.scales_us)) == 1:
            return f"the sum of the tail latencies of a chain of {len(self.tasks)} tasks"
        kind = "critical tasks" if groups == len(self.tasks) else "chains and single tasks"
        share = f" as a share of its {self._basis}" * self.is_relative
        return f"the tail latency of the worst of {groups} {kind}{share}"

    def read(self, latency_us: Mapping[str, float]) -> float | None:
        """None unless every task that counts has a figure."""
        return self._shown(self._objective.score(latency_us))

    def _shown(self, score: float) -> float | None:
        return score * self._unit if score < math.inf else None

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


@dataclass(frozen=True)
class TrialPoint:
    trial: TrialRow
    x: float
    value: float | None
    """None is drawn above the scale: the trial has no percentile."""


@dataclass(frozen=True)
class ProgressChart:
    axis: LogAxis
    points: list[TrialPoint]
    baseline: float | None
    best_path: str
    """The lowest measured value so far, as an SVG path."""


def progress_chart(subject: Subject, scale: ScoreScale) -> ProgressChart | None:
    trials = [trial for trial in subject.trials if trial.number]  # The baseline has a line of its own.
    if not trials:
        return None
    points = [
        TrialPoint(trial, round(100 * (at + 0.5) / len(trials), 2), scale.read(trial.latency_us))
        for at, trial in enumerate(trials)
    ]
    baseline = scale.read(subject.record.baseline_us)
    axis = LogAxis.around([baseline, scale.has_deadline and scale.limit, *(point.value for point in points)])
    best, path = math.inf, ""
    for point in points:
        if point.value and point.value < best:
            best = point.value
            path += f"{'H' if path else 'M'}{point.x}{'V' if path else ' '}{100 - axis.at(best):.2f}"
    return ProgressChart(axis, points, baseline, path and f"{path}H100")


@dataclass(frozen=True)
class Tile:
    cpu: Cpu
    named: list[Task]
    unnamed: list[Task]
    """Tasks for whose names there is no room."""
    critical_traffic: bool
    background_traffic: bool
    is_slow: bool
    culprits: Sequence[str]
    """What made cycles late here, and belongs to no task."""


@dataclass(frozen=True)
class Topology:
    nodes: list[list[list[list[Tile]]]]
    """By NUMA node, then by cache, then by core."""
    tiles: list[Tile]
    is_dense: bool
    has_irq_tasks: bool


def topology(problem: Problem, placement: Placement, culprits: Mapping[int, Sequence[str]]) -> Topology:
    is_dense = len(problem.cpus) > MAX_ROOMY_CPUS or len(problem.tasks) > MAX_ROOMY_TASKS
    fastest = max(cpu.capacity for cpu in problem.cpus)
    ranked = sorted(
        problem.tasks, key=lambda task: (task.role is not Role.CRITICAL, task.kind is not Kind.IRQ)
    )

    def tile(cpu: Cpu) -> Tile:
        here = [task for task in ranked if cpu.id in placement.get(task.name, ())]
        notable = [task for task in here if task.role is Role.CRITICAL or task.kind is Kind.IRQ]
        named = notable[:3] if is_dense else here[:8]
        traffic = cpu.id in problem.interrupts.critical, cpu.id in problem.interrupts.background
        return Tile(
            cpu, named, here[len(named) :], *traffic, cpu.capacity < fastest, culprits.get(cpu.id, ())
        )

    tiles = [tile(cpu) for cpu in problem.cpus]
    core_of = dict(zip(problem.cpus, groups(problem, Level.CORE).tolist(), strict=True))
    nested = [
        [grouped(cache, lambda one: core_of[one.cpu]) for cache in grouped(node, lambda one: one.cpu.cache)]
        for node in grouped(tiles, lambda one: one.cpu.node)
    ]
    return Topology(nested, tiles, is_dense, any(task.kind is Kind.IRQ for task in problem.tasks))
