"""Every clause that a best program may need, smallest first.

Among the cheapest programs take one of least size, with each clause spelled by the earliest features.
Then each clause covers more positives than it costs, each feature removes more negatives than it costs,
and no smaller or earlier clause has the same cover. All three hold for a clause's prefixes too, so a
prefix that fails one is not extended.
"""

from collections import defaultdict
from typing import NamedTuple

from rtaffinity.ilp.task import Budget, Clause, Task

_MEMORY_BYTES = 70_000_000
_CLAUSE_OVERHEAD_BYTES = 400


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
    room = _MEMORY_BYTES // (_CLAUSE_OVERHEAD_BYTES + examples.bit_length() // 4)
    max_size = min(task.max_body + 1, cost_to_beat)
    clauses: list[Clause] = []
    seen = set()
    by_size: dict[int, list[_Prefix]] = defaultdict(list)
    by_size[1].append(_Prefix((), examples, 0, 0, list(range(len(features))), 0))
    complete = True
    for size in range(1, max_size + 1):
        for chosen, cover, variables, mentions, siblings, position in sorted(by_size.pop(size, ())):
            if (cover, variables, mentions) in seen:
                continue
            fp = (cover & negatives).bit_count()
            if chosen:
                seen.add((cover, variables, mentions))
                if mentions == task.must_mention and (fp == 0 if task.exact else size + fp <= cost_to_beat):
                    clauses.append(Clause(size, chosen, cover))
            if size == max_size or not complete:
                continue
            useful: list[int] = []
            for index in siblings[position:]:
                test, test_size, test_variables, test_mentions = features[index]
                new_size = size + test_size
                if new_size > max_size or variables + test_variables > task.max_variables:
                    continue
                narrowed = cover & test
                tp = (narrowed & positives).bit_count()
                if tp * miss_cost <= new_size:
                    continue
                new_fp = narrowed.bit_count() - tp
                if (
                    chosen
                    and not test_mentions & ~mentions
                    and fp - new_fp <= (0 if task.exact else test_size)
                ):
                    continue
                useful.append(index)
                if new_size == max_size and (new_fp if task.exact else new_size + new_fp > cost_to_beat):
                    continue
                room -= 1
                by_size[new_size].append(
                    _Prefix(
                        (*chosen, index),
                        narrowed,
                        variables + test_variables,
                        mentions | test_mentions,
                        useful,
                        len(useful),
                    )
                )
            going = budget.spend(2 + len(siblings) - position + 2 * len(useful))
            complete = going and room > 0 and budget.steps < max_steps
    return clauses, complete
