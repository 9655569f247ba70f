"""Counts the trials, and the deadlines missed in them, on seeded scenes of real programs.

It shields the whole machine, so it runs only in the guest:
`EARLIER=COMMIT tests/guest/run --cpus 8 --benchmark causes`. The loops' own counts judge every result.
"""

import json
import os
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path

import click

from benchmarks.causes.scenes import CPUS, DEADLINE_US, KINDS, PERCENTILE, PERIOD_US, CauseScene, make_scene
from benchmarks.harness import CONFIG, IN_GUEST, TUNE_LOG, own_instance, parse_seeds, release, tune
from benchmarks.search.worlds import World
from benchmarks.work import Program, read_counts, start_programs
from rtaffinity.model.problem import Cpu, Interrupts, Problem, Role, Task
from rtaffinity.output import say, say_table

BUDGET = 8
_WINDOW_S, _LIMIT_S = 3, 300
_ALLOWED = (100 - PERCENTILE) / 100 * _WINDOW_S * 1e6 / PERIOD_US
_WINDOW_ENDS = re.compile("^(?:trial|again)", re.MULTILINE)
_EARLIER = Path(__file__).resolve().parents[2] / "earlier"


@dataclass(frozen=True)
class SceneResult:
    trials: int
    is_met: bool
    misses: int
    """From the first move until the last trial ended."""
    later_misses: int
    """From then until the search ended. It learns its rule meanwhile, which takes an emulator long."""


def _misses(scene: CauseScene) -> list[int]:
    return [read_counts(loop.name).misses for loop in scene.loops]


def _watch(scene: CauseScene) -> list[float]:
    """Each loop's misses in one window, which ends once it has failed, as a multiple of those allowed."""
    time.sleep(0.1)
    before, started_s = _misses(scene), time.monotonic()
    while True:
        time.sleep(0.1)
        missed = [now - then for now, then in zip(_misses(scene), before, strict=True)]
        share = (time.monotonic() - started_s) / _WINDOW_S
        if share >= 1 or max(missed) > _ALLOWED:
            return [count / _ALLOWED / min(share, 1) for count in missed]


def _by_rtaffinity(scene: CauseScene, pids: Mapping[str, int], is_earlier: bool = False) -> tuple[int, bool]:
    tasks: dict[str, dict[str, object]] = {p.name: {"match": {"pid": pids[p.name]}} for p in scene.named}
    for loop in scene.loops:
        tasks[loop.name] |= {"deadline": f"{DEADLINE_US}us", "percentile": PERCENTILE}
    config = {"tasks": tasks, "trials": {"window": f"{_WINDOW_S}s", "budget": BUDGET}}
    CONFIG.write_text(json.dumps(config | ({} if is_earlier else {"shield": True})))
    result, log = tune(_LIMIT_S, environment=_environment(is_earlier))
    Path("log").write_text(f"{log}{result['outcome']}: {result['reason']}")
    return result.get("trials", len(re.findall("^trial", log, re.MULTILINE))), result["outcome"] == "met"


def _environment(is_earlier: bool) -> Mapping[str, str]:
    return os.environ | ({"PYTHONPATH": str(_EARLIER)} if is_earlier else {})


def _by_tpe(scene: CauseScene, pids: Mapping[str, int]) -> tuple[int, bool]:
    from benchmarks.search.tpe import Tpe

    def measure(cpus: tuple[int, ...]) -> dict[str, float]:
        for program, cpu in zip(scene.named, cpus, strict=True):
            os.sched_setaffinity(pids[program.name], {cpu})
        return dict(zip((loop.name for loop in scene.loops), _watch(scene), strict=True))

    def task(program: Program) -> Task:
        return Task(program.name, Role.CRITICAL, 1.0) if program in scene.loops else Task(program.name)

    nowhere = Interrupts(frozenset(), frozenset())
    world = World("", Problem(tuple(map(Cpu, CPUS)), nowhere, tuple(map(task, scene.named))), measure)
    search, trials = Tpe(world, scene.seed), 0
    while trials < BUDGET and (assignment := search.ask()):
        trials += 1
        search.tell(assignment, misses := world.measure(assignment))
        if world.ratio(misses) <= 1:
            return trials, True
    return trials, False


SEARCHES: Mapping[str, Callable[[CauseScene, Mapping[str, int]], tuple[int, bool]]] = {
    "rtaffinity": _by_rtaffinity,
    "earlier": partial(_by_rtaffinity, is_earlier=True),
    "tpe": _by_tpe,
}


def run_scene(scene: CauseScene, search: str, verbose: bool) -> SceneResult:
    life_s = 2 * _LIMIT_S
    with own_instance(), ExitStack() as cleanup:
        pids = start_programs(cleanup, scene.neighbours, life_s, CPUS)
        for loop in scene.loops:
            pids |= start_programs(cleanup, [loop], life_s, CPUS, shared=loop.name)
        with _counting_misses(scene, [pids[program.name] for program in scene.named]) as counts:
            trials, is_met = SEARCHES[search](scene, pids)
        at_end = sum(_misses(scene))
        at_first_move, at_last_trial = counts.get("move", at_end), counts.get("trial", at_end)
        is_met = is_met and (search == "tpe" or max(_watch(scene)) <= 1)
        if search != "tpe":
            release(_environment(search == "earlier"))
            if verbose:
                say(Path("log").read_text())
    return SceneResult(trials, is_met, at_last_trial - at_first_move, at_end - at_last_trial)


@contextmanager
def _counting_misses(scene: CauseScene, pids: Sequence[int]) -> Iterator[dict[str, int]]:
    """Notes the misses at the first `move` of a process, this one included, and at the last `trial`."""

    def masks() -> list[set[int]]:
        return [os.sched_getaffinity(pid) for pid in (os.getpid(), *pids)]

    def watch() -> None:
        told = 0
        while not ended.wait(0.05):
            if "move" not in counts and masks() != first:
                counts["move"] = sum(_misses(scene))
            if (windows := len(_WINDOW_ENDS.findall(TUNE_LOG.read_text()))) > told:
                told, counts["trial"] = windows, sum(_misses(scene))

    TUNE_LOG.touch()
    first, ended = masks(), threading.Event()
    counts: dict[str, int] = {}
    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield counts
    finally:
        ended.set()
        thread.join()


def _summary(results: list[SceneResult]) -> list[str]:
    shares = (statistics.fmean(r.is_met and r.trials <= most for r in results) for most in (1, 2, BUDGET))
    trials = statistics.fmean(result.trials if result.is_met else BUDGET for result in results)
    misses = sum(result.misses for result in results), sum(result.later_misses for result in results)
    return [*(f"{share:.0%}" for share in shares), f"{trials:.1f}", *map(str, misses)]


@click.command(help=__doc__)
@click.option("--seeds", default="200-229", type=parse_seeds, show_default=True, help="As A-B or A,B,C.")
@click.option(
    "--search", "searches", type=click.Choice(list(SEARCHES)), multiple=True, default=list(SEARCHES)
)
@click.option("--verbose", is_flag=True, help="Show what each search prints.")
def main(seeds: list[int], searches: tuple[str, ...], verbose: bool) -> None:
    if not IN_GUEST or os.sched_getaffinity(0) != set(CPUS):
        raise click.ClickException("it needs the guest, with --cpus 8")
    if "earlier" in searches and not _EARLIER.is_dir():
        raise click.ClickException("set EARLIER to the commit of an earlier release")
    results: dict[str, list[SceneResult]] = {search: [] for search in searches}
    for scene in map(make_scene, seeds):
        for search in searches:
            started_s = time.monotonic()
            results[search].append(result := run_scene(scene, search, verbose))
            about = f"{scene.seed} {scene.kind}, loops: {len(scene.loops)}"
            say(f"{about}, {search}: {result}, {time.monotonic() - started_s:.0f} s")
    header = "SEARCH", "MET BY 1", "BY 2", f"BY {BUDGET}", "MEAN TRIALS", "MISSES", "LATER MISSES"
    for kind in (*KINDS, None):
        chosen = [kind in (None, make_scene(seed).kind) for seed in seeds]
        if any(chosen):
            say(f"\n{kind or 'all'} scenes")
            say_table(
                header, [[name, *_summary([*compress(ones, chosen)])] for name, ones in results.items()]
            )


if __name__ == "__main__":
    main()
