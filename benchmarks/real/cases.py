"""What runs, how rtaffinity is told of it, and how the programs' own output is read.

Commands run in a folder of their own. `{seconds}` is how long they last. What one prints after
the warm-up is in PROGRAM.out.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.real.wire import INTERFACE, NODE_ADDRESS

WARM_UP_S = 3

Figures = Mapping[str, float]


@dataclass(frozen=True)
class Case:
    critical: tuple[str, ...]
    background: tuple[str, ...]
    tasks: Mapping[str, object]
    read_figures: Callable[[Path], Figures]
    read_work: Callable[[Path], float]
    """What the background got done in a second."""
    other_hosts: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)


def _tail(samples_us: NDArray[np.float64]) -> Figures:
    return {
        "p99.9 µs": float(np.percentile(samples_us, 99.9, method="higher")),
        "max µs": float(samples_us.max()),
    }


def _cyclictest_tail(folder: Path) -> Figures:
    rows = re.findall(r"^ *0: *\d+: *(\d+)$", (folder / "cyclictest.out").read_text(), re.MULTILINE)
    return _tail(np.array(rows, float))


def _chain_tail(folder: Path) -> Figures:
    """From when the sensor is due until the actuator has worked on that reading, or on a later one."""
    logs = [next(folder.glob(f"rt-app-{stage}-*.log")) for stage in ("sensor", "filter", "actuator")]
    sensor, *later = (np.loadtxt(log, usecols=(2, 4, 5, 7), unpack=True) for log in logs)
    run, start, end, slack = sensor[:, 500 * WARM_UP_S : -100]
    due, begun = start + slack, end - run
    for run, _, ends, _ in later:
        cycle = np.searchsorted(ends - run, begun)
        begun, end = (ends - run)[cycle], ends[cycle]
    return _tail(end - due)


def _jack_xruns(folder: Path) -> Figures:
    """Cycles that the driver began too late, or that a client had not finished."""
    return {"xruns": len(re.findall("Process XRun|Process error", (folder / "timeout.out").read_text()))}


def _stress_work(folder: Path) -> float:
    rates = re.findall(r"bogo-ops-per-second-real-time: (\S+)", (folder / "stress.yaml").read_text())
    return float(np.exp(np.log(np.array(rates, float)).mean()))


def _iperf_mbit(folder: Path) -> float:
    return (
        float(json.loads((folder / "iperf.json").read_text())["end"]["sum_received"]["bits_per_second"]) / 1e6
    )


_STRESS = "stress-ng --timeout {seconds} --metrics --yaml stress.yaml --vm 1 --vm-bytes 128M"
_STRESS_TASK = {"stress": {"match": {"exe": "/usr/bin/stress-ng"}}}


def _cyclictest(stress: str) -> Case:
    return Case(
        ("cyclictest --default-system --mlockall --priority 80 --interval 1000 --verbose -D {seconds}",),
        (stress,),
        {"cyclictest": {"match": {"exe": "/usr/bin/cyclictest", "policy": "fifo"}, "role": "critical"}}
        | _STRESS_TASK,
        _cyclictest_tail,
        _stress_work,
    )


def _stage(priority: int, **events: object) -> dict[str, object]:
    return {"policy": "SCHED_FIFO", "priority": priority, **events}


_CHAIN = {
    "tasks": {
        "sensor": _stage(
            60, timer={"ref": "t", "period": 2000, "mode": "absolute"}, run=100, resume="filter"
        ),
        "filter": _stage(55, suspend="filter", run=300, resume="actuator"),
        "actuator": _stage(50, suspend="actuator", run=100),
    },
    # A fixed calibration, in ns a loop, gives every run the same work.
    "global": {"duration": "{seconds}", "calibration": 10, "log_size": 16, "lock_pages": True},
}


def _chain_task(thread: str, **more: object) -> dict[str, object]:
    return {thread: {"match": {"exe": "/usr/bin/rt-app", "thread": thread}, "role": "critical", **more}}


CASES = {
    "cyclictest": _cyclictest(_STRESS),
    "cyclictest-full": _cyclictest(f"{_STRESS} --cpu 1"),
    "jack": Case(
        (
            "timeout {seconds} jackd --realtime --realtime-priority 70 -d dummy --rate 48000 --period 64",
            *["jack_cpu --cpu 25 --time {seconds}"] * 2,
        ),
        (_STRESS,),
        {
            "jackd": {"match": {"exe": "/usr/bin/jackd", "policy": "fifo"}, "role": "critical"},
            "clients": {"match": {"exe": "/usr/bin/jack_cpu", "policy": "fifo"}, "role": "critical"},
        }
        | _STRESS_TASK,
        _jack_xruns,
        _stress_work,
    ),
    "rt-app": Case(
        ("rt-app chain.json",),
        ("iperf3 --server --one-off",),
        _chain_task("sensor")
        | _chain_task("filter", after=["sensor"])
        | _chain_task("actuator", after=["filter"])
        | {"iperf": {"match": {"cmdline": "iperf3 --server"}, "interface": INTERFACE}},
        _chain_tail,
        _iperf_mbit,
        other_hosts=(f"iperf3 -c {NODE_ADDRESS} --bitrate 2G -t {{seconds}} --json --logfile iperf.json",),
        files={"chain.json": json.dumps(_CHAIN).replace('"{seconds}"', "{seconds}")},
    ),
}
