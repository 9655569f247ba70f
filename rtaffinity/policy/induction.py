"""The bridge from literals and rows to the ILP solver's bit vectors."""

from collections.abc import Sequence

import numpy as np

from rtaffinity.ilp import Feature, solve
from rtaffinity.model.relations import Table
from rtaffinity.model.space import Rows
from rtaffinity.policy.evaluation import Evaluator
from rtaffinity.policy.rules import Body, Literal


def induce(
    evaluator: Evaluator,
    literals: Sequence[Literal],
    positives: Rows,
    negatives: Rows,
    *,
    max_body: int,
    max_clauses: int,
    max_steps: int,
    exact: bool = False,
) -> list[Body]:
    """The program of least size plus errors. A row that is given several times weighs that much more."""
    truth = evaluator.on(np.vstack([positives, negatives])).each(literals)
    positive = np.arange(truth.shape[1]) < len(positives)
    features = [Feature(_bits(line)) for line in truth]
    solution = solve(
        features,
        _bits(positive),
        _bits(~positive),
        max_body=max_body,
        exact=exact,
        max_clauses=max_clauses,
        max_steps=max_steps,
    )
    return [tuple(literals[index] for index in clause) for clause in solution.clauses]


def _bits(flags: Table) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
