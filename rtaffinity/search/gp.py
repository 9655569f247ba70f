"""`smal-gp`: try the assignment that the surrogate thinks likeliest to meet every deadline."""

import numpy as np
from numpy.typing import NDArray

from rtaffinity.search.candidates import Candidates
from rtaffinity.search.mechanisms import Floats
from rtaffinity.search.paper.nearest import carried_winner, nearest_first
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
GAIN = 0.1
KEPT = 48


class SmalGp:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._candidates = Candidates(context.space, context.rng)
        self._inherited, self._is_same_setup = _inheritance(context)

    def choose(self, history: History) -> Row | None:
        context = self._context
        if len(self._inherited) and self._is_same_setup and history.untried(self._inherited)[0]:
            return np.asarray(self._inherited[0])
        surrogate = Surrogate(context.problem, history.trials, context.past, context.knowledge, context.rng)
        if not len(surrogate.evidence.tasks):
            return None
        pool = _Pool(surrogate, history)
        listed, watched = context.space.listed, len(surrogate.evidence.tasks)
        if listed is not None and len(listed) * watched <= MAX_VIEWS // 4:
            pool.add(context.rng.permutation(listed))
        else:
            self._explore(pool, history, min(MAX_VIEWS // watched, 2000))
        return pool.rows[0] if len(pool.rows) else None

    def _explore(self, pool: "_Pool", history: History, budget: int) -> None:
        rng, candidates = self._context.rng, self._candidates
        batch = max(budget // (ROUNDS + 2), 24)
        pool.add(np.vstack([self._inherited, candidates.structured(2 * batch)]))
        if len(history.rows):
            best = history.rows[pool.surrogate.evidence.worst.argsort()[:3]]
            pool.add(candidates.varied(rng.choice(best, batch // 2)))
        for _ in range(ROUNDS):
            if len(pool.rows):
                likeliest = pool.rows[rng.geometric(0.3, batch // 2).clip(max=len(pool.rows)) - 1]
                pool.add(candidates.varied(np.vstack([likeliest, rng.choice(pool.favourites, batch // 2)])))


def _inheritance(context: Context) -> tuple[Rows, bool]:
    """The nearest scenario's winner, carried over, and whether to try it as it is."""
    for experience in nearest_first(context)[:1]:
        then, now = experience.scenario.problem, context.problem
        alike = (len(then.cpus), len(then.tasks), then.interrupts) == (
            len(now.cpus),
            len(now.tasks),
            now.interrupts,
        )
        return carried_winner(experience, context.space), alike or not experience.trials
    return context.space.rows([]), False


class _Pool:
    """The most promising of the untried rows that have been looked at, best first."""

    def __init__(self, surrogate: Surrogate, history: History) -> None:
        self.surrogate = surrogate
        self._known = set(history.taken)
        self.rows = history.rows[:0]
        self.favourites = self.rows
        """The best row of each sample."""
        self._forecast: Forecast | None = None

    def add(self, rows: Rows) -> None:
        new = {key: row for row in rows if (key := row.tobytes()) not in self._known}
        if not new:
            return
        self._known.update(new)
        rows = np.array(list(new.values()))
        forecast = self.surrogate.forecast(rows)
        if self._forecast:
            rows, forecast = np.vstack([self.rows, rows]), self._forecast + forecast
        hopes = (forecast.mean - OPTIMISM * forecast.deviation).max(axis=1)
        limits, weights = self._goals(hopes.min(axis=1))
        ranked = np.argsort(-(weights @ forecast.chance_within(limits[:, None, None])), kind="stable")
        favourites = hopes.argmin(axis=1)
        kept = ranked[(np.arange(len(ranked)) < KEPT) | np.isin(ranked, favourites)]
        self.rows, self._forecast = rows[kept], forecast[kept]
        self.favourites, self.weights = rows[favourites], weights

    def _goals(self, best: Floats) -> tuple[Floats, Floats]:
        if not self.surrogate.anchored:
            return best + SLACK, np.ones_like(best)
        incumbent = float(self.surrogate.evidence.worst.min(initial=np.inf))
        limits = np.maximum(0, np.minimum(best + NEAR, incumbent - GAIN))
        weights = np.exp(-(((best + SLACK) / SLACK_SPREAD) ** 2) / 2) + FLOOR / (
            1 + (np.maximum(best, 0) / 0.05) ** 2
        )
        return limits, weights
