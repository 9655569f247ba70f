"""Real programs to measure, and a loop that reads their samples. The benchmark and the guest use it too."""

import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rtaffinity.config.values import Match, Source, SystemTest, TaskConfig
from rtaffinity.latency import Sources
from rtaffinity.model.members import Members, Thread


def task(name: str, latency: Source | SystemTest, period_us: float | None = None) -> TaskConfig:
    return TaskConfig(name, Match(), latency=latency, period_us=period_us)


def nobody(pid: int) -> frozenset[str]:
    return frozenset()


def build_loop(folder: Path) -> Path:
    subprocess.run(["cc", "-O2", "-o", folder / "loop", Path(__file__).with_name("loop.c")], check=True)
    return folder / "loop"


def members_of(*pids: int) -> Members:
    tids = [(pid, int(entry.name)) for pid in pids for entry in Path(f"/proc/{pid}/task").iterdir()]
    return Members(frozenset(Thread(tid, 0, pid, "loop", os.sched_getscheduler(tid)) for pid, tid in tids))


@dataclass
class Program:
    process: subprocess.Popen[bytes]
    output: Path

    @property
    def pid(self) -> int:
        return self.process.pid

    def own_samples_us(self) -> NDArray[np.float64]:
        self.process.wait(30)
        return np.array(self.output.read_text().split(), np.float64)


@contextmanager
def running(*argv: object, priority: int = 0, cpu: int | None = None) -> Iterator[Program]:
    def prepare() -> None:
        if cpu is not None:
            os.sched_setaffinity(0, {cpu})
        if priority:
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(priority))

    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(list(map(str, argv)), stdout=output, preexec_fn=prepare) as process,
    ):
        try:
            yield Program(process, Path(output.name))
        finally:
            process.kill()
            Path(f"/dev/shm/cyclictest{process.pid}").unlink(missing_ok=True)  # It has no time to do so.


@dataclass
class Heard:
    samples_us: list[float] = field(default_factory=list)
    lost: int = 0


def listen(sources: Sources, seconds: float) -> defaultdict[str, Heard]:
    heard: defaultdict[str, Heard] = defaultdict(Heard)
    until_s = time.monotonic() + seconds
    while time.monotonic() < until_s:
        time.sleep(sources.interval_s)
        for name, batch in sources.read().items():
            heard[name].samples_us += batch.latency_us.tolist()
            heard[name].lost += batch.lost
    return heard


def median(samples: Sequence[float] | NDArray[np.float64]) -> float:
    assert len(samples), "no samples"
    return float(np.median(samples))
