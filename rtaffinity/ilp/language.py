"""The clauses that a learning problem allows, as Popper's bias describes them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Predicate(NamedTuple):
    name: str
    types: tuple[str, ...]  # One for each argument; all the same where the bias gives none.
    inputs: tuple[bool, ...]  # Which arguments must be bound when it is called.
    computes: bool = False  # Whether it has rules, which may not answer every way of calling them.

    @property
    def arity(self) -> int:
        return len(self.types)


class Literal(NamedTuple):
    predicate: int  # An index into `Language.body`.
    variables: tuple[int, ...]  # The head's are numbered first.


@dataclass(frozen=True)
class Language:
    head: Predicate
    body: tuple[Predicate, ...]
    max_vars: int
    max_body: int
    datalog: bool = True  # Whether each variable of the head must appear in the body.
    single_types: frozenset[str] = frozenset()  # Types of which a clause has no variable but the head's.

    def literals(
        self, types: tuple[str, ...], bound: frozenset[int]
    ) -> Iterator[tuple[Literal, tuple[str, ...]]]:
        """Each literal that can follow variables of these types, and the types after it."""
        for index, predicate in enumerate(self.body):
            partial: list[tuple[tuple[int, ...], tuple[str, ...]]] = [((), types)]
            for wanted, is_input in zip(predicate.types, predicate.inputs, strict=True):
                longer = []
                for chosen, known in partial:
                    for variable, found in enumerate(types):
                        if found == wanted and variable not in chosen and (variable in bound or not is_input):
                            longer.append(((*chosen, variable), known))
                    if not is_input and len(known) < self.max_vars and wanted not in self.single_types:
                        longer.append(((*chosen, len(known)), (*known, wanted)))
                partial = longer
            for chosen, known in partial:
                yield Literal(index, chosen), known

    def clause(self, groups: Iterable[Sequence[Literal]]) -> str:
        """Prolog text. Each group has its own body-only variables, and its literals in calling order."""
        numbers: dict[tuple[int, int], int] = {}

        def call(name: str, variables: Iterable[int], group: int) -> str:
            keys = ((group if variable >= self.head.arity else 0, variable) for variable in variables)
            return f"{name}({','.join(f'V{numbers.setdefault(key, len(numbers))}' for key in keys)})"

        head = call(self.head.name, range(self.head.arity), 0)
        body = [
            call(self.body[predicate].name, variables, group)
            for group, literals in enumerate(groups)
            for predicate, variables in literals
        ]
        return f"{head}:- {', '.join(body)}."
