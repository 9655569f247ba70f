"""`rtaffinity policy`."""

import click

from rtaffinity import control, paths
from rtaffinity.cli.options import json_option
from rtaffinity.cli.replies import UNVERIFIED
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.output import say, say_json, say_table


@click.command("policy")
@json_option
def command(as_json: bool) -> None:
    """Show the accepted placement, its rule and the evidence for it.

    With no daemon running, it shows what the daemon or `tune` last accepted.
    """
    try:
        held = control.call("Policy")
    except control.NoDaemon:
        say("no daemon is running, so this is the stored record", err=True)
        held = _recorded()
    if as_json:
        return say_json(held)
    if not held["placement"]:
        return say("No placement is held, so there is no policy.")
    say_table(("TASK", "CPUS"), ((task, format_cpu_list(cpus)) for task, cpus in held["placement"].items()))
    if held["policy"]:
        say("\n" + "\n".join(held["policy"]), bold=True)
        say("\n" + "\n".join(filter(None, (held["sentence"], held["evidence"]))))
    else:
        say("\nNo rule was stored with this placement.")
    if not held["met"]:
        say("It is the best that was found, and does not meet every deadline.", colour="red")
    if not held["verified"]:
        say(UNVERIFIED, colour="yellow")
    return None


def _recorded() -> control.Reply:
    from rtaffinity.errors import Error
    from rtaffinity.node.memory import Memory, describe_policy

    faults: list[str] = []
    held = Memory(paths.run_dir(), paths.state_dir(), faults.append).held
    if faults and not held:
        raise Error(faults[0], "run as root, or run `rtaffinity tune` to make a new record")
    for fault in faults:
        say(fault, colour="yellow", err=True)
    return describe_policy(held)
