"""Which critical tasks may wake each other, so that one's delay is part of another's latency."""

from collections.abc import Sequence
from graphlib import TopologicalSorter

import numpy as np
from numpy.typing import NDArray

from rtaffinity.model.problem import Task

Floats = NDArray[np.float32]

_LATER_TASK = 0.3  # Chains tend to be listed in order, so a later task with a deadline is seldom upstream.


class Chains:
    """The chains that `after` declares or, where it declares none, the likeliest one: all tasks as listed.

    Whether latencies really add up along it is for the trials to show.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        position = {task.name: at for at, task in enumerate(tasks)}
        before = {
            at: [position[name] for name in task.after if name in position] for at, task in enumerate(tasks)
        }
        self.declared = any(before.values())
        upstream = np.eye(len(tasks), dtype=np.float32)
        if self.declared:
            for task in TopologicalSorter(before).static_order():
                upstream[task] = upstream[[task, *before[task]]].max(axis=0)
        else:
            before = {at: [at - 1] for at in range(1, len(tasks))}
            later = np.array([1 if task.deadline_us is None else _LATER_TASK for task in tasks], np.float32)
            upstream = np.maximum(np.tri(len(tasks), dtype=np.float32), later)
        self.shares: Floats = upstream / upstream.sum(axis=1, keepdims=True)
        """How much of each task's latency, by row, is spent in each task."""
        edges = [(one, task) for task, ones in before.items() for one in ones]
        self._wakers, self._woken = np.array(edges, dtype=np.intp).reshape(-1, 2).T
        self._into = (self._woken[:, None] == np.arange(len(tasks))).astype(np.float32)

    def hops(self, cpus: NDArray[np.intp], same: Floats, far_from_irq: Floats, in_group: Floats) -> Floats:
        """For each row and task, the share of its wake-ups that come from outside its group of CPUs."""
        wakers = self._into.sum(axis=0)
        crossing = (1 - same[cpus[:, self._wakers], cpus[:, self._woken]]) @ self._into
        in_order = np.where(wakers > 0, crossing / np.maximum(wakers, 1), far_from_irq)
        # In whatever order the tasks run, each group away from the interrupt is entered at least once.
        return in_order if self.declared else (in_order + far_from_irq / in_group) / 2
