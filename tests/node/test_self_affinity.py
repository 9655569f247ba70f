import os
import subprocess
import sys

import pytest

CPUS = sorted(os.sched_getaffinity(0))


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
@pytest.mark.parametrize(("isolated", "kept"), [([], CPUS), (CPUS[1:], CPUS[:1]), (CPUS, CPUS)])
def test_it_leaves_isolated_cpus_unless_it_has_no_other(isolated, kept):
    code = f"""if True:
        import os
        from rtaffinity.node.own_scheduling import SelfAffinity
        SelfAffinity(set({isolated})).avoid([], set())
        print(sorted(os.sched_getaffinity(0)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{kept}\n"


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_a_thread_and_a_child_that_start_during_a_boost_do_not_keep_its_cpus():
    code = f"""if True:
        import os, subprocess, threading
        from rtaffinity.node.own_scheduling import SelfAffinity
        affinity = SelfAffinity(set({CPUS[1:]}))
        os.sched_setaffinity(0, {CPUS})
        (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
        with subprocess.Popen("cat", stdin=subprocess.PIPE) as child:
            affinity.restore()
            affinity.avoid([], set(), [child.pid])
            print([sorted(os.sched_getaffinity(tid)) for tid in (0, thread.native_id, child.pid)])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{[CPUS[:1]] * 3}\n"
