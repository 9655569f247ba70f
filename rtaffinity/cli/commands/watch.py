"""`rtaffinity watch`."""

import json
import time
from contextlib import suppress

import click

from rtaffinity import control
from rtaffinity.cli.replies import say_decision, say_event, summary


@click.command("watch")
@click.option(
    "--every",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    metavar="SECONDS",
    help="How often to show a status whose state and verdicts have not changed.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line, and every status.")
def command(every: int, as_json: bool) -> None:
    """Follow the daemon's decisions and status until Ctrl-C."""
    shown, due_s = None, 0.0
    with suppress(KeyboardInterrupt):
        for reply in control.follow("Watch"):
            if as_json:
                click.echo(json.dumps(reply))
            elif status := reply.get("status"):
                gist = status["state"], [task["verdict"] for task in status["tasks"].values()]
                if gist != shown or time.monotonic() >= due_s:
                    shown, due_s = gist, time.monotonic() + every - 0.5
                    say_event(time.time(), "status", summary(status))
            else:
                say_decision(reply["decision"])
