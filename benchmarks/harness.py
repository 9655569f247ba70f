"""Real tasks and a real daemon in folders of their own, for the benchmarks. Needs root and two CPUs."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

# By name, as the tests have no annotations for mypy to follow.
Scene, Daemon = import_module("tests.scene").Scene, import_module("tests.daemon.running").Daemon
eventually = import_module("tests.scene").eventually
own_cgroup = import_module("tests.cgroup").own_cgroup

CONFIG = Path("config.yaml")
TUNE_LOG = Path("tune.log")
IN_GUEST = bool(os.environ.get("RTAFFINITY_IN_GUEST"))
"""Only there may a benchmark move what it did not start."""


def use_instance(folder: Path) -> None:
    os.environ.update(RTAFFINITY_RUN_DIR=str(folder / "run"), RTAFFINITY_STATE_DIR=str(folder / "state"))


@contextmanager
def own_instance() -> Iterator[Path]:
    """Work in a new folder, with an rtaffinity that knows nothing yet."""
    with tempfile.TemporaryDirectory(prefix="rta-") as folder, chdir(folder):
        use_instance(Path(folder))
        yield Path(folder)


def tune(
    limit_s: int, *options: str, environment: Mapping[str, str] | None = None
) -> tuple[dict[str, Any], str]:
    """The result of a search on `CONFIG`, and what it printed meanwhile, which goes to `TUNE_LOG`."""
    command = [sys.executable, "-m", "rtaffinity", "tune", "--json", "--config", str(CONFIG), *options]
    with (
        TUNE_LOG.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment) as search,
    ):
        try:
            out = search.communicate(timeout=limit_s)[0]
        except subprocess.TimeoutExpired:
            search.terminate()
            search.communicate()
            out = json.dumps({"outcome": "stopped", "reason": f"it had not ended after {limit_s} s"}).encode()
    log = TUNE_LOG.read_text()
    with suppress(ValueError):
        return json.loads(out), log
    return {"outcome": "error", "reason": " ".join(log.split()[-60:])}, log


def release(environment: Mapping[str, str] | None = None) -> None:
    subprocess.run([sys.executable, "-m", "rtaffinity", "release"], capture_output=True, env=environment)


def parse_seeds(text: str) -> list[int]:
    spans = [[int(number) for number in part.split("-", 1)] for part in text.split(",")]
    if not (seeds := [seed for span in spans for seed in range(span[0], span[-1] + 1)]):
        raise ValueError(f"{text} names no seed")
    return seeds


def open_scene(cleanup: ExitStack) -> Any:
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rta-")))
    use_instance(folder)
    return cleanup.enter_context(closing(Scene(folder)))


def start_daemon(cleanup: ExitStack, scene: Any) -> Any:
    daemon = Daemon(scene)
    cleanup.callback(daemon.stop)
    return daemon.start()


def cpu_s(pid: int) -> float:
    """With its children, living or ended."""
    return sum(sum(member.cpu_times()[:4]) for member in _family(pid))


def resident_mb(pid: int) -> float:
    return sum(member.memory_info().rss for member in _family(pid)) / 1e6


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
