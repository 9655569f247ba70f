"""The two strategies that learn nothing (section 6.2.2)."""

import numpy as np
from numpy.typing import NDArray

from rtaffinity.model.space import Row, Rows
from rtaffinity.search.strategy import Context, History

CANDIDATES = 128


class Random:
    def __init__(self, context: Context) -> None:
        self._context = context

    def choose(self, history: History) -> Row | None:
        return self._context.space.fresh(history.taken, self._context.rng)


class Entropy:
    """Load balancing: the untried assignment that spreads the tasks most evenly (Equation 10)."""

    def __init__(self, context: Context) -> None:
        self._space, self._rng = context.space, context.rng

    def choose(self, history: History) -> Row | None:
        rows = self._even_rows() if self._space.listed is None else self._space.listed
        rows = self._rng.permutation(rows[history.untried(rows)])
        return rows[_entropy(rows, len(self._space.problem.cpus)).round(9).argmax()] if len(rows) else None

    def _even_rows(self) -> Rows:
        """Tasks dealt out over the CPUs in turn, and the next best in case those have all been tried."""
        space, rng = self._space, self._rng
        cpus = rng.permuted(np.tile(np.arange(len(space.problem.cpus)), (CANDIDATES, 1)), axis=1)
        dealt = rng.permuted(cpus[:, np.arange(len(space.problem.tasks)) % cpus.shape[1]], axis=1)
        return np.vstack([space.repair(dealt, rng), space.sample(CANDIDATES, rng)])


def _entropy(rows: Rows, cpus: int) -> NDArray[np.float64]:
    cells = rows + cpus * np.arange(len(rows))[:, None]
    shares = np.bincount(cells.ravel())[cells] / rows.shape[1]
    return np.asarray(-np.log(shares).mean(axis=1))
