"""A makespan that no schedule can beat."""

import numpy as np

from rtaffinity.chains.graph import ROUNDING, Floats, Graph

_REWEIGHINGS = 40


def lower_bound(graph: Graph) -> float:
    heads, tails = _earliest_starts(graph), _earliest_starts(graph.mirror)
    path = (heads + graph.cost + tails).min(axis=1).max()
    head, tail, work = heads.min(axis=1), tails.min(axis=1), _work(graph.cost)
    bound = float(max(path, _crowded(head, work, tail), _crowded(tail, work, head)))
    if all(edge.cost.is_integer() for edge in graph.edges) and not (graph.cost % 1).any():
        return float(np.ceil(bound * (1 - ROUNDING)))
    return bound


def _earliest_starts(graph: Graph) -> Floats:
    """By task and processor, if no task ever had to wait for a processor."""
    start = np.zeros_like(graph.cost)
    for task in graph.topological:
        for source, _, cost in graph.incoming[task]:
            end = start[source] + graph.cost[source]
            start[task] = np.maximum(start[task], np.minimum(end, end.min() + cost))
    return start


def _work(cost: Floats) -> Floats:
    """For each task, a time for which it takes up the whole machine at least.

    Under any weights that sum to one, the busiest processor is busy for at least the weighted mean.
    The weights start at the processors' speeds and move towards those that are in demand.
    """
    best = np.zeros(len(cost))
    total = cost.sum(axis=0)
    if not cost.min(axis=1).any():
        return best
    weights = total.min() / total
    for step in range(_REWEIGHINGS):
        weighted = cost * weights / weights.sum()
        best = max(best, weighted.min(axis=1), key=np.sum)
        chosen = weighted.argmin(axis=1)
        load = np.bincount(chosen, cost[np.arange(len(cost)), chosen], len(weights))
        weights *= np.exp(load / load.max() / (2 + step))
    return best


def _crowded(head: Floats, work: Floats, tail: Floats) -> float:
    """The tasks that cannot start before some moment must all run after it, and be followed by a tail."""
    latest_first = head.argsort()[::-1]
    spans = head[latest_first] + work[latest_first].cumsum() + np.minimum.accumulate(tail[latest_first])
    return float(spans.max())
