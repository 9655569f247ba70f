"""`rtaffinity resume`."""

import click

from rtaffinity import control
from rtaffinity.cli.options import json_option
from rtaffinity.cli.replies import say_state


@click.command("resume")
@json_option
def command(as_json: bool) -> None:
    """End a pause, and take back a placement that others changed."""
    say_state(control.call("Resume"), as_json)
