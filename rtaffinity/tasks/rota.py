"""Spreads reads over time, so that a large machine costs no more a second than a small one."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Generic, TypeVar

Key = TypeVar("Key")


class Rota(Generic[Key]):
    """Ids that wait their turn. One that is already waiting keeps its place."""

    def __init__(self) -> None:
        self._waiting: dict[Key, None] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, ids: Iterable[Key]) -> None:
        self._waiting.update(dict.fromkeys(ids))

    def take(self, count: int) -> list[Key]:
        taken = list(islice(self._waiting, count))
        for id_ in taken:
            del self._waiting[id_]
        return taken


def ration(budget: int, wants: Mapping[Key, int]) -> Iterator[tuple[Key, int]]:
    """Share reads out evenly. What the modest leave goes to the others, and each gets at least one."""
    for rank, key in enumerate(sorted(wants, key=wants.__getitem__)):
        share = min(wants[key], max(1, budget // (len(wants) - rank)))
        budget -= share
        yield key, share
