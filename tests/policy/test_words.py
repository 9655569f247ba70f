import pytest

from tests.policy.hosts import problem, written

WORDS = {
    "max_shared(CriticalTasks, CriticalTasks, N), N =< 1": "no two critical tasks share a CPU",
    "max_apart_core(BackgroundTasks, BackgroundTasks, 0)": "all background tasks share one core",
    "max_shared_cache(CriticalTasks, BackgroundTasks, 0)": (
        "no critical task shares a cache with a background task"
    ),
    "max_shared([Control0], CriticalTasks, 1)": "control0 shares a CPU with no other critical task",
    "max_shared([Bulk0], CriticalTasks, 1)": "bulk0 shares a CPU with exactly 1 critical task",
    "max_shared([3], BackgroundTasks, 0)": "CPU 3 holds no background task",
    "max_apart([3], BackgroundTasks, 0)": "CPU 3 holds every background task",
    "max_apart([Control0], BackgroundTasks, N), N < 3": (
        "control0 shares a CPU with all but at most 2 background tasks"
    ),
    "min_shared(CriticalTasks, BackgroundTasks, 1)": (
        "the critical task with the fewest shares a CPU with exactly 1 background task"
    ),
    "on_isolated_lp_count(CriticalTasks, N), N > 1": "at least 2 critical tasks are on an isolated CPU",
    "\\+ on_big_lp(Bulk0)": "it is not true that bulk0 is on one of the fastest CPUs",
}


@pytest.mark.parametrize("body", WORDS)
def test_a_literal_in_words(body):
    policy = written(problem(2, 2), f"assign(Control0, Bulk0, CriticalTasks, BackgroundTasks) :- {body}.")
    assert policy.sentence == f"A placement is good when {WORDS[body]}."
