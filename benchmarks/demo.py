"""Run `rtaffinity demo` several times: how long it takes, and how far it lowers the p99.9."""

import json
import subprocess
import sys
import time

import click

from rtaffinity.config.units import show_us
from rtaffinity.output import say, say_table
from rtaffinity.text import show_assignment

GAIN, LONGEST_S = 1.5, 90


@click.command(help=__doc__)
@click.option("--runs", default=5, show_default=True, type=click.IntRange(1))
def main(runs: int) -> None:
    rows, good = [], 0
    for _ in range(runs):
        started_s = time.monotonic()
        done = subprocess.run([sys.executable, "-m", "rtaffinity", "demo", "--json"], stdout=subprocess.PIPE)
        seconds = time.monotonic() - started_s
        if not done.stdout:
            sys.exit(done.returncode)
        result = json.loads(done.stdout)
        before_us, after_us = (result[key].get("control") for key in ("baseline_us", "latency_us"))
        gain = before_us / after_us if before_us and after_us else 1
        good += gain >= GAIN and seconds <= LONGEST_S
        placement = show_assignment(result["assignment"]) if result["assignment"] else None
        rows.append((f"{seconds:.0f}", show_us(before_us), show_us(after_us), f"{gain:.1f}", placement))
    say_table(("SECONDS", "UNPINNED", "TUNED", "GAIN", "PLACEMENT"), rows)
    say(f"{good} of {runs} runs gained {GAIN} times or more within {LONGEST_S} s")


if __name__ == "__main__":
    main()
