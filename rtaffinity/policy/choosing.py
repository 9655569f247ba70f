"""Finding an assignment that satisfies a policy, with no trials."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rtaffinity.model.policy import Policy
from rtaffinity.model.problem import Assignment, Problem
from rtaffinity.model.relations import Relation
from rtaffinity.model.space import Row, Rows, Space
from rtaffinity.policy.evaluation import Evaluator
from rtaffinity.policy.rules import Body
from rtaffinity.policy.wandering import satisfy

ATTEMPTS = 2
PATIENCE = 100


def choose_assignment(
    policy: Policy, problem: Problem, preferred: Assignment | None = None, knowledge: Iterable[Relation] = ()
) -> dict[str, int] | None:
    """An allowed assignment that the policy covers and that moves few tasks from `preferred`.

    `preferred` may lack tasks, or name tasks and CPUs that are gone. Where assignments can be listed, the
    answer is the nearest and None means that there is none; otherwise None means that none was found.
    """
    space, evaluator = Space(problem), Evaluator(problem, knowledge)
    bodies = evaluator.bodies(policy)
    wish = np.array([evaluator.positions.get((preferred or {}).get(t.name, -1), -1) for t in problem.tasks])
    if space.listed is not None:
        found = space.listed[evaluator.on(space.listed).any(bodies)]
    else:
        rows = [row for body in bodies if (row := _search(space, evaluator, body, wish)) is not None]
        found = np.array(rows, dtype=np.intp).reshape(-1, len(wish))
    if not len(found):
        return None
    return space.assignment(found[np.lexsort((_crowding(found), (found != wish).sum(axis=1)))[0]])


def _search(space: Space, evaluator: Evaluator, body: Body, wish: Row) -> Row | None:
    rng = np.random.default_rng(0)
    anywhere = space.sample(ATTEMPTS, rng)
    starts = np.vstack([space.repair(np.where(wish < 0, anywhere[:1], wish), rng), anywhere])
    for start in starts:
        if (row := satisfy(space, evaluator, body, start, rng, PATIENCE)) is not None:
            return _return_tasks(space, evaluator, body, row, wish)
    return None


def _return_tasks(space: Space, evaluator: Evaluator, body: Body, row: Row, wish: Row) -> Row:
    """Put back, one by one, the units that did not have to move."""
    unit_of = space.units.of_task
    while True:
        away = np.flatnonzero((row != wish) & (wish >= 0))
        rows = np.where(unit_of == unit_of[away, None], wish[away, None], row)
        rows = rows[(rows != wish).sum(axis=1) < np.count_nonzero(row != wish)]
        rows = rows[space.allows(rows) & evaluator.on(rows).all(body)]
        if not len(rows):
            return row
        row = rows[0]


def _crowding(rows: Rows) -> NDArray[np.intp]:
    counts: NDArray[np.intp] = (rows[:, :, None] == rows[:, None, :]).sum(axis=(1, 2))
    return counts
