"""Compares ways to place programs from Debian, by those programs' own figures.

`tests/guest/run --cpus 2 --benchmark real` runs it with tuned and a shield over the whole machine. Give the
guest no more CPUs than the host has, or they wait for each other for milliseconds. Elsewhere it leaves tuned
out and shields only its own processes. It then needs root, two CPUs, and
`scripts/setup benchmarks gcc iproute2 rt-tests rt-app jackd2 cyclonedds-tools linuxcnc-uspace`.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
import psutil

from benchmarks.harness import CONFIG, IN_GUEST, own_cgroup, own_instance, release, tune
from benchmarks.real import ways
from benchmarks.real.applications import PERCENTILE
from benchmarks.real.programs import Floats
from benchmarks.real.scenes import DEADLINE_US, FIRST, SCENES, RealScene
from benchmarks.real.wire import wired
from benchmarks.work import Program, read_counts, start_programs
from rtaffinity.output import say, say_table

DEFAULT, OURS = "default", "rtaffinity"
WAYS = {DEFAULT: ways.default, "hand": ways.by_hand, "tuned": ways.by_tuned, OURS: ways.by_rtaffinity}
_LIFE_S, _LONGEST_TUNE_S = 1200, 300
_RESAMPLES = 4000
_FLOOD = Program("flood", FIRST, False, {"datagrams": 12, "period": 170_000})


@dataclass(frozen=True)
class Runs:
    """Of one way in one scene, by round."""

    figures: Floats
    work: Floats


def _configure(
    scene: RealScene, processes: list[psutil.Process], named: Mapping[str, int], shield: object
) -> None:
    goal = {"deadline": f"{DEADLINE_US}us", "percentile": PERCENTILE}
    tasks: dict[str, object] = {
        name: {"match": match | {"pid": processes[at].pid}} | goal
        for name, (match, at) in scene.application.tasks.items()
    }
    tasks |= {name: {"match": {"pid": pid}} for name, pid in named.items()}
    tasks |= {name: {"match": {"pid": processes[0].pid, "thread": name}} for name in scene.background_threads}
    trials = {"window": "4s", "budget": 10}
    CONFIG.write_text(json.dumps({"mode": "enforce", "tasks": tasks, "shield": shield, "trials": trials}))


def _search(folder: Path, verbose: bool) -> None:
    started_s = time.monotonic()
    result, log = tune(_LONGEST_TUNE_S, "--improve")
    (folder / "state").mkdir(exist_ok=True)
    shutil.copytree(folder / "state", folder / "tuned")
    release()
    found = (result.get(key) for key in ("outcome", "reason", "trials", "assignment", "settings"))
    say(f"{log * verbose}tune took {time.monotonic() - started_s:.0f} s: {', '.join(map(str, found))}")


def run_scene(
    scene: RealScene, names: Sequence[str], rounds: int, seconds: int, elsewhere: Sequence[str], verbose: bool
) -> dict[str, Runs]:
    """The programs keep running, and each round gives every way its turn, in a shuffled order."""
    cpus, log, order = sorted(os.sched_getaffinity(0)), scene.application.log, random.Random(0)
    turns: dict[str, list[tuple[float, float, float]]] = {name: [] for name in names}
    with own_instance() as folder:
        with ExitStack() as cleanup:
            cgroup = None if IN_GUEST else cleanup.enter_context(own_cgroup())
            prefix = cgroup.prefix if cgroup else ()
            processes = scene.application.launch.start(cleanup, folder, _LIFE_S, prefix)
            neighbours = [
                replace(program, cpus=program.cpus or tuple(range(len(cpus))))
                for program in (Program("bulk", (), True, {}), *scene.neighbours)
            ]
            pids = start_programs(cleanup, neighbours, _LIFE_S, cpus, prefix)
            start_programs(cleanup, [_FLOOD] * scene.is_flooded, _LIFE_S, cpus, elsewhere)
            named = {program.name: pids[program.name] for program in neighbours if program.is_managed}
            _configure(scene, processes, named, {"within": str(cgroup)} if cgroup else True)
            if OURS in names:
                _search(folder, verbose)
            background = [*map(psutil.Process, named.values())]
            movable = [*psutil.process_iter()] if IN_GUEST else processes + background
            running = ways.Running(
                cpus, processes, background, scene.background_threads, movable, folder / "tuned"
            )
            for name in (name for _ in range(rounds) for name in order.sample(names, len(names))):
                with WAYS[name](running):
                    time.sleep(scene.application.lag_s)
                    begin, done = log.place(folder), read_counts().rounds
                    time.sleep(seconds)
                    turns[name].append((begin, log.place(folder), read_counts().rounds - done))
        return {
            name: Runs(
                np.array([scene.application.read(log.piece(folder, begin, end)) for begin, end, _ in ones]),
                np.array([work for *_, work in ones]),
            )
            for name, ones in turns.items()
        }


def _resampled(logs: Floats, rng: np.random.Generator) -> Floats:
    """Plausible values of the rounds' true mean, by Student's t."""
    error = logs.std(ddof=1) / np.sqrt(len(logs))
    return np.asarray(logs.mean() + error * rng.standard_t(len(logs) - 1, _RESAMPLES))


def _interval(logs: Floats) -> str:
    middle, low, high = np.exp(np.percentile(logs, [50, 2.5, 97.5]))
    return f"{middle:.3g} ({low:.3g} to {high:.3g})"


def report(results: Mapping[str, Mapping[str, Runs]]) -> None:
    rng, rows = np.random.default_rng(0), []
    ratios: dict[str, list[Floats]] = {}
    for title, by_way in results.items():
        logs = {name: np.log(runs.figures) for name, runs in by_way.items()}
        work = {name: runs.work.mean() / by_way[DEFAULT].work.mean() for name, runs in by_way.items()}
        cells = [f"{_interval(_resampled(logs[name], rng))}, {work[name]:.0%}" for name in by_way]
        if OURS in logs:
            others = {name: values for name, values in logs.items() if name != OURS}
            others["the best of them"] = min(others.values(), key=np.mean)
            for name, values in others.items():
                ratios.setdefault(name, []).append(_resampled(logs[OURS] - values, rng))
            cells.append(_interval(ratios["the best of them"][-1]))
        rows.append([title, SCENES[title].application.measure, *cells])
    say("\nGeometric means with 95 % intervals, and the bulk job's work against the default's.")
    say_table(["SCENE", "FIGURE", *map(str.upper, by_way), *["OURS OVER THE BEST"] * bool(ratios)], rows)
    for name, by_scene in ratios.items():
        say(f"rtaffinity over {name}, in all scenes: {_interval(np.mean(by_scene, axis=0))}")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("words", nargs=-1)
@click.option("--rounds", default=5, type=click.IntRange(2))
@click.option("--seconds", default=3, type=click.IntRange(2), help="Of each way in each round.")
@click.option("--without", multiple=True, type=click.Choice(list(WAYS)[1:]), help="Leave a way out.")
@click.option("--verbose", is_flag=True, help="Show what each search prints.")
def main(words: tuple[str, ...], rounds: int, seconds: int, without: tuple[str, ...], verbose: bool) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names = [name for name in WAYS if name not in without and (IN_GUEST or name != "tuned")]
    if not (titles := [title for title in SCENES if not words or any(word in title for word in words)]):
        raise click.ClickException(f"no scene's name holds such a word; they are: {'; '.join(SCENES)}")
    if IN_GUEST:
        subprocess.run(["tuned-adm", "off"], check=True)
    results = {}
    with wired() as elsewhere:
        for title in titles:
            say(title, bold=True)
            results[title] = run_scene(SCENES[title], names, rounds, seconds, elsewhere, verbose)
            for name, runs in results[title].items():
                say(f"  {name}: {' '.join(f'{figure:.3g}' for figure in runs.figures)}")
    report(results)


if __name__ == "__main__":
    main()
