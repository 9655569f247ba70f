import pytest

from rtaffinity.cli.diagnosis.terminal import say_diagnosis
from rtaffinity.model.causes import Cause, CauseKind
from rtaffinity.tuning.remedies import remedy


@pytest.mark.parametrize(("name", "moves"), [("local_timer", False), ("arch_timer", False), ("eth0", True)])
def test_only_an_interrupt_that_can_move_is_advised_to(name, moves):
    assert remedy(Cause(CauseKind.IRQ, name)).startswith("Move that interrupt") == moves


def test_a_missed_deadline_is_told_first_and_then_the_largest_delay(capsys):
    def task(median_us, max_us, deadline_us=None):
        times = {"median_us": median_us, "max_us": max_us, "deadline_us": deadline_us}
        return times | {"samples": 9, "late": 1, "explained": 1, "remark": None, "causes": [], "worst": []}

    tasks = {"steady": task(9000, 9100), "jittery": task(50, 5000), "missing": task(50, 300, 200)}
    say_diagnosis({"tasks": tasks})

    assert [text.split()[0] for text in capsys.readouterr().out.split("\n\n")] == list(tasks)[::-1]
