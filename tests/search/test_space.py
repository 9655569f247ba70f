import numpy as np
import pytest

from rtaffinity.model.space import Space
from tests.search.problems import allowed, constrained, problem


def ids(space, rows):
    return [tuple(space.assignment(row).values()) for row in rows]


@pytest.mark.parametrize("seed", range(60))
def test_the_space_is_exactly_what_the_problem_allows(seed):
    given, rng = constrained(seed), np.random.default_rng(seed)
    space, expected = Space(given), allowed(given)
    assert sorted(ids(space, space.listed)) == sorted(ids(space, space)) == sorted(expected)
    assert space.size == len(expected)
    assert (space.any() is None) == (not expected)
    wishes = rng.integers(len(given.cpus), size=(30, len(given.tasks)))
    assert set(ids(space, space.repair(wishes, rng))) <= expected
    for row in space.sample(3, rng):
        assert set(ids(space, space.neighbours(row, 50, rng))) <= expected - set(ids(space, [row]))


def test_neighbours_are_moves_and_swaps():
    space = Space(problem(3))
    found = space.neighbours(np.array([0, 1]), 100, np.random.default_rng(0))
    assert sorted(ids(space, found)) == [(0, 0), (0, 2), (1, 0), (1, 1), (2, 1)]


def test_sampling_is_seeded():
    space = Space(problem(16, 4, 12))
    first, again, other = (space.sample(5, np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def names(count):
    return [f"b{at}" for at in range(count)]


@pytest.mark.parametrize(
    "tight",
    [
        problem(64, 0, 64, apart=[names(64)]),
        problem(32, 0, 64, each={name: {"load": 0.4 + 0.3 * (at % 2)} for at, name in enumerate(names(64))}),
        problem(
            40,
            0,
            40,
            apart=[names(40)],
            each={n: {"cpus": [at, (at + 1) % 40]} for at, n in enumerate(names(40))},
        ),
    ],
)
def test_tight_constraints_on_a_big_problem_still_give_assignments(tight):
    space = Space(tight)
    assert tight.allows(space.any())
    assert space.allows(space.sample(20, np.random.default_rng(0))).all()


@pytest.mark.parametrize(
    "impossible",
    [
        problem(63, 0, 64, apart=[names(64)]),
        problem(64, 0, 40, apart=[names(40)], each={name: {"cpus": range(20)} for name in names(21)}),
        problem(20, 0, 21, each={name: {"load": 0.6} for name in names(21)}),
        problem(64, 0, 40, together=[["b0", "b1"], ["b1", "b2"]], apart=[["b0", "b2"]]),
    ],
)
def test_impossible_constraints_on_a_big_problem_are_recognised(impossible):
    assert Space(impossible).any() is None


def test_a_big_space_with_few_assignments_is_exhausted():
    ring = {name: {"cpus": [at, (at + 1) % 30]} for at, name in enumerate(names(30))}
    space, taken, rng = (
        Space(problem(30, 0, 30, apart=[names(30)], each=ring)),
        set(),
        np.random.default_rng(0),
    )
    while (row := space.fresh(taken, rng)) is not None:
        taken.add(row.tobytes())
    assert space.listed is None
    assert len(taken) == 2
