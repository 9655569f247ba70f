"""The guard gets a CPU whatever a trial has put on them. Each case runs in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, time
from rtaffinity.node.own_scheduling import SelfAffinity, TrialPriority
def now():
    return os.sched_getparam(0).sched_priority
priority = TrialPriority(SelfAffinity(set()))
"""


def run(code, *prefix):
    argv = [*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, timeout=60, check=True).stdout.split()


def test_a_guard_that_is_late_with_work_of_its_own_stays_ordinary(root):
    """With a real-time priority it would starve an ordinary critical task for as long as that work takes."""
    code = """
        priority.hurry(True)
        seen, until = [], time.monotonic() + 0.5
        while time.monotonic() < until:
            seen.append(bool(now()))
        print(sum(seen) / len(seen))
    """
    assert float(*run(code)) < 0.5


@pytest.mark.parametrize("is_real_time", [False, True])
def test_it_takes_the_best_nice_value_only_where_no_critical_task_would_feel_that(root, scene, is_real_time):
    scene.start("control")
    if is_real_time:
        os.sched_setscheduler(scene.processes["control"].pid, os.SCHED_FIFO, os.sched_param(1))
    config = scene.configure({"control": {"deadline": "200us"}}, mode="enforce")
    code = f"""
        from pathlib import Path
        from rtaffinity import paths
        from rtaffinity.config import load_config
        from rtaffinity.model.accepted import Candidate
        from rtaffinity.node.node import Node
        from rtaffinity.node.session import open_session
        from rtaffinity.tuning.guard import TrialCost
        cpu, config = {scene.cpus[0]}, load_config(Path("{config}"))
        candidate = Candidate(dict(control=cpu), dict(control=frozenset([cpu])))
        with open_session(paths.run_dir(), paths.state_dir(), id) as session, Node(config, session) as node:
            list(node.runner.begin(candidate, "trial", TrialCost(), dict()))
            print(os.nice(0))
            node.runner.undo("done")
            print(os.nice(0))
    """
    usual = str(os.nice(0))
    assert run(code) == ["-20" if is_real_time else usual, usual]


def test_the_favour_and_the_helper_end_after_the_trial(root):
    code = """
        priority.hurry(True)
        time.sleep(0.05)
        priority.hurry(False)
        (helper,) = priority.child_pids
        while priority.child_pids:
            time.sleep(0.01)
            priority.tick()
        print(now(), os.getpriority(os.PRIO_PROCESS, 0) > -20, os.path.exists(f"/proc/{helper}"))
    """
    assert run(code) == ["0", "True", "False"]


@pytest.mark.parametrize("in_trial", [True, False])
def test_it_outranks_a_poller_that_has_taken_its_only_cpu(root, sole_hog, in_trial):
    """Also just after a trial, when it may still have the lowest real-time priority."""
    code = f"""
        priority.hurry(True)
        priority.hurry({in_trial})
        if not (poller := os.fork()):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(50))
            until = time.monotonic() + 0.5
            while time.monotonic() < until: pass
            os._exit(0)
        while now() < 99 and not os.waitpid(poller, os.WNOHANG)[0]: pass
        print(now())
        os.kill(poller, 9)
    """
    assert run(code, "taskset", "-c", str(max(os.sched_getaffinity(0)))) == ["99"]


@pytest.mark.parametrize(
    "prefix", [("chrt", "-f", "3"), ("setpriv", "--bounding-set=-sys_nice", "prlimit", "-r0")]
)
def test_an_operators_priority_stays_and_so_does_a_refusal(root, prefix):
    code = """
        before = now()
        priority.hurry(True)
        time.sleep(0.1)
        priority.tick()
        priority.close()
        print(now() - before)
    """
    assert run(code, *prefix) == ["0"]
