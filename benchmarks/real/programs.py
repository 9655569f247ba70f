"""Starts and stops the programs of a case."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.real.cases import WARM_UP_S, Case
from benchmarks.real.wire import INTERRUPTED_CPU
from rtaffinity.cpulist import format_cpu_list

_BETWEEN_STARTS_S = 0.3  # A client needs its server.
_SPARE_S = 5


@dataclass(frozen=True)
class Programs:
    folder: Path
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def wait(self) -> None:
        for process in self.processes:
            process.wait()


@contextmanager
def running(case: Case, seconds: int, elsewhere: Sequence[str], by_hand: bool = False) -> Iterator[Programs]:
    """Entered once they have warmed up. The hand rule gives the critical ones a CPU without interrupts."""
    cpus = os.sched_getaffinity(0)
    quiet = {max(cpus - {INTERRUPTED_CPU})}
    pins = [["taskset", "--cpu-list", format_cpu_list(c)] if by_hand else [] for c in (quiet, cpus - quiet)]
    groups = zip((*pins, elsewhere), (case.critical, case.background, case.other_hosts), strict=True)
    programs, started_s = Programs(Path(tempfile.mkdtemp(dir=Path.cwd()))), time.monotonic()
    for name, text in case.files.items():
        (programs.folder / name).write_text(text.replace("{seconds}", str(seconds)))
    with ExitStack() as cleanup:
        for prefix, commands in groups:
            for command in commands:
                words = command.replace("{seconds}", str(seconds)).split()
                bounded = ["timeout", "--kill-after=2", str(seconds + _SPARE_S), *prefix, *words]
                with (programs.folder / f"{words[0]}.out").open("a") as out:
                    process = subprocess.Popen(bounded, cwd=programs.folder, stdout=out, stderr=out)
                programs.processes.append(cleanup.enter_context(process))
                cleanup.callback(process.terminate)
                time.sleep(_BETWEEN_STARTS_S)
        time.sleep(max(0, started_s + WARM_UP_S - time.monotonic()))
        for output in programs.folder.glob("*.out"):
            os.truncate(output, 0)
        yield programs
