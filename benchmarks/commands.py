"""What each command and socket call costs, on a small input and a large one. Needs root and two CPUs.

The large input has 256 CPUs, 2,000 IRQs, 200 tasks, 20,000 threads, ten traced 1 kHz loops, and a full
database and history. The commands that act on this machine see its own CPUs and IRQs, and `tune` is
given one short trial. `demo` has no input: see benchmarks.demo. The table is Markdown.
"""

import json
import os
import random
import shutil
import signal
import socket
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

from benchmarks.follow import crowd
from benchmarks.harness import cpu_s, eventually, free_port, open_scene, own_cgroup, start_daemon
from benchmarks.replies import scrape
from rtaffinity import control, paths
from rtaffinity.linux.procfs import cpu_time_ns
from rtaffinity.model.accepted import AcceptedPlacement
from rtaffinity.model.problem import Role, Task
from rtaffinity.model.trial import Trial
from rtaffinity.node.memory import Memory
from rtaffinity.node.store import FILE_NAME, Store
from rtaffinity.output import say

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
    loops: int
    rows: int
    """Of a trace, and examples to learn from."""


SIZES = {
    "small": Size(4, 20, 4, 100, 10, 2, 10, 1, 200),
    "large": Size(256, 2000, 200, 20_000, 40, 128, 1000, 10, 20_000),
}


class Cost(NamedTuple):
    what: str
    cpu_ms: float
    wall_ms: float


def command(folder: Path, line: str, status: int = 0) -> Cost:
    """A command that exits with another status has done less than its job, so that ends the benchmark."""
    is_endless = line == "watch"
    with TemporaryFile() as errors:
        started_s, argv = time.monotonic(), [sys.executable, "-m", "rtaffinity", *line.split()]
        output = subprocess.PIPE if is_endless else subprocess.DEVNULL
        with subprocess.Popen(argv, cwd=folder, stdout=output, stderr=errors) as process:
            if process.stdout:
                process.stdout.readline()
                os.kill(process.pid, signal.SIGINT)
            _, ending, used = os.wait4(process.pid, 0)
        wall_s = time.monotonic() - started_s
        if os.waitstatus_to_exitcode(ending) != status:
            errors.seek(0)
            raise click.ClickException(f"`rtaffinity {line}` failed: {errors.read().decode()}")
    return Cost(f"`{line.partition(' --config')[0]}`", 1e3 * (used.ru_utime + used.ru_stime), 1e3 * wall_s)


def call(daemon_pid: int, port: int, method: str, repeats: int) -> Cost:
    """The CPU time is the daemon's, and includes any tick that falls within the call."""
    costs = []
    for _ in range(repeats):
        before_ns, started_s = cpu_time_ns(daemon_pid) or 0, time.monotonic()
        if method == "/metrics":
            scrape(port)
        elif method == "Watch":
            next(control.follow(method))
        elif method.startswith("Get"):
            _ask_the_service(method)
        else:
            control.call(method, patience_s=300)
        wall_s = time.monotonic() - started_s
        time.sleep(0.002)  # Another process's clock is brought up to date when it sleeps.
        costs.append((((cpu_time_ns(daemon_pid) or 0) - before_ns) / 1e6, 1e3 * wall_s))
        time.sleep(0.11)  # Replies are cached until the next tick.
    return Cost(f"call `{method}`", *map(median, zip(*costs, strict=True)))


def _ask_the_service(method: str) -> None:
    parameters = {} if method == "GetInfo" else {"interface": control.INTERFACE}
    request = {"method": f"org.varlink.service.{method}", "parameters": parameters}
    with socket.socket(socket.AF_UNIX) as daemon, daemon.makefile("rb") as replies:
        daemon.connect(str(paths.run_dir() / control.SOCKET_NAME))
        daemon.sendall(json.dumps(request).encode() + b"\0")
        daemon.shutdown(socket.SHUT_WR)
        if "error" in (reply := json.loads(replies.read()[:-1])):
            raise click.ClickException(f"{method} failed: {reply}")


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
    tasks = [replace(task, cpus=frozenset(range(size.cpus))) for task in tasks]  # As a node records them.
    assignments = [{name: chance.randrange(size.cpus) for name in names} for _ in range(size.trials)]
    assignments[0]["task0"] = 1
    trials = [Trial(each, {"task0": 80.0 if each["task0"] % 2 else 200.0}) for each in assignments]
    problem, rule = hosts.problem(cores=size.cpus, tasks=tasks), "assign(Task0) :- off_intr_lp(Task0)."
    search = searches.searched(problem, trials, rule, assignments[0])
    store = Store(paths.state_dir() / FILE_NAME, searches.fail)
    for number in range(size.scenarios):
        scenario = replace(search.scenario, load={"packets:eth0": 100 * 2.0**number})
        id = store.save(search := replace(search, scenario=scenario))
    searches.hold(AcceptedPlacement.of(replace(search, id=id)))
    explaining = "explain", "explain --list", "explain --diff 1 2", "explain --placement task0=1"
    for line in ("policy", *explaining, "report -o out.html", "export"):
        yield command(scene.folder, line)
    started_s, before_s = time.monotonic(), time.process_time()
    Store(paths.state_dir() / FILE_NAME, searches.fail).nearest(scenario)
    spent_s = time.process_time() - before_s, time.monotonic() - started_s
    yield Cost("the daemon's first recall", *(1e3 * seconds for seconds in spent_s))


def live(scene: Any, size: Size, cleanup: ExitStack) -> Iterator[Cost]:
    folder, port = scene.folder, free_port()
    pids = cleanup.enter_context(crowd(size.tasks, size.threads // size.tasks, busy=2))
    scene.start("control")
    tasks: dict[str, object] = {f"t{n}": {"match": {"pid": pid}} for n, pid in enumerate(pids)}
    tasks = {"control": {"deadline": "1s", "cpus": scene.cpus[:1]}} | tasks
    scene.configure(tasks, mode="enforce", metrics=port)
    (folder / "rule.pl").write_text("assign(Control) :- lp(Control).\n")
    config = f"--config {scene.config.name}"
    for line in ("init -o new.yaml", f"check {config}", f"import rule.pl {config}"):
        yield command(folder, line)
    started_s, daemon = time.monotonic(), start_daemon(cleanup, scene)
    pid = daemon.process.pid
    yield Cost("`rtaffinityd`, until it answers", 1e3 * cpu_s(pid), 1e3 * (time.monotonic() - started_s))
    eventually(lambda: daemon.decisions("enforce"), within_s=300)
    yield Cost("`rtaffinityd`, until all is placed", 1e3 * cpu_s(pid), 1e3 * (time.monotonic() - started_s))
    for _ in range(size.decisions):
        control.call("Pause", reason="The arm is enabled. " * 10)
    questions = "GetInfo", "GetInterfaceDescription", "Status", "Policy", "History", "Watch", "/metrics"
    yield from (call(pid, port, method, repeats=9) for method in (*questions, "Pause", "Resume"))
    yield from (command(folder, line) for line in ("status", "history", "watch", "pause", "resume", "reload"))
    scene.configure(tasks, mode="tune", metrics=port, trials={"window": "1s", "budget": 1})
    yield from (call(pid, port, method, repeats=1) for method in ("Reload", "Retune"))
    yield command(folder, "retune --no-wait")
    yield call(pid, port, "Release", repeats=1)
    daemon.stop()
    Memory(paths.run_dir(), paths.state_dir(), searches.fail).set_pause(None)
    # It misses its deadline until it is placed, so `tune` places every thread and `release` undoes that.
    scene.control("control", cpus=scene.cpus[:1], slow_us=2e6)
    yield from (
        command(folder, line) for line in (f"tune {config}", f"export --format tuned {config}", "release")
    )


def traced(scene: Any, size: Size, cleanup: ExitStack) -> Iterator[Cost]:
    folder, plant = scene.folder, cleanup.enter_context(own_cgroup())
    for pid in cleanup.enter_context(crowd(size.tasks, size.threads // size.tasks, busy=0)):
        plant.add(pid)
    # Under a name of its own, so that no other cyclictest is matched.
    program = shutil.copy("/usr/bin/cyclictest", folder / (name := f"loop{os.getpid()}"))
    tasks = {}
    for number in range(size.loops):
        loop = subprocess.Popen([program, "--default-system", "-qp1", "-D10m"], stdout=subprocess.DEVNULL)
        cleanup.enter_context(loop)
        cleanup.callback(loop.kill)
        # Nearly every cycle is late, so the daemon has a diagnosis to give.
        match = {"pid": loop.pid, "policy": "fifo"}
        tasks[f"loop{number}"] = {"match": match, "deadline": "10us", "latency": "response"}
    time.sleep(1)
    selected = f"--name {name} --deadline 1s"
    for line in (f"diagnose {selected} --for 4s", f"tune {selected} --window 4s"):
        yield command(folder, line)._replace(what=f"`{line.replace(selected, '--name NAME')}`")
    scene.configure(tasks, shield={"within": str(plant)})
    yield command(folder, f"check --config {scene.config.name}")._replace(what="`check`, with the shield")
    pid = start_daemon(cleanup, scene).process.pid
    eventually(lambda: all(control.call("Diagnosis")["tasks"].get(task, {}).get("worst") for task in tasks))
    yield from (call(pid, 0, method, repeats=9) for method in ("Diagnosis", "Record"))
    yield command(folder, "diagnose --trace worst.json", status=1)
    yield from (command(folder, line) for line in ("report --record", "reset"))


PARTS = {part.__name__: part for part in (files, stored, live, traced)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--size", "sizes", multiple=True, type=click.Choice(list(SIZES)), default=list(SIZES))
def main(parts: tuple[str, ...], sizes: tuple[str, ...]) -> None:
    rows: dict[str, list[str]] = {}
    for part, size in product(parts or PARTS, sizes):
        with ExitStack() as cleanup:
            for cost in PARTS[part](open_scene(cleanup), SIZES[size], cleanup):
                say(f"{size}: {cost.what}: {cost.cpu_ms:.1f} ms of CPU", err=True)
                rows.setdefault(cost.what, []).extend(f"{ms:,.{int(ms < 10)}f}" for ms in cost[1:])
    header = ["", *(f"{size}, {clock} ms" for size in sizes for clock in ("CPU", "wall"))]
    for row in (header, ["---"] * len(header), *([what, *figures] for what, figures in rows.items())):
        say(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
