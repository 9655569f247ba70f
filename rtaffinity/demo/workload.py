"""Starts and stops the system of the paper's Figure 1."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rtaffinity.config.values import Config, Interface, Match, Mode, Source, TaskConfig
from rtaffinity.errors import Error
from rtaffinity.model.problem import Role


@dataclass(frozen=True)
class Script:
    """What the stage is asked to run."""

    critical: tuple[str, ...]
    background: tuple[str, ...]
    interrupted_cpu: int
    folder: Path
    longest_s: float
    owner_pid: int

    @property
    def run_dir(self) -> Path:
        return self.folder / "run"


@dataclass(frozen=True)
class Cast:
    """What the stage has started."""

    pids: Mapping[str, int]
    interface: str | None
    """None is loopback."""
    node_pid: int
    shortfalls: tuple[str, ...]


@dataclass(frozen=True)
class Workload:
    config: Config
    run_dir: Path
    state_dir: Path
    netns_pid: int | None
    """A process in the node's network namespace, if there is one."""
    interrupted_cpu: int
    shortfalls: tuple[str, ...]
    """What this machine or this user could not do, in sentences."""


@contextmanager
def workload(critical: int = 1, background: int = 1, longest_s: float = 600) -> Iterator[Workload]:
    """The tasks start unpinned, on the caller's CPUs, and end after `longest_s` at the latest."""
    cpus = frozenset(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(prefix="rtaffinity-demo-") as folder:
        names = _names("control", critical), _names("bulk", background)
        script = Script(*names, min(cpus), Path(folder), longest_s, os.getpid())
        script.run_dir.mkdir()
        with _stage(script) as cast:
            yield Workload(
                Config(_tasks(script, cast), Mode.TUNE, cpus, place="demo", cpus_place="demo"),
                script.run_dir,
                script.folder / "state",
                cast.node_pid if cast.interface else None,
                script.interrupted_cpu,
                cast.shortfalls,
            )


@contextmanager
def _stage(script: Script) -> Iterator[Cast]:
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "rtaffinity.demo.stage"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # It forks, so it must have no other thread.
        process_group=0,  # Ctrl-C is for the caller, who ends the tasks when it has let go of them.
    ) as stage:
        assert stage.stdin and stage.stdout
        try:
            pickle.dump(script, stage.stdin)
            stage.stdin.flush()
            cast: Cast = pickle.load(stage.stdout)
        except (EOFError, BrokenPipeError):
            raise Error("the demo's processes did not start") from None
        yield cast


def _names(stem: str, count: int) -> tuple[str, ...]:
    return (stem,) if count == 1 else tuple(f"{stem}{number}" for number in range(count))


def _tasks(script: Script, cast: Cast) -> tuple[TaskConfig, ...]:
    interface = Interface(cast.interface) if cast.interface else None
    return tuple(
        TaskConfig(
            name,
            Match(pid=pid),
            Role.CRITICAL if name in script.critical else Role.BACKGROUND,
            latency=Source.REPORTED if name in script.critical else None,
            interface=interface,
            place="demo",
        )
        for name, pid in cast.pids.items()
    )
