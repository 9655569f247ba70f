"""`rtaffinity tune`."""

import sys
from dataclasses import replace
from pathlib import Path

import click

from rtaffinity import control, paths
from rtaffinity.cli.options import config_option, json_option
from rtaffinity.errors import Error


@click.command("tune")
@config_option
@click.option("--improve", is_flag=True, help="Look for a lower tail even if the deadlines are met.")
@json_option
def command(config_path: Path, improve: bool, as_json: bool) -> None:
    """Run one search in the foreground, and leave the winner applied.

    The placement in force is measured first, and stays if it meets every deadline or if nothing
    beats it. Ctrl-C puts everything back. `rtaffinity release` undoes the winner.
    """
    from rtaffinity.cli.tuning import Tuned
    from rtaffinity.config import load_config
    from rtaffinity.config.values import Mode
    from rtaffinity.placement import WriterBusy

    # The mode is the daemon's licence. Running this command is the operator's.
    config = replace(load_config(config_path), mode=Mode.TUNE)
    try:
        tuned = Tuned(config, paths.run_dir(), paths.state_dir(), improve=improve)
    except WriterBusy as busy:
        if not control.is_daemon(busy.pid):
            raise
        remedy = "ask it to search with `rtaffinity retune`, or stop it first"
        raise Error(f"the daemon (PID {busy.pid}) is running, and it alone places tasks", remedy) from None
    tuned.show(as_json)
    sys.exit(tuned.exit_status)
