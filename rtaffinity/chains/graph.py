"""A task graph and its schedule. Tasks and processors go by their position in the graph."""

from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

ROUNDING = 1e-12
"""The relative error that summing costs in another order can make."""


class Edge(NamedTuple):
    source: int
    target: int
    cost: float
    """The delay between the two tasks when they run on different processors."""


@dataclass(frozen=True, eq=False)
class Graph:
    processors: tuple[str, ...]
    tasks: tuple[str, ...]
    cost: Floats
    """The time that each task, by row, takes on each processor."""
    edges: tuple[Edge, ...]
    topology: Floats | None = None
    """Where some processors are further apart than others, the `distance` between each two."""

    @cached_property
    def distance(self) -> Floats:
        """What multiplies an edge's cost: 0 from a processor to itself, otherwise 1 or more, both ways."""
        return 1 - np.eye(len(self.processors)) if self.topology is None else self.topology

    @cached_property
    def incoming(self) -> list[list[Edge]]:
        incoming: list[list[Edge]] = [[] for _ in self.tasks]
        for edge in self.edges:
            incoming[edge.target].append(edge)
        return incoming

    @cached_property
    def topological(self) -> list[int]:
        """Each task after its predecessors. Raises graphlib.CycleError."""
        before = {task: [edge.source for edge in edges] for task, edges in enumerate(self.incoming)}
        return list(TopologicalSorter(before).static_order())

    @cached_property
    def mirror(self) -> "Graph":
        """The graph with time running backwards. A schedule of one, read from its end, fits the other."""
        return replace(self, edges=tuple(Edge(target, source, cost) for source, target, cost in self.edges))

    @cached_property
    def by_urgency(self) -> list[int]:
        """The topological order that puts first the task with the longest way to go, at mean costs."""
        rank = self.cost.mean(axis=1).tolist()
        backwards = self.topological[::-1]
        for task in backwards:
            onward = (edge.cost + rank[edge.source] for edge in self.mirror.incoming[task])
            rank[task] += max(onward, default=0.0)
        # Free tasks and edges make ties, which the stable sort leaves in topological order.
        return sorted(self.topological, key=lambda task: -rank[task])


@dataclass(frozen=True, eq=False)
class Schedule:
    """Where and when each task runs."""

    processor: Indices
    start: Floats
    end: Floats

    @property
    def makespan(self) -> float:
        return float(self.end.max())

    def reaches(self, bound: float) -> bool:
        return self.makespan <= bound * (1 + ROUNDING)

    def in_order(self) -> list[int]:
        return sorted(range(len(self.start)), key=lambda task: (self.start[task], self.end[task]))


def timetable(graph: Graph, order: list[int], processor: Indices) -> Schedule:
    """Start each task as early as it can, with each processor taking its tasks in this topological order."""
    start, end = np.zeros((2, len(graph.tasks)))
    free = np.zeros(len(graph.processors))
    for task in order:
        here = processor[task]
        distance = graph.distance[here]
        arrivals = (
            end[source] + cost * distance[processor[source]] for source, _, cost in graph.incoming[task]
        )
        start[task] = max(free[here], max(arrivals, default=0.0))
        end[task] = free[here] = start[task] + graph.cost[task, here]
    return Schedule(processor, start, end)
