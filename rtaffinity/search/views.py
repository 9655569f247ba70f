"""Assignments as the surrogate sees them: one view for each assignment and watched task."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from rtaffinity.model.problem import Problem, Role
from rtaffinity.model.relations import Level, Relation
from rtaffinity.search.mechanisms import Floats, Mechanisms
from rtaffinity.search.prior import MECHANISMS
from rtaffinity.search.space import Rows


@dataclass(frozen=True)
class Views:
    alone: Floats
    """The task's exposure to each mechanism, if the network wakes it."""
    chained: Floats
    """The same, averaged along its chain."""
    company: Floats
    """How near each single task is to it and to the interrupts, since tasks of one role differ."""
    knowledge: Floats
    """The operator's relations."""
    task: NDArray[np.intp]
    cpu: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.task)

    def __getitem__(self, index: NDArray[np.intp]) -> "Views":
        return Views(*(getattr(self, field.name)[index] for field in fields(self)))

    @staticmethod
    def join(parts: Sequence["Views"]) -> "Views":
        return Views(
            *(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Views))
        )


class Viewer:
    def __init__(self, problem: Problem, knowledge: Sequence[Relation] = ()) -> None:
        self.problem = problem
        self.mechanisms = Mechanisms(problem)
        self._knowledge = [relation for relation in knowledge if relation.arity]
        self._ids = np.array([cpu.id for cpu in problem.cpus])
        self._nearness = (self.mechanisms.same[Level.CPU] + self.mechanisms.same[Level.CORE]) / 2

    def views(self, rows: Rows, tasks: NDArray[np.intp]) -> Views:
        """Every row as the first of `tasks` sees it, then as the second does, and so on."""
        mechanisms, cpus = self.mechanisms, rows[:, tasks]
        watched = np.searchsorted(mechanisms.timed, tasks)
        alone, in_chain = mechanisms.exposures(rows)
        exposures = np.empty((2, len(MECHANISMS), len(rows), len(mechanisms.timed)), np.float32)
        for at, name in enumerate(MECHANISMS):
            exposures[0, at], exposures[1, at] = alone[name], in_chain.get(name, alone[name])
        np.maximum(exposures, 0, out=exposures)  # Shares may round to just over 1.
        own, along_chain = exposures[0][..., watched], exposures[1] @ mechanisms.chains.shares[watched].T
        return Views(
            own.T.reshape(cpus.size, len(MECHANISMS)),
            along_chain.T.reshape(cpus.size, len(MECHANISMS)),
            self._company(rows, tasks).swapaxes(0, 1).reshape(cpus.size, 2 * rows.shape[1]),
            self._known(rows, cpus),
            tasks.repeat(len(rows)),
            self._ids[cpus.T.ravel()],
        )

    def _company(self, rows: Rows, tasks: NDArray[np.intp]) -> Floats:
        with_it = self._nearness[rows[:, tasks, None], rows[:, None]]
        with_it[:, np.arange(len(tasks)), tasks] = 0
        interrupted = np.maximum(*(self.mechanisms.interrupted(rows, role) for role in Role))
        with_irq = np.take_along_axis(interrupted, rows, axis=1)[:, None]
        weights = np.full(rows.shape[1], max(len(self.mechanisms.timed) - 1, 1) ** -0.25, np.float32)
        weights[self.mechanisms.background] = np.sqrt(self.mechanisms.weights)
        return np.concatenate(
            [with_it * weights, np.broadcast_to(with_irq * weights / 2, with_it.shape)], axis=2
        )

    def _known(self, rows: Rows, cpus: Rows) -> Floats:
        """Each relation with the task in each argument, and the tasks of one role in the others."""
        roles = [
            rows[:, None, tasks]
            for tasks in (self.mechanisms.timed, self.mechanisms.background)
            if len(tasks)
        ]
        columns = []
        for relation in self._knowledge:
            if relation.arity == 1:
                columns.append(relation.table[cpus])
                columns += [
                    np.broadcast_to(relation.table[others].mean(axis=2), cpus.shape) for others in roles
                ]
                continue
            for others in roles:
                rest = [np.roll(others, shift, axis=2) for shift in range(relation.arity - 1)]
                for at in range(relation.arity):
                    columns.append(relation.table[*rest[:at], cpus[..., None], *rest[at:]].mean(axis=2))
        return np.array(columns, np.float32).T.reshape(cpus.size, len(columns))
