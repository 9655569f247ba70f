from dataclasses import replace

import numpy as np
import pytest

from rtaffinity.config import load_config
from rtaffinity.model.batch import Batch
from rtaffinity.model.goal import Goal
from rtaffinity.model.tally import Tally
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.measurement import Measurement
from rtaffinity.tuning.window import Ending
from tests.tuning.simulated import GOOD, SimulatedPlant

TASKS = """tasks:
  c: {match: {name: c}, role: critical, after: [b, d]}
  a: {match: {name: a}, role: critical}
  b: {match: {name: b}, role: critical, after: [a]}
  d: {match: {name: d}}
  alone: {match: {name: alone}, %s}
"""


def job_of(tmp_path, alone):
    (path := tmp_path / "chain.yaml").write_text(TASKS % alone)
    return Job.of(load_config(path))


def measured(**tails_us):
    tallies = {name: Tally(Goal()) for name in tails_us}
    for name, tally in tallies.items():
        tally.add(Batch(np.full(3000, float(tails_us[name]))))
    return Measurement({}, Ending.PASSED, tallies)


@pytest.mark.parametrize(("alone_us", "score"), [(40, 0.5), (90, 0.9)])
def test_with_no_deadline_a_chain_is_judged_by_the_sum_of_its_tails(tmp_path, alone_us, score):
    job, baseline_us = job_of(tmp_path, "role: critical"), {"a": 100, "b": 800, "c": 100, "alone": 100}

    measurement = measured(a=200, b=200, c=100, alone=alone_us)

    assert job.chains == {frozenset("abcd")}
    assert measurement.score(baseline_us, job.chains) == pytest.approx(score, rel=0.02)


def test_with_a_deadline_each_task_is_judged_alone(tmp_path):
    assert job_of(tmp_path, "deadline: 1ms").chains == frozenset()


class ChainPlant(SimulatedPlant):
    """`control` wakes `bulk`. Apart, the first is a little slower and the second far quicker."""

    def __init__(self):
        super().__init__(lambda _: GOOD, deadline_us=None)
        self.job = Job({"control": Goal(), "bulk": Goal()}, chains=frozenset({self.present()}))

    def tick(self):
        is_apart = self.in_force and len(set(self.in_force)) == 2
        tails_us = {"control": 30.0, "bulk": 100.0} if is_apart else {"control": 10.0, "bulk": 1000.0}
        return replace(
            super().tick(), batches={name: Batch(np.full(100, us)) for name, us in tails_us.items()}
        )


def test_the_best_placement_of_a_chain_is_not_dropped_for_one_slower_link():
    plant = ChainPlant()

    plant.search()

    trials = [decision.numbers for decision in plant.decisions if decision.event == "trial"]
    apart = [trial["ending"] for trial in trials if len(set(trial["assignment"].values())) == 2]
    assert apart == [Ending.PASSED] * 2
    assert plant.in_force in {(0, 1), (1, 0)}
