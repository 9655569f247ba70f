"""SIGKILL of `tune`, with nobody there to run the next command."""

import subprocess
import sys

from rtaffinity import paths
from rtaffinity.placement import Placer
from tests.cli.test_tune import start_endless_trial


def test_the_trial_of_a_killed_tune_is_undone(scene):
    process, before = start_endless_trial(scene)

    process.kill()

    assert "the tasks were returned to their original CPUs" in process.communicate()[1]
    assert scene.kernel_state() == before


def test_the_next_writer_waits_for_a_recovery(instance):
    code = """if True:
        import time
        from rtaffinity import paths, placement
        with placement.Placer(paths.run_dir(), briefly=True):
            print(flush=True)
            time.sleep(0.3)
            (paths.run_dir() / "done").touch()"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as recovery:
        recovery.stdout.readline()
        with Placer(paths.run_dir()):
            assert (paths.run_dir() / "done").exists()
