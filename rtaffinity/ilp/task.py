"""What the solver's stages share. A set of examples is an int with one bit for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Feature(NamedTuple):
    """One test on an example: a literal, or a group of literals linked by body-only variables."""

    cover: int
    size: int = 1
    variables: int = 0  # How many body-only variables it needs.
    mentions: int = 0  # The head's variables that it uses, a bit for each.


class Clause(NamedTuple):
    size: int  # Literals, with the head.
    features: tuple[int, ...]
    cover: int


Program = tuple[Clause, ...]


@dataclass(frozen=True)
class Task:
    features: Sequence[Feature]
    positives: int
    negatives: int
    max_body: int
    max_clauses: int
    max_variables: int
    must_mention: int
    exact: bool

    @property
    def miss_cost(self) -> int:
        """Exact mode makes a missed positive dearer than any clause that would cover it."""
        clauses = self.max_clauses if self.max_clauses < self.positives.bit_count() else 1
        return clauses * (self.max_body + 1) + 1 if self.exact else 1

    def errors(self, program: Program) -> tuple[int, int]:
        """False positives and false negatives."""
        cover = union(program)
        return (cover & self.negatives).bit_count(), (self.positives & ~cover).bit_count()

    def cost(self, program: Program) -> int:
        fp, fn = self.errors(program)
        return sum(clause.size for clause in program) + fp + fn * self.miss_cost


def union(program: Program) -> int:
    cover = 0
    for clause in program:
        cover |= clause.cover
    return cover


class Budget:
    """Counts work in steps, each roughly a microsecond, and asks the caller now and then whether to stop."""

    _STEPS_BETWEEN_QUESTIONS = 2000

    def __init__(self, max_steps: int | None = None, stop: Callable[[], bool] | None = None) -> None:
        self._max_steps = max_steps
        self._stop = stop
        self._next_question = 0
        self.steps = 0
        self.stopped = False

    @property
    def spent(self) -> bool:
        return self.stopped or (self._max_steps is not None and self.steps > self._max_steps)

    def spend(self, steps: int) -> bool:
        """Whether work may go on."""
        self.steps += steps
        if self._stop and not self.stopped and self.steps >= self._next_question:
            self._next_question = self.steps + self._STEPS_BETWEEN_QUESTIONS
            self.stopped = self._stop()
        return not self.spent
