"""`smal-gp`: try the assignment that the surrogate thinks likeliest to meet every deadline."""

from rtaffinity.search.space import Row
from rtaffinity.search.strategy import Context, History
from rtaffinity.search.surrogate import Surrogate


class SmalGp:
    def __init__(self, context: Context) -> None:
        self._context = context

    def choose(self, history: History) -> Row | None:
        context = self._context
        rows = context.space.sample(256, context.rng)
        surrogate = Surrogate.fit(context.problem, history.trials, context.past, context.knowledge)
        row: Row = rows[(surrogate.chance(rows) + history.untried(rows)).argmax()]
        return row
