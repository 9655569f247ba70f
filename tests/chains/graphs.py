"""Graphs and schedules as plain data, for the checker."""

from typing import Any

from rtaffinity.chains.graph import Graph, Schedule


def graph_data(graph: Graph) -> dict[str, Any]:
    return {
        "processors": list(graph.processors),
        "tasks": [
            {"name": name, "cost": cost} for name, cost in zip(graph.tasks, graph.cost.tolist(), strict=True)
        ],
        "edges": [
            {"from": graph.tasks[source], "to": graph.tasks[target], "cost": cost}
            for source, target, cost in graph.edges
        ],
    }


def plan_data(graph: Graph, schedule: Schedule) -> dict[str, Any]:
    slots = zip(graph.tasks, schedule.processor, schedule.start, schedule.end, strict=True)
    return {
        "makespan": schedule.makespan,
        "schedule": [
            {"task": task, "processor": graph.processors[processor], "start": start, "end": end}
            for task, processor, start, end in slots
        ],
    }
