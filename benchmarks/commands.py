"""What each command and socket call costs, on a small input and a large one. Needs root and two CPUs.

`demo`, `tune` and a waiting `retune` take as long as their trials: see benchmarks.demo and benchmarks.daemon.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import click
import psutil

from benchmarks.follow import crowd
from benchmarks.replies import scrape
from benchmarks.rig import eventually, free_port, open_scene, start_daemon
from rtaffinity import control, paths
from rtaffinity.model.problem import Role, Task
from rtaffinity.model.trial import Trial
from rtaffinity.node.memory import Held
from rtaffinity.output import say, say_table
from rtaffinity.store import FILE_NAME, Store
from rtaffinity.tasks.procfs import cpu_time_ns

trees, searches, hosts = map(
    import_module, ("tests.host.trees", "tests.explain.searches", "tests.policy.hosts")
)


class Size(NamedTuple):
    cpus: int
    irqs: int
    tasks: int
    threads: int
    trials: int
    scenarios: int
    decisions: int
    rows: int
    """Of a trace, and examples to learn from."""


SIZES = {
    "small": Size(4, 20, 4, 100, 10, 2, 10, 200),
    "large": Size(256, 2000, 200, 20_000, 40, 128, 1000, 20_000),
}


class Cost(NamedTuple):
    what: str
    cpu_ms: float
    wall_ms: float


def command(folder: Path, line: str) -> Cost:
    """A command that fails has done less than its job, so that ends the benchmark."""
    with TemporaryFile() as errors:
        started_s, argv = time.monotonic(), [sys.executable, "-m", "rtaffinity", *line.split()]
        with subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors) as process:
            _, status, used = os.wait4(process.pid, 0)
        wall_s = time.monotonic() - started_s
        if status:
            errors.seek(0)
            raise click.ClickException(f"`rtaffinity {line}` failed: {errors.read().decode()}")
    return Cost(line, 1e3 * (used.ru_utime + used.ru_stime), 1e3 * wall_s)


def call(daemon_pid: int, port: int, method: str, repeats: int) -> Cost:
    """The CPU time is the daemon's, and includes any tick that falls within the call."""
    costs = []
    for _ in range(repeats):
        before_ns, started_s = cpu_time_ns(daemon_pid) or 0, time.monotonic()
        if method == "/metrics":
            scrape(port)
        elif method == "Watch":
            next(control.follow(method))
        else:
            control.call(method, patience_s=300)
        wall_s = time.monotonic() - started_s
        time.sleep(0.002)  # Another process's clock is brought up to date when it sleeps.
        costs.append((((cpu_time_ns(daemon_pid) or 0) - before_ns) / 1e6, 1e3 * wall_s))
        time.sleep(0.11)  # Replies are cached until the next tick.
    return Cost(f"call {method}", *map(median, zip(*costs, strict=True)))


def files(scene: Any, size: Size, _: ExitStack) -> Iterator[Cost]:
    folder, chance = scene.folder, random.Random(0)
    machine, queues = trees.Machine(folder / "host", size.cpus), min(size.cpus, 249)
    for number in range(size.irqs // (queues + 1)):
        machine.nic(f"eth{number}", 1 + number * (queues + 1), range(queues))
    machine.save()
    graph = {
        "processors": list(range(size.cpus)),
        "tasks": [{"name": n, "cost": chance.choices(range(1, 99), k=size.cpus)} for n in range(size.tasks)],
        "edges": [{"from": chance.randrange(n), "to": n, "cost": 5} for n in [*range(1, size.tasks)] * 2],
    }
    rows = range(size.rows)
    texts = {
        "graph.json": json.dumps(graph),
        "trace.csv": "cpu\n" + "".join(f"{(1 + n // 20 % 2) * chance.gauss(1, 0.02)}\n" for n in rows),
        "popper/bias.pl": "head_pred(f,1). body_pred(by2,1). body_pred(by3,1). body_pred(by5,1).",
        "popper/bk.pl": "".join(f"by{k}({n}).\n" for k in (2, 3, 5) for n in rows[::k]),
        "popper/exs.pl": "".join(f"{'neg' if n % 6 else 'pos'}(f({n})).\n" for n in rows),
    }
    trees.write(folder, texts)
    for line in ("--help", "host --root host", "host --root host --prolog", "plan graph.json"):
        yield command(folder, line)
    yield from (command(folder, line) for line in ("phases trace.csv", "learn popper"))


def stored(scene: Any, size: Size, _: ExitStack) -> Iterator[Cost]:
    chance, names = random.Random(0), [f"task{n}" for n in range(size.tasks)]
    tasks = [Task(name, Role.CRITICAL, 100.0) if name == "task0" else Task(name) for name in names]
    assignments = [{name: chance.randrange(size.cpus) for name in names} for _ in range(size.trials)]
    assignments[0]["task0"] = 1
    trials = [Trial(each, {"task0": 80.0 if each["task0"] % 2 else 200.0}) for each in assignments]
    problem, rule = hosts.problem(cores=size.cpus, tasks=tasks), "assign(Task0) :- off_intr_lp(Task0)."
    search = searches.searched(problem, trials, rule, assignments[0])
    store = Store(paths.state_dir() / FILE_NAME, searches.fail)
    for number in range(size.scenarios):
        scenario = replace(search.scenario, load={"packets:eth0": 100 * 2.0**number})
        id = store.save(search := replace(search, scenario=scenario))
    searches.hold(Held.of(replace(search, id=id)))
    for line in ("policy", "explain", "explain --list", "explain --diff 1 2", "report -o out.html", "export"):
        yield command(scene.folder, line)


def live(scene: Any, size: Size, cleanup: ExitStack) -> Iterator[Cost]:
    folder, port = scene.folder, free_port()
    cleanup.enter_context(crowd(size.tasks, size.threads // size.tasks, busy=2))
    scene.start("control")
    tasks = {f"t{n}": {"match": {"pid": pid}} for n, pid in enumerate(_crowd_pids())}
    scene.configure({"control": {"deadline": "1s"}} | tasks, mode="enforce", metrics=port)
    (folder / "rule.pl").write_text("assign(Control) :- lp(Control).\n")
    config = f"--config {scene.config.name}"
    for line in ("init -o new.yaml", f"check {config}", f"import rule.pl {config}"):
        yield command(folder, line)
    daemon = start_daemon(cleanup, scene)
    # It answers nobody while it moves 20,000 threads.
    eventually(lambda: control.call("Status", patience_s=300)["assignment"], within_s=600)
    for _ in range(size.decisions):
        control.call("Pause", reason="The arm is enabled. " * 10)
    for method in ("Resume", "Status", "Policy", "History", "Watch", "/metrics", "Pause"):
        yield call(daemon.process.pid, port, method, repeats=9)
    yield from (command(folder, line) for line in ("status", "history", "pause", "resume"))
    yield from (call(daemon.process.pid, port, method, repeats=1) for method in ("Reload", "Release"))
    yield from (command(folder, line) for line in ("reload", "release"))


def _crowd_pids() -> list[int]:
    """By id, as another benchmark's crowd has the same names."""
    return [child.pid for child in psutil.Process().children() if child.name().startswith("crowd-")]


PARTS = {part.__name__: part for part in (files, stored, live)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--size", "sizes", multiple=True, type=click.Choice(list(SIZES)), default=list(SIZES))
def main(parts: tuple[str, ...], sizes: tuple[str, ...]) -> None:
    rows: dict[str, list[str]] = {}
    for part, size in product(parts or PARTS, sizes):
        with ExitStack() as cleanup:
            for cost in PARTS[part](open_scene(cleanup), SIZES[size], cleanup):
                say(f"{size}: {cost.what}: {cost.cpu_ms:.1f} ms of CPU", err=True)
                rows.setdefault(cost.what, []).extend((f"{cost.cpu_ms:.1f}", f"{cost.wall_ms:.1f}"))
    header = [f"{size.upper()} {clock} MS" for size in sizes for clock in ("CPU", "WALL")]
    say_table(("WHAT", *header), ([what, *figures] for what, figures in rows.items()))


if __name__ == "__main__":
    main()
