"""The shipped ranker: in which order the portfolio tries the strategies, and for how long."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import IO

import numpy as np

from rtaffinity.model.experience import Neighbour
from rtaffinity.model.problem import Problem
from rtaffinity.model.strategy import Strategy
from rtaffinity.ranking.features import describe
from rtaffinity.ranking.forests import Forests

MODEL_FILE = "ranker.npz"

TIMEOUT_TRIALS = 20
"""The share of the first strategy, and the timeout of the runs that the ranker learns from."""

WITHOUT_NEIGHBOUR = {Strategy.SMAL_NS_ILP: Strategy.SMAL_ILP, Strategy.SMAL_NS_NN: Strategy.SMAL_NN}
"""What these strategies amount to if nothing is stored."""


@dataclass(frozen=True)
class Ranked:
    strategy: Strategy
    cost: float
    """Predicted trials, where running out of them counts as three times TIMEOUT_TRIALS."""
    share: int
    """How many trials it chooses before the next strategy takes over."""


@dataclass(frozen=True)
class Ranker:
    strategies: tuple[Strategy, ...]
    features: tuple[str, ...]
    forests: Forests

    def rank(self, problem: Problem, past: Sequence[Neighbour] = ()) -> list[Ranked]:
        """The cheapest first. A strategy that costs twice as much as that gets a quarter of its share."""
        described = describe(problem, past)
        (predicted,) = self.forests.predict(np.array([[described[name] for name in self.features]], float))
        costs = {
            strategy: float(cost)
            for strategy, cost in zip(self.strategies, predicted, strict=True)
            if past or strategy not in WITHOUT_NEIGHBOUR
        }
        least = min(costs.values())
        return [
            Ranked(strategy, cost, max(1, round(TIMEOUT_TRIALS * (least / cost) ** 2)))
            for strategy, cost in sorted(costs.items(), key=lambda item: item[1])
        ]

    def save(self, file: IO[bytes]) -> None:
        strategies = list(map(str, self.strategies))
        np.savez_compressed(file, strategies=strategies, features=self.features, **self.forests._asdict())

    @staticmethod
    def load(file: IO[bytes]) -> "Ranker":
        with np.load(file, allow_pickle=False) as arrays:
            forests = Forests(*(arrays[name] for name in Forests._fields))
            strategies = tuple(map(Strategy, arrays["strategies"].tolist()))
            return Ranker(strategies, tuple(arrays["features"].tolist()), forests)


@cache
def shipped_ranker() -> Ranker:
    with files("rtaffinity.ranking").joinpath(MODEL_FILE).open("rb") as file:
        return Ranker.load(file)
