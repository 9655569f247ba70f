"""The genetic algorithm of Han (DAML 2024), with a whole generation evaluated at once.

An individual is a column that holds each task's processor. Tasks run in the graph's order of urgency.
"""

import numpy as np

from rtaffinity.chains.graph import Floats, Graph, Indices, Schedule, timetable

POPULATION = 200
ELITE = POPULATION // 10
TOURNAMENT = 3
MUTATIONS = 1.5
"""The mean number of tasks that a child moves. The paper gives no rate."""

_MAX_STEPS = 2_500_000  # Generations times tasks and edges; beyond the paper's sizes it bounds the time.


def generations_for(graph: Graph) -> int:
    """The paper's 200, 350 and 500 for 20, 50 and 100 tasks."""
    papers = round(np.interp(len(graph.tasks), (20, 50, 100), (200, 350, 500)))
    return min(papers, _MAX_STEPS // (4 * len(graph.tasks) + len(graph.edges)) + 2)


def genetic(graph: Graph, rng: np.random.Generator) -> Schedule:
    return _evolve(graph, _random(graph, POPULATION, rng), generations_for(graph), rng)


def warm_started(graph: Graph, processor: Indices, rng: np.random.Generator) -> Schedule:
    """Half the generations, from a population that is half random, half this allocation and its mutants."""
    mutants = np.repeat(processor[:, None], POPULATION // 2 - 1, axis=1)
    _mutate(graph, mutants, rng)
    population = np.column_stack([processor, mutants, _random(graph, POPULATION // 2, rng)])
    return _evolve(graph, population, generations_for(graph) // 2, rng)


def _evolve(graph: Graph, population: Indices, generations: int, rng: np.random.Generator) -> Schedule:
    """The first population counts as a generation. The elite carries the best individual to the last."""
    makespan = end_times(graph, population).max(axis=0)
    for _ in range(generations - 1):
        ranked = makespan.argsort(kind="stable")
        winners = ranked[rng.integers(POPULATION, size=(TOURNAMENT, POPULATION - ELITE)).min(axis=0)]
        children = _cross(graph, population[:, winners], rng)
        _mutate(graph, children, rng)
        population = np.hstack([children, population[:, ranked[:ELITE]]])
        makespan = end_times(graph, population).max(axis=0)
    return timetable(graph, graph.by_urgency, population[:, makespan.argmin()])


def end_times(graph: Graph, population: Indices) -> Floats:
    """When each task ends, in each individual."""
    size = population.shape[1]
    times: Floats = np.take_along_axis(graph.cost, population, axis=1)
    # Rows are views, and are overwritten in place: what a task costs becomes when it ends.
    end, processor, row_of_distances = list(times), list(population), list(population * len(graph.processors))
    slots = population * size + np.arange(size)
    free = np.zeros(len(graph.processors) * size)
    for task in graph.by_urgency:
        slot = slots[task]
        start = free[slot]
        for source, _, cost in graph.incoming[task]:
            distance = graph.distance.take(row_of_distances[source] + processor[task])
            np.maximum(start, end[source] + cost * distance, out=start)
        end[task] += start
        free[slot] = end[task]
    return times


def _random(graph: Graph, size: int, rng: np.random.Generator) -> Indices:
    return rng.integers(len(graph.processors), size=(len(graph.tasks), size), dtype=np.intp)


def _cross(graph: Graph, parents: Indices, rng: np.random.Generator) -> Indices:
    """Each pair swaps the tasks after one point of the running order."""
    tasks, size = parents.shape
    position = np.argsort(graph.by_urgency)
    points = rng.integers(tasks, size=size // 2)
    return np.where(position[:, None] <= np.tile(points, 2), parents, np.roll(parents, size // 2, axis=1))


def _mutate(graph: Graph, population: Indices, rng: np.random.Generator) -> None:
    count = round(MUTATIONS * population.shape[1])
    population.flat[rng.integers(population.size, size=count)] = rng.integers(
        len(graph.processors), size=count
    )
