"""`smal-gp`: try the assignment that the surrogate thinks likeliest to meet every deadline."""

import numpy as np
from numpy.typing import NDArray

from rtaffinity.search.candidates import Candidates
from rtaffinity.search.mechanisms import Floats
from rtaffinity.search.space import Row, Rows
from rtaffinity.search.strategy import Context, History
from rtaffinity.search.surrogate import Forecast, Surrogate

MAX_VIEWS = 8000
"""How many pairs of a row and a task one choice looks at."""
ROUNDS = 6
SLACK = 0.09
SLACK_SPREAD = 0.06
OPTIMISM = 0.5
FLOOR = 0.05
NEAR = 0.05


class SmalGp:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._candidates = Candidates(context.space, context.rng)

    def choose(self, history: History) -> Row | None:
        context = self._context
        surrogate = Surrogate(context.problem, history.trials, context.past, context.knowledge, context.rng)
        if not len(surrogate.evidence.tasks):
            return None
        pool = _Pool(surrogate, history)
        listed, watched = context.space.listed, len(surrogate.evidence.tasks)
        if listed is not None and len(listed) * watched <= MAX_VIEWS // 4:
            pool.add(context.rng.permutation(listed))
        else:
            self._explore(pool, history, min(MAX_VIEWS // watched, 2000))
        return pool.rows[pool.promise().argmax()] if len(pool.rows) else None

    def _explore(self, pool: "_Pool", history: History, budget: int) -> None:
        rng, candidates = self._context.rng, self._candidates
        batch = max(budget // (ROUNDS + 2), 24)
        pool.add(candidates.structured(2 * batch))
        if len(history.rows):
            best = history.rows[pool.surrogate.evidence.worst.argsort()[:3]]
            pool.add(candidates.varied(rng.choice(best, batch // 2)))
        for _ in range(ROUNDS):
            if len(pool.rows):
                likeliest = np.argsort(-pool.promise())[
                    rng.geometric(0.3, batch // 2).clip(max=len(pool.rows)) - 1
                ]
                favourites = rng.choice(pool.favourites(), batch // 2)
                pool.add(candidates.varied(pool.rows[np.concatenate([likeliest, favourites])]))


class _Pool:
    """The untried rows that have been looked at, with their forecasts."""

    def __init__(self, surrogate: Surrogate, history: History) -> None:
        self.surrogate = surrogate
        self._known = set(history.taken)
        self.rows = history.rows[:0]
        self._forecasts: list[Forecast] = []
        self._hopes: list[Floats] = []

    def add(self, rows: Rows) -> None:
        new = {key: row for row in rows if (key := row.tobytes()) not in self._known}
        if new:
            self._known.update(new)
            rows = np.array(list(new.values()))
            forecast = self.surrogate.forecast(rows)
            self.rows = np.vstack([self.rows, rows])
            self._forecasts.append(forecast)
            self._hopes.append((forecast.mean - OPTIMISM * forecast.deviation).max(axis=1))

    def favourites(self) -> NDArray[np.intp]:
        """The best row of each sample."""
        return np.asarray(np.hstack(self._hopes).argmin(axis=1))

    def promise(self) -> Floats:
        best = np.min([hopes.min(axis=1) for hopes in self._hopes], axis=0)
        if self.surrogate.anchored:
            limits = np.maximum(0, best + NEAR)
            weights = np.exp(-(((best + SLACK) / SLACK_SPREAD) ** 2) / 2) + FLOOR / (
                1 + (np.maximum(best, 0) / 0.05) ** 2
            )
        else:
            limits, weights = best + SLACK, np.ones_like(best)
        return np.concatenate(
            [weights @ part.chance_within(limits[:, None, None]) for part in self._forecasts]
        )
