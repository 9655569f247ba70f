"""Every clause that a best program may need, smallest first.

Among the cheapest programs take one of least size, with each clause spelled by the earliest features.
Then each clause covers more positives than it costs, each feature removes more negatives than it costs,
and no smaller or earlier clause has the same cover. All three hold for a clause's prefixes too, so a
prefix that fails one is not extended.
"""

from collections import defaultdict
from typing import NamedTuple

from rtaffinity.ilp.task import Budget, Clause, Task

_MEMORY_BYTES = 80_000_000
_CLAUSE_OVERHEAD_BYTES = 500


class _Prefix(NamedTuple):
    features: tuple[int, ...]
    cover: int
    variables: int
    mentions: int
    siblings: list[int]  # The features that were worth adding to its parent. No other is worth adding to it.
    position: int


def candidate_clauses(
    task: Task, cost_to_beat: int, budget: Budget, max_steps: float
) -> tuple[list[Clause], bool]:
    """The clauses, and whether the list is complete."""
    features, positives, negatives, miss_cost = task.features, task.positives, task.negatives, task.miss_cost
    examples = positives | negatives
    room = _MEMORY_BYTES // (_CLAUSE_OVERHEAD_BYTES + examples.bit_length() // 3)
    max_size = min(task.max_body + 1, cost_to_beat)

    def affordable(size: int, fp: int) -> bool:
        return fp == 0 if task.exact else size + fp <= cost_to_beat

    clauses: list[Clause] = []
    root = _Prefix((), examples, 0, 0, list(range(len(features))), 0)
    smallest: dict[tuple[int, int, int], int] = {}  # For each cover, with its variables and mentions.
    by_size: dict[int, dict[tuple[int, int, int], _Prefix]] = defaultdict(dict, {1: {(-1, 0, 0): root}})
    complete = True
    for size in range(1, max_size + 1):
        for chosen, cover, variables, mentions, siblings, position in sorted(by_size.pop(size, {}).values()):
            fp = (cover & negatives).bit_count()
            if chosen and mentions == task.must_mention and affordable(size, fp):
                clauses.append(Clause(size, chosen, cover))
            if size == max_size or not complete:
                continue
            useful: list[int] = []
            for index in siblings[position:]:
                test, test_size, test_variables, test_mentions = features[index]
                new_size, new_variables = size + test_size, variables + test_variables
                if new_size > max_size or new_variables > task.max_variables:
                    continue
                narrowed = cover & test
                tp = (narrowed & positives).bit_count()
                if tp * miss_cost <= new_size:
                    continue
                new_fp = narrowed.bit_count() - tp
                pays = fp - new_fp > (0 if task.exact else test_size)
                if chosen and not pays and not test_mentions & ~mentions:
                    continue
                useful.append(index)
                if new_size == max_size and not affordable(new_size, new_fp):
                    continue
                key, spelling = (narrowed, new_variables, mentions | test_mentions), (*chosen, index)
                if rival_size := smallest.get(key):
                    if rival_size < new_size or (rival_size, by_size[rival_size][key].features) < (
                        new_size,
                        spelling,
                    ):
                        continue
                    del by_size[rival_size][key]
                smallest[key] = new_size
                by_size[new_size][key] = _Prefix(spelling, *key, useful, len(useful))
            going = budget.spend(2 + len(siblings) - position + 2 * len(useful))
            complete = going and len(smallest) < room and budget.steps < max_steps
    return clauses, complete
