"""Random assignments that keep a rule, where the rule is too rare to be met by chance."""

import numpy as np
from numpy.typing import NDArray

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
    rows, kinds = rows.copy(), (_redraw, _swap_units, _redraw, _exchange_cpus)
    for step in range(steps):
        moved = kinds[step % len(kinds)](space, rows, rng)
        kept = np.flatnonzero(evaluator.on(moved).all(body))
        kept = kept[space.allows(moved[kept])]
        rows[kept] = moved[kept]
    return rows


def regrouped(space: Space, row: Row, count: int, rng: np.random.Generator) -> Rows:
    """Allowed rows in which groups of the row's tasks have moved as one. People choose such placements.

    A tight rule leaves islands of them, which no walk would reach.
    """
    cpus, sorts = row[space.units.leaders], _sorts(space)
    by_both = np.unique(cpus * len(sorts) + sorts, return_inverse=True)[1]
    groupings = np.array([np.unique(cpus, return_inverse=True)[1], sorts, by_both, np.arange(len(cpus))])
    rows = np.tile(cpus, (count, 1))
    for share in (1, 0.5):
        groups = groupings[rng.integers(len(groupings), size=count)]
        targets = rng.integers(len(space.problem.cpus), size=rows.shape)
        targets = np.where(rng.random(rows.shape) < 0.3, rng.choice(cpus, rows.shape), targets)
        moving = rng.random(rows.shape) < share * rng.random((count, 1)) ** 2
        moving[np.arange(count), groups[np.arange(count), rng.integers(len(cpus), size=count)]] |= share == 1
        rows = np.where(np.take_along_axis(moving, groups, 1), np.take_along_axis(targets, groups, 1), rows)
    rows = np.unique(rows, axis=0)[:, space.units.of_task]
    return rng.permutation(rows[space.allows(rows)])


def _redraw(space: Space, rows: Rows, rng: np.random.Generator) -> Rows:
    """Move anything from one unit to all, of one sort: else a few critical tasks would seldom move alone."""
    units = space.units
    shape = (len(rows), units.count)
    sorts = _sorts(space)
    movable = sorts == rng.choice(np.unique(sorts), (len(rows), 1))
    rate = movable * (1.0 + movable.sum(axis=1, keepdims=True)) ** -rng.random((len(rows), 1))
    choices = np.argsort(~units.usable, axis=1, kind="stable")
    drawn = choices[np.arange(units.count), (rng.random(shape) * units.usable.sum(axis=1)).astype(np.intp)]
    return np.where(rng.random(shape) < rate, drawn, rows[:, units.leaders])[:, units.of_task]


def _sorts(space: Space) -> NDArray[np.intp]:
    """A number for each unit, the same for those of one kind and role."""
    sorts = np.unique([f"{task.kind} {task.role}" for task in space.problem.tasks], return_inverse=True)[1]
    return np.asarray(sorts[space.units.leaders])


def _swap_units(space: Space, rows: Rows, rng: np.random.Generator) -> Rows:
    """Let two units trade CPUs, which keeps a count that moving either alone would break."""
    each, cpus = np.arange(len(rows)), rows[:, space.units.leaders]
    one, other = rng.integers(space.units.count, size=(2, len(rows)))
    cpus[each, one], cpus[each, other] = cpus[each, other], cpus[each, one]
    return cpus[:, space.units.of_task]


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
