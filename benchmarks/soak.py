"""The real daemon among restless tasks and clients. Fails if it grows or dies. Needs root and two CPUs.

It explains a traced loop's late cycles, and keeps a shield over a cgroup with a restless stranger in it.
"""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import psutil

from benchmarks.harness import cpu_s, eventually, free_port, open_scene, own_cgroup, start_daemon
from benchmarks.replies import scrape
from rtaffinity import control, paths
from rtaffinity.errors import Error
from rtaffinity.output import say, say_table
from rtaffinity.placement.kernel import Hierarchy

WORKER = Path(__file__).with_name("restless.py")
WORKERS = ("pump", "fan")
STRANGER = "stranger"
LOADS = list(product((50, 150, 400), repeat=len(WORKERS)))
"""Each worker's wake-ups per second. They show a change of load at far less cost than burning a CPU does."""
WARM_UP_SHARE = 0.25
SAMPLE_EVERY_S = 2.0
LINES_SHOWN = 20


class Sample(NamedTuple):
    resident_mb: float
    private_mb: float
    """Without files and trace buffers, which become resident bit by bit but have a fixed size."""
    descriptors: float
    threads: float
    children: float
    cpusets: float
    run_kb: float
    state_kb: float


ALLOWED_GROWTH = Sample(4, 2, 2, 0, 0, 0, 8, 64)
"""The database gains a few pages for each load that is first met after the warm-up."""


class Soak:
    def __init__(self, cleanup: ExitStack, seed: int) -> None:
        self._cgroup = cleanup.enter_context(own_cgroup())
        self.scene, self._port, self._random = open_scene(cleanup), free_port(), random.Random(seed)
        self._good_cpus = {load: [self._random.choice(self.scene.cpus)] for load in LOADS}
        self._load = LOADS[0]
        self._held: list[socket.socket] = []
        self.events = Counter[str]()
        self._heard_s = 0.0
        cleanup.callback(self._hang_up, 0)
        self._set_load()
        for task in ("control", "loop", STRANGER, *WORKERS):
            self._start(task)
        self._first_state = self.scene.kernel_state()
        self._configure()
        self.daemon = start_daemon(cleanup, self.scene)
        self.process = psutil.Process(self.daemon.process.pid)

    def acts(self) -> dict[Callable[[], object], float]:
        """With the mean seconds between two of each."""
        return {
            self._ask: 0.25,
            lambda: scrape(self._port): 2,
            self._misbehave: 1,
            self._count_decisions: 5,
            self._change_load: 25,
            lambda: self._start(self._random.choice(list(self.scene.processes))): 30,
            self._reload: 90,
            self._retune: 60,
        }

    def sample(self) -> Sample:
        process, memory = self.process, self.process.memory_info()
        return Sample(
            memory.rss / 1e6,
            (memory.rss - memory.shared) / 1e6,
            process.num_fds(),
            process.num_threads(),
            len(process.children(recursive=True)),
            len(_own_cpusets()),
            _size_kb(paths.run_dir()),
            _size_kb(paths.state_dir()),
        )

    def finish(self) -> Iterator[str]:
        """Gives everything back, and yields what is wrong."""
        self._count_decisions()
        if unanswered := self.events["(unanswered)"]:
            yield f"{unanswered} calls got no answer"
        if not self.events["result"]:
            yield "no search came to an end"
        if not self.events["(calls under the shield)"]:
            yield "the shield was never seen"
        self.events["(explained)"] = control.call("Diagnosis")["tasks"]["loop"]["explained"]
        if not self.events["(explained)"]:
            yield "no late cycle was explained"
        eventually(
            lambda: all(self.daemon.status()["tasks"][name]["samples"] for name in ("control", "loop"))
        )
        subprocess.run([sys.executable, "-m", "rtaffinity", "release"], check=True)
        if (state := self.scene.kernel_state()) != self._first_state:
            yield f"the tasks were {self._first_state}, and are left {state}"
        if left := _own_cpusets():
            yield f"cpusets are left: {left}"
        if (status := self.daemon.stop()) or "Traceback" in self.daemon.log:
            yield f"the daemon ended with {status}:\n{self.daemon.log[-2000:]}"

    def _start(self, task: str) -> None:
        scene = self.scene
        if task == "control":
            scene.start(task, cpus=self._good_cpus[self._load])
            return
        if old := scene.processes.get(task):
            old.kill()
            old.wait()
        scene.processes[task] = subprocess.Popen([sys.executable, WORKER, self._control_file(task)])
        if task == STRANGER:
            self._cgroup.add(scene.processes[task].pid)

    def _control_file(self, task: str) -> Path:
        return Path(self.scene.folder, f"{task}.json")

    def _configure(self) -> None:
        tasks: dict[str, Any] = {
            task: {"match": {"cmdline": f"* {self._control_file(task)}"}} for task in ("loop", *WORKERS)
        }
        tasks["loop"] |= {"deadline": "500us", "percentile": 75, "latency": "wakeup"}
        tasks["control"] = {"deadline": "250us"}
        trials = {"budget": self._random.randint(20, 40)}
        shield = {"within": str(self._cgroup), "always": True}
        self.scene.configure(tasks, mode="tune", metrics=self._port, trials=trials, shield=shield)

    def _set_load(self) -> None:
        self.scene.control("control", cpus=self._good_cpus[self._load])
        for task, rate in zip(("loop", STRANGER, *WORKERS), (200, 10, *self._load), strict=True):
            self.scene.control(task, wakeups_per_s=rate)

    def _change_load(self) -> None:
        """Now and then a known load wants another placement, so that searches never cease."""
        self._load = self._random.choice(LOADS)
        if self._random.random() < 0.3:
            self._good_cpus[self._load] = [self._random.choice(self.scene.cpus)]
        self._set_load()

    def _reload(self) -> None:
        self.scene.config.write_text("tasks: [")
        with suppress(Error):
            control.call("Reload")
        self._configure()
        control.call("Reload")

    def _retune(self) -> None:
        with suppress(Error):
            control.call("Retune")

    def _ask(self) -> None:
        method = self._random.choice(("Status", "Status", "Policy", "Watch", "Diagnosis", "Record"))
        reply = next(control.follow(method))
        self.events["(calls)"] += 1
        self.events["(calls under the shield)"] += bool(reply.get("shield"))

    def _misbehave(self) -> None:
        """Clients that say nothing or nonsense, or watch and never read. More stay than the daemon admits."""
        watch = json.dumps({"method": f"{control.INTERFACE}.Watch", "more": True}).encode() + b"\0"
        client = socket.socket(socket.AF_UNIX)
        self._held.append(client)
        client.connect(str(paths.run_dir() / control.SOCKET_NAME))
        with suppress(ConnectionError):
            client.sendall(self._random.choice((b"", b"{", b"[]\0", b"x" * 20_000, watch)))
        self._hang_up(40)
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as stray,
            suppress(OSError),
        ):
            stray.sendto(b"task%d 1\n" % self._random.getrandbits(32), str(paths.run_dir() / "latency.sock"))

    def _hang_up(self, kept: int) -> None:
        while len(self._held) > kept:
            self._held.pop(0).close()

    def _count_decisions(self) -> None:
        for decision in control.call("History", limit=100)["decisions"]:
            if decision["time_s"] > self._heard_s:
                self._heard_s = decision["time_s"]
                self.events[decision["event"]] += 1


def _own_cpusets() -> list[str]:
    hierarchy = Hierarchy.find(paths.run_dir())
    return hierarchy.find_own() if hierarchy else []


def _size_kb(folder: Path) -> float:
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size / 1e3


def run(soak: Soak, seconds: float, seed: int) -> list[Sample]:
    samples: list[Sample] = []
    chance, acts, started_s = random.Random(seed), soak.acts(), time.monotonic()
    due_s = {act: chance.uniform(0, every_s) for act, every_s in acts.items()}
    say("  ".join(f"{name:>11}" for name in ("minute", *Sample._fields)))
    while (now_s := time.monotonic() - started_s) < seconds:
        if soak.daemon.process.poll() is not None:
            raise click.ClickException(f"the daemon died:\n{soak.daemon.log[-2000:]}")
        if now_s >= len(samples) * SAMPLE_EVERY_S:
            samples.append(soak.sample())
            if len(samples) % max(1, int(seconds / SAMPLE_EVERY_S / LINES_SHOWN)) == 0:
                say("  ".join(f"{value:11.1f}" for value in (now_s / 60, *samples[-1])))
        for act, every_s in acts.items():
            if now_s >= due_s[act]:
                due_s[act] = now_s + every_s * chance.uniform(0.5, 1.5)
                try:
                    act()
                except (Error, OSError) as error:  # If the daemon has died, the next round says so.
                    say(f"minute {now_s / 60:.1f}: {error!r}")
                    soak.events["(unanswered)"] += 1
        time.sleep(0.1)
    return samples


def judge_growth(samples: list[Sample]) -> Iterator[str]:
    """Searches and clients make peaks, where a leak raises the floor: so compare lower quartiles."""
    settled = np.array(samples[int(WARM_UP_SHARE * len(samples)) :])
    early, _, late = (np.percentile(part, 25, axis=0, method="lower") for part in np.array_split(settled, 3))
    per_hour = np.polyfit(np.arange(len(settled)) * SAMPLE_EVERY_S / 3600, settled, 1)[0]
    rows = list(zip(Sample._fields, early, late, ALLOWED_GROWTH, settled.max(axis=0), per_hour, strict=True))
    header = ("AFTER WARM-UP", "FIRST THIRD", "LAST THIRD", "MAY GROW BY", "PEAK", "TREND AN HOUR")
    say_table(header, [[name, *(f"{value:z.1f}" for value in values)] for name, *values in rows])
    for name, before, after, allowed, *_ in rows:
        if after - before > allowed:
            yield f"{name} grew from {before:.1f} to {after:.1f}"


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(min=1), default=60, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(minutes: float, seed: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as cleanup:
        soak = Soak(cleanup, seed)
        all_before_s, daemon_before_s = cpu_s(os.getpid()), cpu_s(soak.process.pid)
        faults = list(judge_growth(run(soak, 60 * minutes, seed)))
        all_s, daemon_s = cpu_s(os.getpid()) - all_before_s, cpu_s(soak.process.pid) - daemon_before_s
        say(f"{all_s / 60 / minutes:.1%} of a CPU in all, {daemon_s / 60 / minutes:.1%} by the daemon")
        faults += soak.finish()
        say(", ".join(f"{event} {times}" for event, times in soak.events.most_common()))
    if faults:
        raise click.ClickException("\n".join(faults))
    say("Nothing grew, and everything is as it was.")


if __name__ == "__main__":
    main()
