"""`rtaffinity history`."""

import click

from rtaffinity import control
from rtaffinity.cli.options import json_option
from rtaffinity.cli.replies import say_decision
from rtaffinity.output import say_json


@click.command("history")
@click.option("-n", "--limit", type=click.IntRange(min=1), metavar="N", help="Show only the last N.")
@json_option
def command(limit: int | None, as_json: bool) -> None:
    """Show the daemon's decisions and their reasons, oldest first.

    The daemon keeps the last 1,000 since it started. The journal has the older ones.
    """
    history = control.call("History", limit=limit)
    if as_json:
        return say_json(history)
    for decision in history["decisions"]:
        say_decision(decision)
    return None
