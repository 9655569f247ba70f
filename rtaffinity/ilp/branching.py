"""Branch and bound over unions of clauses: take a positive, and try each clause that covers it, then none."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rtaffinity.ilp.bits import count, unpack
from rtaffinity.ilp.pool import Pool

_ROUNDING = 1e-6
_SAMPLED_CLAUSES = 1000


class _Node(NamedTuple):
    chosen: tuple[int, ...]
    pool: Pool
    paid: int  # For the chosen clauses and the negatives that they cover.
    missing: int  # How many positives they do not cover.


class Branching:
    def __init__(self, miss_cost: int, max_clauses: int, cost_to_beat: int) -> None:
        self._miss_cost, self._max_clauses = miss_cost, max_clauses
        self.cost_to_beat = cost_to_beat  # The caller may lower it at any time.

    def search(self, pool: Pool, positives: int) -> Iterator[tuple[int, tuple[int, ...] | None]]:
        """Yields the steps that each node takes, with its clauses if they beat the cost."""
        stack: list[Iterator[_Node]] = [iter([_Node((), pool, 0, positives)])]
        while stack:
            node = next(stack[-1], None)
            if node is None:
                stack.pop()
                continue
            better = node.paid + node.missing * self._miss_cost < self.cost_to_beat
            yield 60 + 6 * node.pool.steps, node.chosen if better else None
            if len(node.chosen) < self._max_clauses:
                stack.append(self._children(node))

    def _children(self, node: _Node) -> Iterator[_Node]:
        chosen, pool, paid, missing = node
        miss_cost = self._miss_cost
        tp, fp = count(pool.positives), count(pool.negatives)
        slack = self.cost_to_beat - 1 - paid + _ROUNDING
        useful = np.flatnonzero((tp * miss_cost > pool.sizes) & (pool.sizes + fp <= slack))
        while len(useful):
            # Each positive pays at least its share of a clause: of the size, split among what the clause
            # covers, and of the negatives, split among all, since other clauses may cover them too.
            rates = np.minimum(pool.sizes[useful] / tp[useful] + fp[useful] / missing, miss_cost)
            order = rates.argsort(kind="stable")
            useful, rates = useful[order], rates[order]
            covers = pool.positives.take(useful, axis=1)
            reach = np.bitwise_or.accumulate(covers, axis=1)
            reached = count(reach)
            bound = reached[0] * rates[0] + (reached[1:] - reached[:-1]) @ rates[1:]
            bound += miss_cost * (missing - reached[-1])
            if bound > slack:
                return
            floor = (
                miss_cost * (missing - reached[-1])
                + (reached[-1] - tp[useful]) * (pool.sizes[useful] / tp[useful]).min()
            )
            affordable = pool.sizes[useful] + fp[useful] + floor <= slack
            if affordable.all():
                break
            useful = useful[affordable]
        else:
            return
        pool, tp, price = pool.only(useful), tp[useful], (pool.sizes + fp)[useful]
        choices = unpack(covers[:, :_SAMPLED_CLAUSES]).sum(axis=0, dtype=np.int32)
        word, bit = divmod(int(np.where(choices, choices, len(pool) + 1).argmin()), 64)
        covering = np.flatnonzero(covers[word] & np.uint64(1 << bit))
        untried = np.ones(len(pool), bool)
        for column in covering[np.argsort((price - tp * miss_cost)[covering], kind="stable")].tolist():
            untried[column] = False
            rest = pool.after(column, np.flatnonzero(untried))
            yield _Node(
                (*chosen, int(pool.numbers[column])),
                rest,
                paid + int(price[column]),
                missing - int(tp[column]),
            )
        yield _Node(chosen, pool.only(np.flatnonzero(untried)), paid, missing)
