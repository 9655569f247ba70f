import pytest

from rtaffinity import Problem, Search
from rtaffinity.policy import covers

PROBLEM = Problem.from_dict(
    {
        "cpus": [{"id": cpu} for cpu in range(4)],
        "interrupts": {"critical": [0], "background": [0]},
        "tasks": [{"name": "control", "role": "critical", "deadline_us": 200}, {"name": "bulk"}],
    }
)


def test_a_lucky_first_trial_does_not_make_a_rule_that_allows_everything():
    search, winner = Search(PROBLEM), {"control": 0, "bulk": 1}
    search.tell(winner, {"control": 50})

    policy = search.policy(winner, placement_matters=True)

    assert covers(policy, PROBLEM, winner)
    assert not any(covers(policy, PROBLEM, {"control": cpu, "bulk": 1}) for cpu in (1, 2, 3))
    assert "a guess" in policy.evidence


@pytest.mark.parametrize(
    ("latency_us", "cut_short"), [({"control": 7560}, False), ({"control": 60}, True), ({}, True)]
)
def test_a_gross_or_unexplained_failure_does_not_widen_the_rule(latency_us, cut_short):
    problem = Problem.from_dict(
        {"cpus": [{"id": 0}, {"id": 1}], "tasks": [{"name": "control", "deadline_us": 500}, {"name": "bulk"}]}
    )
    search, winner = Search(problem), {"control": 0, "bulk": 1}
    search.tell({"control": 1, "bulk": 1}, latency_us, cut_short=cut_short)
    search.tell(winner, {"control": 48})

    policy = search.policy(winner)

    assert covers(policy, problem, winner)
    assert not covers(policy, problem, {"control": 0, "bulk": 0})
