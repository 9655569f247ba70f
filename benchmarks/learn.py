"""Compares `rtaffinity learn` with Popper: cost, CPU time and memory.

    python -m benchmarks.learn DIR                        # folders of problems, each with a popper.json
    python -m benchmarks.learn --generate 12 --seed 1     # problems with planted rules
    python -m benchmarks.learn --generate 12 --popper 'python popper.py'    # and run Popper on them

CPU time includes child processes. Start-up is the time for a trivial problem, and is taken off both sides.
"""

import itertools
import json
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from rtaffinity.output import say, say_table

Result = dict[str, Any]
_TIMEOUT_S = 60
_RELATIONS: dict[str, tuple[int, Callable[..., bool]]] = {
    "lp": (1, lambda cpu: True),
    "shares_lp": (2, lambda one, other: one == other),
    "diff_lps": (2, lambda one, other: one != other),
    "on_intr_lp": (1, lambda cpu: cpu == 0),
    "off_intr_lp": (1, lambda cpu: cpu != 0),
    "on_intr_ht": (1, lambda cpu: cpu == 4),
    "off_intr_ht": (1, lambda cpu: cpu != 4),
}
_SHAPES = [("noisy", 4, 4), ("smal", 4, 4), ("noisy", 5, 4), ("smal", 3, 8), ("noisy", 4, 8), ("noisy", 3, 8)]


def write_problem(folder: Path, kind: str, tasks: int, cpus: int, rng: random.Random) -> None:
    """`noisy` flips 5 % of the planted labels. In `smal` only some failed trials are negative."""
    relations = {name: entry for name, entry in _RELATIONS.items() if cpus > 4 or not name.endswith("_ht")}
    literals = [
        (test, variables)
        for name, (arity, test) in relations.items()
        for variables in itertools.combinations(range(tasks), arity)
        if name != "lp"
    ]
    examples = list(itertools.product(range(cpus), repeat=tasks))
    good: set[tuple[int, ...]] = set()
    while not 0.1 < len(good) / len(examples) < 0.7:
        rules = [rng.sample(literals, rng.randint(2, 4)) for _ in range(rng.randint(1, 3))]
        good = {
            example
            for example in examples
            if any(all(test(*(example[at] for at in places)) for test, places in rule) for rule in rules)
        }
    if kind == "noisy":
        good ^= set(rng.sample(examples, len(examples) // 20))
    else:
        bad = sorted(set(examples) - good)
        good = set(examples) - set(rng.sample(bad, rng.randint(12, 70)))

    def term(name: str, values: Sequence[int]) -> str:
        return f"{name}({','.join(map(str, values))})"

    files = {
        "bk.pl": [
            term(name, values)
            for name, (arity, test) in relations.items()
            for values in itertools.product(range(cpus), repeat=arity)
            if test(*values)
        ],
        "exs.pl": sorted(
            f"{'pos' if example in good else 'neg'}({term('assign', example)})" for example in examples
        ),
        "bias.pl": [
            *(f"max_vars({tasks})", "max_body(4)", "non_datalog", f"head_pred(assign,{tasks})"),
            *(f"body_pred({name},{arity})" for name, (arity, _) in relations.items()),
        ],
    }
    folder.mkdir(parents=True)
    for name, clauses in files.items():
        (folder / name).write_text("".join(f"{clause}.\n" for clause in clauses))


def measure(command: Sequence[str | Path], repeats: int) -> tuple[str, Result]:
    """The output, and the least CPU time of several runs."""
    runs = []
    for _ in range(repeats):
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            assert process.stdout
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        runs.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024))
        if runs[-1][0] > 5:
            break
    return output, dict(zip(("cpu_seconds", "peak_mb"), min(runs), strict=True))


def run_ours(folder: Path, exact: bool) -> Result:
    command = [sys.executable, "-m", "rtaffinity", "learn", str(folder), "--json", f"--timeout={_TIMEOUT_S}"]
    output, usage = measure(command + ["--exact"] * exact, repeats=3)
    return usage | dict(json.loads(output[output.index("{") : output.rindex("}") + 1]))


def run_popper(command: str, folder: Path) -> Result:
    output, usage = measure([*shlex.split(command), folder, "--noisy", f"--timeout={_TIMEOUT_S}"], repeats=1)
    if scores := re.findall(r"FN:(\d+) TN:\d+ FP:(\d+) Size:(\d+)", output):
        cost = sum(map(int, scores[-1]))
    elif "NO SOLUTION" in output:
        cost = (folder / "exs.pl").read_text().count("pos(")
    else:
        raise click.ClickException(f"Popper gave no answer for {folder}")
    return usage | {"mode": "noisy", "cost": cost, "timed_out": "TIMEOUT" in output.upper()}


@click.command(help=__doc__)
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--generate", default=0, help="How many problems to make up.")
@click.option("--seed", default=0)
@click.option("--popper", help="The command that runs Popper. Without it, each popper.json is read.")
def main(folder: Path | None, generate: int, seed: int, popper: str | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        problems = sorted(path.parent for path in folder.glob("*/bias.pl")) if folder else []
        rng = random.Random(seed)
        for number, (kind, tasks, cpus) in zip(range(generate), itertools.cycle(_SHAPES)):
            problems.append(Path(scratch, f"{kind}-{tasks}x{cpus}-{number}"))
            write_problem(problems[-1], kind, tasks, cpus, rng)
        if not problems:
            raise click.UsageError("give a folder of problems, or --generate")
        trivial = Path(scratch, "trivial")
        write_problem(trivial, "noisy", 2, 2, rng)
        compare(problems, trivial, popper)


def compare(problems: Sequence[Path], trivial: Path, popper: str | None) -> None:
    theirs = {
        problem: run_popper(popper, problem) if popper else json.loads((problem / "popper.json").read_text())
        for problem in problems
        if popper or (problem / "popper.json").exists()
    }
    ours = {
        problem: run_ours(problem, theirs.get(problem, {}).get("mode") == "exact") for problem in problems
    }
    rows = []
    for problem, found in ours.items():
        row = [problem.name, found["cost"], found["optimal"], f"{found['cpu_seconds']:.2f}", found["peak_mb"]]
        peer = theirs.get(problem)
        row += (
            [peer["cost"], peer["timed_out"], f"{peer['cpu_seconds']:.2f}", peer["peak_mb"]]
            if peer
            else [None] * 4
        )
        rows.append(row)
    say_table(
        ["problem", "cost", "optimal", "CPU s", "MB", "Popper's cost", "timed out", "CPU s", "MB"], rows
    )
    timed = [
        path
        for path, peer in theirs.items()
        if path.name.startswith(("noisy", "smal")) and not peer["timed_out"]
    ]
    if timed:
        our_start_s = run_ours(trivial, exact=False)["cpu_seconds"]
        quickest = [*theirs.values(), *([run_popper(popper, trivial)] if popper else [])]
        their_start_s = min(peer["cpu_seconds"] for peer in quickest)
        our_s = sum(max(0, ours[problem]["cpu_seconds"] - our_start_s) for problem in timed)
        their_s = sum(theirs[problem]["cpu_seconds"] - their_start_s for problem in timed)
        say(f"\nStart-up: {our_start_s:.2f} s, and Popper's {their_start_s:.2f} s.")
        say(f"The rest, on noisy and smal problems that Popper ends: {our_s:.2f} s against {their_s:.2f} s.")
    if worse := [problem.name for problem, peer in theirs.items() if ours[problem]["cost"] > peer["cost"]]:
        raise click.ClickException(f"the cost is above Popper's on {', '.join(worse)}")


if __name__ == "__main__":
    main()
