"""Optuna's default sampler behind the interface of `Search`."""

from collections.abc import Mapping

import optuna

from benchmarks.search.worlds import World
from rtaffinity.model.problem import Assignment
from rtaffinity.search import Search

_REPEATS = 5


class Tpe:
    """An assignment that it asks for again costs no trial. After a few of those it gets a random one."""

    def __init__(self, world: World, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=5))
        self._world, self._random = world, Search(world.problem, "random", seed)
        self._known: dict[frozenset[tuple[str, int]], float] = {}

    def ask(self) -> Assignment | None:
        for _ in range(_REPEATS):
            assignment = self._sample()
            ratio = self._known.get(frozenset(assignment.items()))
            if ratio is None:
                return assignment
            self._study.tell(self._trial, ratio)
        if fresh := self._random.ask():
            self._study.enqueue_trial(fresh)
            return self._sample()
        return None

    def tell(self, assignment: Assignment, latency_us: Mapping[str, float]) -> None:
        ratio = self._known[frozenset(assignment.items())] = self._world.ratio(latency_us)
        self._study.tell(self._trial, ratio)
        self._random.tell(assignment, latency_us)

    def _sample(self) -> Assignment:
        self._trial = self._study.ask()
        ids = [cpu.id for cpu in self._world.problem.cpus]
        return {
            task.name: self._trial.suggest_categorical(task.name, ids) for task in self._world.problem.tasks
        }
