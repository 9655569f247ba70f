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
