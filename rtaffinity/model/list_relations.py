"""Relations on lists of tasks, which let one rule serve any number of them.

Each counts how often a plain relation holds, so it needs no table of its own:

    on_intr_lp_count(Tasks, N)     N of the tasks are on an interrupted CPU
    diff_caches_count(Pairs, N)    N of the pairs A-B are on different caches
    max_shared(Some, Others, N)    none of Some shares a CPU with more than N of Others; min_ likewise
"""

from enum import Enum, auto

NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six")

COUNTING = f"""\
% Counting, for the relations on lists of tasks.
{" ".join(f"{word}({number})." for number, word in enumerate(NUMBER_WORDS))}
count_tasks(R,Tasks,N) :- include(R,Tasks,Held), length(Held,N).
count_pairs(R,Pairs,N) :- findall(A, (member(A-B,Pairs), call(R,A,B)), Held), length(Held,N).
count_each(R,Some,Others,Ns) :- findall(N, (member(A,Some), count_tasks(call(R,A),Others,N)), Ns).
count_max(R,Some,Others,N) :- count_each(R,Some,Others,Ns), max_list([0|Ns],Max), N = Max.
count_min(R,Some,Others,N) :- count_each(R,Some,Others,Ns), (min_list(Ns,Min) -> N = Min ; N = 0)."""

_STEMS = {"shares_lp": "shared", "diff_lps": "apart"}
for _level in ("core", "cache", "node"):
    _STEMS |= {f"shares_{_level}": f"shared_{_level}", f"diff_{_level}s": f"apart_{_level}"}


class Tally(Enum):
    COUNT = auto()
    MAX = auto()
    MIN = auto()


def tallies(relation: str, arity: int) -> dict[Tally, str]:
    """The names of the list relations that a plain one gives."""
    stem = _STEMS.get(relation, relation)
    names = {Tally.COUNT: f"{relation}_count", Tally.MAX: f"max_{stem}", Tally.MIN: f"min_{stem}"}
    return {1: {Tally.COUNT: names[Tally.COUNT]}, 2: names}.get(arity, {})


def definitions(relation: str, arity: int) -> list[str]:
    """Those relations in Prolog. They need COUNTING."""
    templates = {
        Tally.COUNT: "{}(L,N) :- count_tasks({},L,N)." if arity == 1 else "{}(L,N) :- count_pairs({},L,N).",
        Tally.MAX: "{}(K,L,N) :- count_max({},K,L,N).",
        Tally.MIN: "{}(K,L,N) :- count_min({},K,L,N).",
    }
    return [templates[tally].format(name, relation) for tally, name in tallies(relation, arity).items()]
