"""`rtaffinity reload`."""

import click

from rtaffinity import control
from rtaffinity.cli.options import json_option
from rtaffinity.cli.replies import say_state

_PATIENCE_S = 60


@click.command("reload")
@json_option
def command(as_json: bool) -> None:
    """Have the daemon read its configuration again.

    A bad file leaves the old configuration in force. `systemctl reload rtaffinityd` runs this command.
    """
    say_state(control.call("Reload", patience_s=_PATIENCE_S), as_json)
