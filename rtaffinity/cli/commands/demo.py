"""`rtaffinity demo`."""

import sys

import click

from rtaffinity.cli.output import json_option, say


@click.command("demo")
@json_option
def command(as_json: bool) -> None:
    """Tune a built-in workload, compare it with the default scheduler, and clean up.

    A 1 kHz real-time echo shares a virtual network link with bursts of bulk traffic. It takes about
    a minute, moves only its own processes and sends nothing off this machine. Without root it uses
    loopback and affinity masks.
    """
    from rtaffinity.cli.tuning import Tuned
    from rtaffinity.demo.workload import workload

    with workload() as running:
        say("control answers 1,000 requests a second, and bulk takes in bursts of large frames.", err=True)
        say(f"Their packets arrive on CPU {running.interrupted_cpu}. Both start unpinned.", err=True)
        for shortfall in running.shortfalls:
            say(shortfall, colour="yellow", err=True)
        tuned = Tuned(
            running.config,
            running.run_dir,
            running.state_dir,
            netns_pid=running.netns_pid,
            masks_only=running.masks_only,
        )
    tuned.show(as_json)
    sys.exit(tuned.exit_status)
