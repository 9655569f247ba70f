"""`rtaffinity release`."""

from dataclasses import asdict

import click

from rtaffinity import paths
from rtaffinity.cli.output import json_option, say, say_json


@click.command("release")
@json_option
def command(as_json: bool) -> None:
    """Give every task back what it had before rtaffinity touched it."""
    from rtaffinity.node.memory import Memory
    from rtaffinity.node.release import release
    from rtaffinity.placement import Placer

    with Placer(paths.run_dir()) as placer:
        if placer.recovered:
            say(placer.recovered, err=True)
        released = release(
            placer, Memory(paths.run_dir(), paths.state_dir(), lambda text: say(text, err=True))
        )
    say_json(asdict(released)) if as_json else say(str(released))
