"""A culprit that has ended is traced to the program that started it."""

import os
import subprocess
from contextlib import closing

import pytest

from rtaffinity.latency.diagnosis.facts import ContextReader
from rtaffinity.latency.diagnosis.history import EventHistory
from rtaffinity.model.causes import Cause, CauseKind
from rtaffinity.model.members import Members
from rtaffinity.tuning.remedies import describe

JOB = "(sh -c 'echo $$'; :); echo ended; read _"
"""The job's parent is a subshell, which ends too."""


@pytest.mark.parametrize("kept_its_cpus", [True, False])
def test_it_gets_its_nearest_living_ancestor_and_that_task_unless_it_left_its_cpus(root, kept_its_cpus):
    cpus = sorted(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(cpus[0]), "sh", "-c", JOB]
    with (
        closing(EventHistory(dict.fromkeys(cpus, 1))) as history,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as starter,
    ):
        job, _ = int(starter.stdout.readline()), starter.stdout.readline()
        facts = ContextReader(history.forks)
        facts.follow({"backup": Members(whole_pids=frozenset([starter.pid]))}, (), 0)
        cpu = cpus[0] + (not kept_its_cpus)
        (cause,) = facts.named([Cause(CauseKind.THREAD, "gzip", excess_us=9, cpu=cpu, tid=job, priority=0)])

    assert (cause.culprit, cause.tid, cause.started_by, cause.pid) == ("gzip", job, "sh", starter.pid)
    assert cause.task == ("backup" if kept_its_cpus else None)
    assert describe(cause).startswith(f"gzip (ordinary, started by sh, PID {starter.pid}")
