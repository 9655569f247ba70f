"""Graphs and schedules as plain data, for the checker."""

import numpy as np
from hypothesis import strategies as st

from rtaffinity.chains.graph import Edge, Graph


def graph_data(graph):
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


def plan_data(graph, schedule):
    slots = zip(graph.tasks, schedule.processor, schedule.start, schedule.end, strict=True)
    return {
        "makespan": schedule.makespan,
        "schedule": [
            {"task": task, "processor": graph.processors[processor], "start": start, "end": end}
            for task, processor, start, end in slots
        ],
    }


@st.composite
def awkward_graphs(draw, most_tasks, most_processors):
    """With ties, free tasks and edges, costs far apart, and tasks listed in no useful order."""
    costs = st.sampled_from(
        draw(st.sampled_from([(0, 1, 2, 7), (0, 0, 0.1, 0.2, 0.3), (0, 1e-9, 1, 3, 1e12)]))
    )
    tasks, processors = draw(st.integers(1, most_tasks)), draw(st.integers(1, most_processors))
    order = draw(st.permutations(range(tasks)))
    pairs = [(one, other) for at, other in enumerate(order) for one in order[:at]]
    return Graph(
        tuple(f"p{at}" for at in range(processors)),
        tuple(f"t{at}" for at in range(tasks)),
        np.array([[draw(costs) for _ in range(processors)] for _ in range(tasks)], float),
        tuple(Edge(*pair, float(draw(costs))) for pair in pairs if draw(st.integers(0, 2)) == 2),
    )
