"""HEFT (Topcuoglu, Hariri and Wu, 2002): the most urgent task goes where it ends first, gaps included."""

import math
from bisect import bisect_left

import numpy as np

from rtaffinity.chains.graph import Graph, Schedule


class _IdleTime:
    """The spans in which one processor is free, in order. Those of no length stay, for tasks of no cost."""

    def __init__(self) -> None:
        self._starts, self._ends = [0.0], [math.inf]

    def earliest(self, ready: float, duration: float) -> float:
        span = bisect_left(self._ends, ready + duration)
        while (start := max(ready, self._starts[span])) + duration > self._ends[span]:
            span += 1
        return start

    def take(self, start: float, end: float) -> None:
        span = bisect_left(self._ends, end)
        self._ends.insert(span, start)
        self._starts.insert(span + 1, end)


def heft(graph: Graph) -> Schedule:
    idle = [_IdleTime() for _ in graph.processors]
    processor = np.zeros(len(graph.tasks), np.intp)
    start, end = np.zeros((2, len(graph.tasks)))
    for task in graph.by_urgency:
        ready = np.zeros(len(idle))
        for source, _, cost in graph.incoming[task]:
            ready = np.maximum(ready, end[source] + cost * graph.distance[processor[source]])
        starts = np.array(list(map(_IdleTime.earliest, idle, ready.tolist(), graph.cost[task].tolist())))
        ends = starts + graph.cost[task]
        best = processor[task] = ends.argmin()
        start[task], end[task] = starts[best], ends[best]
        idle[best].take(float(starts[best]), float(ends[best]))
    return Schedule(processor, start, end)
