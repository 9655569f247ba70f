"""`rtaffinity diagnose` on real loops. Other tests load the machine, so a planted cause need not be first."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from statistics import median

import pytest

from benchmarks.diagnosis.scenes import PlantedScene, running


def diagnose(cli, *arguments, status=1):
    done = cli("diagnose", "--json", "--for", "2s", *arguments)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)["tasks"]


@pytest.mark.parametrize("kind", ["jobs", "inversion", "faults", "quota"])
def test_it_names_a_planted_cause_and_no_innocent_neighbour(cli, plant, sole_hog, kind):
    scene = PlantedScene(kind, "it's <b> (2)", length_us=4000, neighbours="c")
    with running(plant, scene) as loop:
        (task,) = diagnose(cli, "--pid", loop.pid, "--deadline", f"{scene.deadline_us}us").values()
    cause = next(filter(scene.is_named_by, task["causes"]))
    assert task["verdict"] == "unmet" and task["late"] >= task["explained"] > 0
    assert cause["incidents"] >= 5 and cause["remedy"]
    if kind == "jobs":
        assert cause["started_by"] == "launcher" and f"launcher, PID {cause['pid']}" in cause["description"]
    if kind != "quota":
        assert cause["mean_us"] == pytest.approx(median(loop.delays_us), rel=0.4)
    assert sum(cause["share"] for cause in task["causes"]) == pytest.approx(1, abs=0.01)
    assert sum(cause["share"] for cause in task["causes"] if cause["culprit"] == "innocent-cycle") < 0.05


def test_a_healthy_loop_blames_nobody(cli, plant, no_hog):
    with running(plant, PlantedScene("healthy", neighbours="c")) as loop:
        tasks = diagnose(cli, "--pid", loop.pid, "--deadline", "1s", status=0)
    assert [tasks["loop"][key] for key in ("verdict", "late", "causes", "worst")] == ["met", 0, [], []]
    assert tasks["loop"]["period_us"] == 2000 and tasks["loop"]["samples"] > 500


def test_a_thread_that_finishes_no_cycle_is_unknown(cli, root):
    with subprocess.Popen(["sleep", "30"]) as sleeper:
        tasks = diagnose(cli, "--pid", sleeper.pid, "--deadline", "1ms", "--for", "0.5s")
        sleeper.kill()
    assert tasks["sleep"]["verdict"] == "unknown" and "no cycle" in tasks["sleep"]["remark"]


def test_a_soak_test_ends_with_its_process_and_is_not_met(cli, plant):
    with running(plant, PlantedScene("healthy", neighbours=""), seconds=4) as loop:
        task = diagnose(cli, "--pid", loop.pid, "--deadline", "1s", "--for", "1h")["loop"]
    assert task["verdict"] == "unknown" and ("it ended" in task["remark"] or not task["samples"])


def test_a_stopped_loop_is_called_that(cli, plant):
    with running(plant, PlantedScene("healthy", neighbours="")) as loop:
        os.kill(loop.pid, signal.SIGSTOP)
        task = diagnose(cli, "--pid", loop.pid, "--deadline", "1ms", "--period", "4ms", "--for", "0.5s")[
            "loop"
        ]
        os.kill(loop.pid, signal.SIGCONT)
    assert (task["verdict"], task["period_us"]) == ("unknown", 4000) and "stopped, by a" in task["remark"]


def test_on_a_terminal_it_shows_a_table_and_ctrl_c_gives_the_result_and_a_trace(plant, sole_hog, tmp_path):
    ours, theirs = pty.openpty()
    with running(plant, PlantedScene("burst", "[red]\x1b[2J", neighbours="")) as loop:
        options = "--pid", str(loop.pid), "--for", "1h", "--trace", tmp_path / "worst.json"
        command = sys.executable, "-m", "rtaffinity", "diagnose", *options
        process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
        os.close(theirs)
        shown = b""
        while b"%" not in shown:  # The share of the top cause.
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # The terminal's other end has been closed.
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert process.wait() == 0
    assert b"loop has no deadline" in shown and b"The worst cycle" in shown and b"\x1b[2J" not in shown
    steps = [e for e in json.loads((tmp_path / "worst.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert {"cycle", "own"} <= {step["cat"] for step in steps} and all(step["dur"] >= 0 for step in steps)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--pid", "1", "--name", "x"), 2, "only one of"),
        (("--deadline", "500"), 2, "has no unit"),
        (("--for", "0s"), 2, "above zero"),
        (("--config", "/nonexistent.yaml"), 2, "cannot read"),
        (("--name", "x", "--trace", "/nonexistent/worst.json"), 2, "cannot write"),
        (("--name", "no such program"), 1, "no running thread matches --name no such program"),
        (("--thread", "no such thread"), 1, "no real-time thread is called no such thread"),
    ],
)
def test_bad_input_is_refused_at_once(cli, arguments, status, message):
    done = cli("diagnose", *arguments)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


@pytest.mark.parametrize(
    ("kind", "culprit"), [("own", None), ("burst", "camera"), ("lock", "camera"), ("sleep", "a timer")]
)
def test_a_stall_that_outlasts_several_reads_counts_once_at_its_length(cli, plant, sole_hog, kind, culprit):
    if kind != "sleep" and os.environ.get("PYTEST_XDIST_WORKER"):
        pytest.skip("it would stall the loops of other tests, so run it with -n 0")
    scene = PlantedScene(kind, length_us=600_000, every_us=2_000_000, neighbours="")
    with running(plant, scene) as loop:
        (task,) = diagnose(cli, "--pid", loop.pid, "--deadline", "50ms", "--for", "3s").values()
    top = task["causes"][0]
    assert scene.is_named_by(top) and top["culprit"] == culprit and top["incidents"] == 1
    assert top["excess_us"] == pytest.approx(600_000, rel=0.25)


def test_it_names_rt_throttling(cli, plant, sole_hog):
    cgroup = Path(f"/sys/fs/cgroup/cpu/rtaffinity-throttled-{os.getpid()}")
    if not cgroup.with_name("cpu.rt_runtime_us").exists():
        pytest.skip("needs the real-time budgets of cgroup v1")
    cgroup.mkdir()
    try:
        (cgroup / "cpu.rt_period_us").write_text("100000")
        (cgroup / "cpu.rt_runtime_us").write_text("8000")
        with running(plant, PlantedScene("healthy", period_us=20_000, work_us=2000, neighbours="")) as loop:
            (cgroup / "cgroup.procs").write_text(str(loop.pid))
            (task,) = diagnose(cli, "--pid", loop.pid, "--deadline", "10ms", "--for", "3s").values()
    finally:
        cgroup.rmdir()
    assert ("throttled", "RT throttling") in [(cause["kind"], cause["culprit"]) for cause in task["causes"]]
