"""Runs a clause's body on all examples at once. A ground term is known only by a number.

The background is asked only what Prolog itself would ask on the way through some example, and asked it once.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from rtaffinity.ilp.language import Literal
from rtaffinity.ilp.task import Budget

Values = tuple[int, ...]
Bindings = dict[Values, int]
"""For each choice of values for the body-only variables, the examples on which the literals so far hold."""

Background = Callable[[int, tuple[bool, ...], list[Values]], list[list[Values]] | None]
"""Given a predicate, which of its arguments are bound, and several choices of values for those: the values
that each call gives the other arguments. None if the predicate cannot be called like that."""


_MAX_JOIN_BYTES = 40_000_000
_BINDING_OVERHEAD_BYTES = 200
_KEYS_IN_A_QUESTION = 250


class Abandoned(Exception):
    """A join would take too much memory, or time ran out."""


class Evaluator:
    def __init__(
        self, examples: Sequence[Values], arity: int, background: Background, budget: Budget
    ) -> None:
        self._examples, self._arity, self._background = examples, arity, background
        self._everything = (1 << len(examples)) - 1
        self._having: list[dict[int, int]] = [defaultdict(int) for _ in range(arity)]
        for index, example in enumerate(examples):
            for having, value in zip(self._having, example, strict=True):
                having[value] |= 1 << index
        self._answers: dict[tuple[int, tuple[bool, ...]], dict[Values, list[Values]]] = defaultdict(dict)
        self.start: Bindings = {(): self._everything}
        self._budget = budget
        self._max_bindings = _MAX_JOIN_BYTES // (_BINDING_OVERHEAD_BYTES + len(examples) // 16)

    def join(self, bindings: Bindings, literal: Literal, variables: int) -> Bindings | None:
        """The bindings after one more literal, in a clause that had this many variables."""
        mode = tuple(variable < variables for variable in literal.variables)
        bound = [variable for variable in literal.variables if variable < variables]
        calls = self._calls(bindings, bound)
        answers = self._answers[literal.predicate, mode]
        unasked = list(dict.fromkeys(key for _, key, _ in calls if key not in answers))
        for start in range(0, len(unasked), _KEYS_IN_A_QUESTION):
            keys = unasked[start : start + _KEYS_IN_A_QUESTION]
            if not self._budget.spend(10 * len(keys)):
                raise Abandoned
            found = self._background(literal.predicate, mode, keys)
            if found is None:
                return None
            answers.update(zip(keys, found, strict=True))
        joined: Bindings = {}
        for values, key, examples in calls:
            for answer in answers[key]:
                extended = values + answer
                joined[extended] = joined.get(extended, 0) | examples
            if len(joined) > self._max_bindings:
                raise Abandoned
        self._budget.spend(10 + len(calls) + len(joined))
        return joined

    def _calls(self, bindings: Bindings, bound: list[int]) -> list[tuple[Values, Values, int]]:
        """Splits each binding's examples by the arguments that they give the call."""
        arity = self._arity
        from_head = [variable for variable in bound if variable < arity]
        if not from_head:
            places = [variable - arity for variable in bound]
            return [
                (values, tuple([values[at] for at in places]), examples)
                for values, examples in bindings.items()
            ]
        calls = []
        for values, rest in bindings.items():
            while rest:
                row = self._examples[rest.bit_length() - 1] + values
                alike = rest
                for variable in from_head:
                    alike &= self._having[variable][row[variable]]
                calls.append((values, tuple([row[variable] for variable in bound]), alike))
                rest ^= alike
            if len(calls) > max(self._max_bindings, len(self._examples)):
                raise Abandoned
        return calls
