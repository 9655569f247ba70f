"""Judges schedules from the JSON alone. It shares no code with the planner."""

import math
from itertools import pairwise, permutations, product
from typing import Any


def faults(graph: dict[str, Any], plan: dict[str, Any]) -> list[str]:
    """All that is wrong with a plan, as `plan --json` prints it, for a graph as its file holds it."""
    slots = {slot["task"]: slot for slot in plan["schedule"]}
    if sorted(slot["task"] for slot in plan["schedule"]) != sorted(task["name"] for task in graph["tasks"]):
        return ["the tasks are not each scheduled once"]
    found = []
    for task in graph["tasks"]:
        slot = slots[task["name"]]
        cost = task["cost"][graph["processors"].index(slot["processor"])]
        if slot["start"] < 0 or slot["start"] + cost != slot["end"]:
            found.append(f"{task['name']} has the wrong times")
    for edge in graph["edges"]:
        first, second = slots[edge["from"]], slots[edge["to"]]
        if second["start"] < first["end"] + (first["processor"] != second["processor"]) * edge["cost"]:
            found.append(f"{edge['to']} starts before the data of {edge['from']} arrive")
    spans = sorted((slot["processor"], slot["start"], slot["end"]) for slot in slots.values())
    for (processor, _, end), (next_processor, start, _) in pairwise(spans):
        if processor == next_processor and start < end:
            found.append(f"two tasks overlap on {processor}")
    if plan["makespan"] != max(slot["end"] for slot in slots.values()):
        found.append("the makespan is not the last end")
    return found


def optimum(graph: dict[str, Any]) -> float:
    """The least makespan over every order and allocation; for a handful of tasks only."""
    costs = {task["name"]: task["cost"] for task in graph["tasks"]}
    best = math.inf
    for order in permutations(costs):
        if any(order.index(edge["from"]) > order.index(edge["to"]) for edge in graph["edges"]):
            continue
        for allocation in product(range(len(graph["processors"])), repeat=len(order)):
            where = dict(zip(order, allocation, strict=True))
            end: dict[str, float] = {}
            free: dict[int, float] = {}
            for task in order:
                arrivals = [
                    end[edge["from"]] + edge["cost"] * (where[edge["from"]] != where[task])
                    for edge in graph["edges"]
                    if edge["to"] == task
                ]
                start = max([free.get(where[task], 0), *arrivals])
                end[task] = free[where[task]] = start + costs[task][where[task]]
            best = min(best, max(end.values()))
    return best
