"""Compare the default scheduler, the hand rule and rtaffinity on programs from Debian, by their own output.

Needs root, two CPUs, and `scripts/setup benchmarks rt-tests stress-ng rt-app jackd2 iperf3 iproute2`.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from statistics import median

import click

from benchmarks.real.cases import CASES, WARM_UP_S, Case, Figures
from benchmarks.real.programs import running
from benchmarks.real.wire import wired
from rtaffinity.output import say, say_table

WAYS = DEFAULT, HAND, TUNED = "default scheduler", "hand rule", "rtaffinity"
_LONGEST_TUNE_S = 400
_CONFIG = "rtaffinity.yaml"


def tune(case: Case, elsewhere: Sequence[str]) -> None:
    Path(_CONFIG).write_text(json.dumps({"mode": "enforce", "tasks": case.tasks}))
    with running(case, _LONGEST_TUNE_S, elsewhere):
        started_s = time.monotonic()
        done = subprocess.run(_command("rtaffinity", "tune", "--json"), stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    seconds = time.monotonic() - started_s
    say(f"tuned in {seconds:.0f} s and {result['trials']} trials: {result['assignment'] or 'no change'}")


def measure(case: Case, way: str, seconds: int, elsewhere: Sequence[str]) -> Figures:
    """The programs start anew each time, so the daemon has to place them as they come."""
    with (
        _daemon() if way == TUNED else nullcontext(),
        running(case, WARM_UP_S + seconds, elsewhere, by_hand=way == HAND) as programs,
    ):
        programs.wait()
    return {
        **case.read_figures(programs.folder),
        "background's work a second": case.read_work(programs.folder),
    }


@contextmanager
def _daemon() -> Iterator[None]:
    with subprocess.Popen(_command("rtaffinityd"), stderr=subprocess.DEVNULL) as daemon:
        try:
            time.sleep(1)
            yield
            if daemon.poll() is not None:
                raise click.ClickException("the daemon has ended")
        finally:
            daemon.terminate()


def _command(module: str, *words: str) -> list[str]:
    return [sys.executable, "-m", module, *words, "--config", _CONFIG]


@contextmanager
def _untuned_node() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="rta-") as folder, chdir(folder):
        os.environ.update(RTAFFINITY_RUN_DIR=f"{folder}/run", RTAFFINITY_STATE_DIR=f"{folder}/state")
        os.environ.update(JACK_DEFAULT_SERVER=Path(folder).name, JACK_NO_AUDIO_RESERVATION="1")
        try:
            yield
        finally:
            subprocess.run([sys.executable, "-m", "rtaffinity", "release"], stdout=subprocess.DEVNULL)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--tunes", default=2, show_default=True, help="Searches, each from nothing.")
@click.option("--rounds", default=3, show_default=True, help="Runs of each way after each search.")
@click.option("--seconds", default=10, show_default=True, help="Of each run, after its warm-up.")
def main(names: tuple[str, ...], tunes: int, rounds: int, seconds: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    order = random.Random(0)
    with wired() as elsewhere:
        for name in names or CASES:
            case, runs = CASES[name], defaultdict(list)
            for _ in range(tunes):
                with _untuned_node():
                    tune(case, elsewhere)
                    for way in (way for _ in range(rounds) for way in order.sample(WAYS, len(WAYS))):
                        runs[way].append(measure(case, way, seconds, elsewhere))
                        say(f"{name}, {way}: {runs[way][-1]}", err=True)
            rows = [
                [key, *(_spread([run[key] for run in runs[way]]) for way in WAYS)] for key in runs[HAND][0]
            ]
            say_table((f"{name}: median (range)", *WAYS), rows)


def _spread(values: list[float]) -> str:
    return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


if __name__ == "__main__":
    main()
