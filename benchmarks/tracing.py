"""What measuring costs and how true it reads: `python -m benchmarks.tracing [PART...]`, as root.

The reader's share is this process's CPU time while it reads as the daemon does, without the histograms.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from rtaffinity.config.values import Source
from rtaffinity.latency import Sources
from tests.latency.bench import build_loop, listen, median, members_of, nobody, running, task

SECONDS = 5
PRIORITY = 10


def _read_loops(loop: Path, source: Source, loops: int, period_us: int, work_us: int) -> str:
    names = [f"loop{i}" for i in range(loops)]
    cpus = sorted(os.sched_getaffinity(0))
    with (
        Sources([task(name, source) for name in names], loop.parent, nobody) as sources,
        ExitStack() as stack,
    ):
        members = {}
        for i, name in enumerate(names):
            report = (name, loop.with_name("latency.sock")) if source is Source.REPORTED else ()
            argv = (loop, "absolute", period_us, SECONDS + 3, work_us, 0, 0, *report)
            program = stack.enter_context(running(*argv, priority=PRIORITY, cpu=cpus[i % len(cpus)]))
            members[name] = members_of(program.pid)
        sources.follow(members)
        warm_up = listen(sources, 1.5)
        cpu_s, wall_s = time.process_time(), time.monotonic()
        heard = listen(sources, SECONDS)
        cpu_s, wall_s = time.process_time() - cpu_s, time.monotonic() - wall_s
    rate = sum(len(one.samples_us) for one in heard.values()) / wall_s
    lost = sum(one.lost for one in (*warm_up.values(), *heard.values()))
    return (
        f"{source:8} {loops} x {1000 / period_us:g} kHz: {100 * cpu_s / wall_s:5.2f} % of a CPU, "
        f"{rate:,.0f} samples/s, {lost} lost"
    )


def reader(loop: Path) -> None:
    for source in Source:
        print(_read_loops(loop, source, 4, 1000, 50))


def rate(loop: Path) -> None:
    print(_read_loops(loop, Source.RESPONSE, 8, 200, 0))
    print(_read_loops(loop, Source.REPORTED, 4, 200, 0))


def thread(loop: Path) -> None:
    """The loop's own view of its response time, and its CPU time, in alternating runs."""
    runs: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for traced in [False, True] * 6:
        tasks = [task("loop", Source.RESPONSE)] if traced else []
        with (
            Sources(tasks, loop.parent, nobody) as sources,
            running(
                loop, "absolute", 1000, 1.3, 0, priority=PRIORITY, cpu=max(os.sched_getaffinity(0))
            ) as program,
        ):
            sources.follow({"loop": members_of(program.pid)})
            schedstat = Path(f"/proc/{program.pid}/schedstat")
            listen(sources, 0.1)
            before = np.array(schedstat.read_text().split(), np.int64)
            listen(sources, 1)
            ran_ns, _, cycles = np.array(schedstat.read_text().split(), np.int64) - before
            runs[traced].append((median(program.own_samples_us()), ran_ns / cycles / 1000))
    for traced, figures in runs.items():
        latency_us, cpu_us = np.median(figures, axis=0)
        label = "traced" if traced else "untraced"
        print(f"{label:8} thread: median latency {latency_us:.1f} µs, {cpu_us:.1f} µs of CPU a cycle")


def accuracy(loop: Path) -> None:
    """Every other cycle is delayed, so that both halves meet the same state of the machine."""
    with Sources([task("loop", Source.RESPONSE)], loop.parent, nobody) as sources:
        for delay_us in (20, 100, 500, 2000):
            with running(loop, "alternate", 5000, 2.1, delay_us, priority=PRIORITY) as program:
                sources.follow({"loop": members_of(program.pid)})
                traced_us = listen(sources, 2)["loop"].samples_us
                own_us = median(program.own_samples_us()[::2])
            plain_us, delayed_us = sorted((median(traced_us[::2]), median(traced_us[1::2])))
            print(
                f"delay {delay_us:4} µs: read as {delayed_us - plain_us:6.1f}; "
                f"response {delayed_us:6.1f}, by the loop's own clock {own_us:6.1f}"
            )


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {f.__name__: f for f in (reader, rate, thread, accuracy)}
    if not parts.keys() >= set(sys.argv[1:]):
        sys.exit(f"the parts are: {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        loop = build_loop(Path(folder))
        for name in sys.argv[1:] or parts:
            parts[name](loop)


if __name__ == "__main__":
    main()
