"""Random assignments that keep a rule, where the rule is too rare to be met by chance."""

import numpy as np

from rtaffinity.model.space import Row, Rows, Space
from rtaffinity.policy.evaluation import Evaluator
from rtaffinity.policy.rules import Body

MOVES = 256


def wander(
    space: Space, evaluator: Evaluator, body: Body, rows: Rows, steps: int, rng: np.random.Generator
) -> Rows:
    """Walk each row about among the allowed ones that satisfy the body, as the rows given must.

    Every move is as likely as its reverse, so the rows tend to a uniform sample.
    """
    rows = rows.copy()
    for step in range(steps):
        moved = _exchange_cpus(space, rows, rng) if step % 3 == 2 else _redraw(space, rows, rng)
        kept = np.flatnonzero(evaluator.on(moved).all(body))
        kept = kept[space.allows(moved[kept])]
        rows[kept] = moved[kept]
    return rows


def _redraw(space: Space, rows: Rows, rng: np.random.Generator) -> Rows:
    """Move anything from one unit to all, of one sort: else a few critical tasks would seldom move alone."""
    units = space.units
    shape = (len(rows), units.count)
    sorts = np.unique([f"{task.kind} {task.role}" for task in space.problem.tasks], return_inverse=True)[1]
    sorts = sorts[units.leaders]
    movable = sorts == rng.choice(np.unique(sorts), (len(rows), 1))
    rate = movable * (1.0 + movable.sum(axis=1, keepdims=True)) ** -rng.random((len(rows), 1))
    choices = np.argsort(~units.usable, axis=1, kind="stable")
    drawn = choices[np.arange(units.count), (rng.random(shape) * units.usable.sum(axis=1)).astype(np.intp)]
    return np.where(rng.random(shape) < rate, drawn, rows[:, units.leaders])[:, units.of_task]


def _exchange_cpus(space: Space, rows: Rows, rng: np.random.Generator) -> Rows:
    """Let an occupied CPU and another trade their tasks, which keeps together those that share one."""
    one = np.take_along_axis(rows, rng.integers(rows.shape[1], size=(len(rows), 1)), axis=1)
    other = rng.integers(len(space.problem.cpus), size=(len(rows), 1))
    return np.where(rows == one, other, np.where(rows == other, one, rows))


def satisfy(
    space: Space, evaluator: Evaluator, body: Body, row: Row, rng: np.random.Generator, patience: int = 20
) -> Row | None:
    """Move the tasks of an allowed row until the body holds. None if `patience` steps gain nothing."""
    fewest, idle = np.inf, 0
    rows = row[None]
    while idle < patience and len(rows):
        shortfall = evaluator.on(rows).shortfall(body)
        # Of equals the first is taken, so the smallest move wins; when stuck, any of them.
        best = rng.choice(np.flatnonzero(shortfall == shortfall.min())) if idle else shortfall.argmin()
        row = np.asarray(rows[best])
        if shortfall[best] == 0:
            return row
        fewest, idle = min(fewest, shortfall[best]), 0 if shortfall[best] < fewest else idle + 1
        rows = _moves(space, row, rng)
    return None


def _moves(space: Space, row: Row, rng: np.random.Generator) -> Rows:
    """Allowed rows in which one unit has moved, two have swapped, or some have joined another."""
    copies = np.tile(row, (MOVES // 4, 1))
    joining = rng.random((len(copies), space.units.count)) < rng.random((len(copies), 1)) ** 4
    joined = np.where(joining[:, space.units.of_task], rng.choice(row, (len(copies), 1)), copies)
    emptied, filled = rng.choice(row, (2, len(copies), 1))
    merged = np.where(copies == emptied, filled, copies)
    leaps = np.vstack([_exchange_cpus(space, copies, rng), joined, merged])
    return np.vstack([space.neighbours(row, MOVES, rng), leaps[space.allows(leaps)]])
