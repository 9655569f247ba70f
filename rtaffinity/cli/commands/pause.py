"""`rtaffinity pause`."""

import click

from rtaffinity import control
from rtaffinity.cli.options import json_option
from rtaffinity.cli.replies import say_state


@click.command("pause")
@click.argument("words", nargs=-1, metavar="[REASON]")
@json_option
def command(words: tuple[str, ...], as_json: bool) -> None:
    """Undo the trial in force, and change no placement until `resume`.

    The accepted placement stays, and measuring goes on. A pause outlasts restarts and reboots.
    """
    # A reason is only a note, so a long one must not keep the daemon from pausing.
    reason = " ".join(words)[: control.MAX_REASON_CHARACTERS]
    say_state(control.call("Pause", reason=reason), as_json)
