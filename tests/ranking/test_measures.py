import itertools
from math import log2

import numpy as np
import pytest

from benchmarks.ranking.measures import dndcg, quickest_orders, udc, usage
from benchmarks.ranking.runs import Response, Runs, cheapest_first

ANSWER, UNKNOWN, FAILURE = Response


def runs(*instances):
    """Each instance is a (time, response) for each backend. The timeout is 25."""
    table = np.array(instances)[:, None]
    return Runs(np.zeros((len(table), 1)), table[..., 0].astype(float), table[..., 1].astype(int), 25)


def answers(*times):
    return [(time, ANSWER) for time in times]


def test_a_slow_answer_costs_less_than_a_quick_unknown_and_that_less_than_an_error():
    given = runs([(0.5, FAILURE), (24, ANSWER), (1, UNKNOWN), (25, FAILURE)])
    assert given.costs.tolist() == [[50.5, 24, 26, 75]]
    assert cheapest_first(given.costs).tolist() == [[1, 2, 0, 3]]


def test_dndcg_runs_from_the_worst_order_to_the_ideal():
    def dcg(first, second, third):
        return first + second / log2(3) + third / 2

    given = runs(answers(5, 1, 9))
    assert dndcg(given, np.array([[1, 0, 2]])) == pytest.approx(1)
    assert dndcg(given, np.array([[2, 0, 1]])) == pytest.approx(0)
    swapped = (dcg(3, 7, 1) - dcg(1, 3, 7)) / (dcg(7, 3, 1) - dcg(1, 3, 7))
    assert dndcg(given, np.array([[0, 1, 2]])) == pytest.approx(swapped)


def test_backends_that_tie_may_come_in_any_order():
    given = runs(answers(1, 1, 9), answers(1, 1, 9))
    assert dndcg(given, np.array([[0, 1, 2], [1, 0, 2]])) == pytest.approx(1)


def test_an_instance_on_which_all_tie_earns_nothing():
    given = runs(answers(1, 2, 3), [(25, FAILURE)] * 3)
    assert dndcg(given, np.array([[2, 1, 0], [0, 1, 2]])) == pytest.approx(0)


def test_udc_counts_time_up_to_the_first_answer_and_no_penalty():
    given = runs(
        [(25, FAILURE), (3, UNKNOWN), (4, ANSWER), (2, ANSWER)],
        [(1, FAILURE), (2, UNKNOWN), (3, UNKNOWN), (4, FAILURE)],
    )
    orders = np.array([[0, 1, 2, 3]] * 2)
    assert usage(given, orders).tolist() == [32, 10]
    assert udc(given, orders) == pytest.approx(42 / 12)
    assert udc(given, cheapest_first(given.costs)) == 1


@pytest.mark.parametrize("repetitions", [1, 5])
def test_no_order_is_quicker_than_the_quickest(repetitions):
    rng, size = np.random.default_rng(repetitions), (30, repetitions, 4)
    given = Runs(np.zeros((30, 1)), rng.uniform(1, 25, size), rng.integers(3, size=size), 25)
    every = [usage(given, np.tile(order, (30, 1))) for order in itertools.permutations(range(4))]
    orders = quickest_orders(given)
    assert (np.sort(orders) == range(4)).all()
    assert usage(given, orders) == pytest.approx(np.min(every, axis=0))
    assert usage(given.singly(), orders.repeat(repetitions, axis=0)).sum() == pytest.approx(
        usage(given, orders).sum()
    )
