"""A task's latency before and after: for each latency, the share of samples that were slower."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from rtaffinity.explain.explanation import Explanation, Standing
from rtaffinity.model.experience import Buckets
from rtaffinity.report.axes import LogAxis

MAX_CHARTS = 4
_FASTEST_SHOWN = 0.02  # The quickest samples may lie decades below the rest, and say nothing of the tail.


@dataclass(frozen=True)
class Curve:
    side: str
    samples: int
    percentile_us: float | None
    max_us: float | None
    path: str


@dataclass(frozen=True)
class TailChart:
    standing: Standing
    latency: LogAxis
    share: LogAxis
    goal_share: float
    levels: dict[str, float]
    """The share of samples beyond each labelled percentile."""
    curves: list[Curve]


def tail_charts(explanation: Explanation) -> list[TailChart]:
    """Of the most urgent tasks. If the search changed nothing there is one curve."""
    moved = explanation.subject.experience.assignment is not None
    charts = (_chart(standing, moved) for standing in explanation.standings)
    return [chart for chart in charts if chart][:MAX_CHARTS]


def _chart(standing: Standing, moved: bool) -> TailChart | None:
    if not (tail := standing.tail):
        return None
    sides = [("before", tail.before, standing.before_us, tail.max_before_us)]
    sides += [("after", tail.after, standing.after_us, tail.max_after_us)] * moved
    if not (sides := [side for side in sides if side[1]]):
        return None
    histograms = [buckets for _, buckets, _, _ in sides]
    ends_us = (end for buckets in histograms for end in (_start_us(buckets), buckets[-1][0]))
    latency = LogAxis.around([standing.task.deadline_us, *ends_us])
    goal_share = 1 - tail.percentile / 100
    share = LogAxis(min(1 / max(map(_samples, histograms)), goal_share) / 1.5, 1.0)
    nines = range(1, math.floor(-math.log10(share.low)) + 1)
    levels = {"p50": 0.5} | {f"p{100 - 100 / 10**count:.10g}": 10.0**-count for count in nines}
    curves = [
        Curve(side, _samples(buckets), percentile_us, max_us, _path(buckets, latency, share))
        for side, buckets, percentile_us, max_us in sides
    ]
    return TailChart(standing, latency, share, goal_share, levels, curves)


def _samples(buckets: Buckets) -> int:
    return sum(count for _, count in buckets)


def _start_us(buckets: Buckets) -> float:
    passed = list(accumulate(count for _, count in buckets))
    return max(buckets[bisect_left(passed, _FASTEST_SHOWN * passed[-1])][0], 0.1)


def _path(buckets: Buckets, latency: LogAxis, share: LogAxis) -> str:
    """Steps, since between two samples the share does not change."""
    total = slower = _samples(buckets)
    path = "M0 0"
    for latency_us, count in buckets:
        slower -= count
        path += f"H{latency.at(latency_us)}V{100 - share.at(slower / total):.2f}"
    return path
