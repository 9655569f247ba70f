"""The commands on stored policies: `explain`, `report`, `export` and `import`."""

import sys
from pathlib import Path

import click

from rtaffinity import control, paths
from rtaffinity.cli.options import config_option, json_option
from rtaffinity.output import say, say_json

id_option = click.option(
    "--id", "id", type=int, metavar="N", help="Use this stored policy, not the held or the latest one."
)
optional_config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The configuration, for a rule that uses your own relations or was imported.",
)


@click.command("explain")
@id_option
@click.option("--list", "listing", is_flag=True, help="List the stored policies.")
@click.option("--placement", metavar="TASK=CPU,...", help="Test a placement; exit 1 if the rule fails.")
@click.option("--diff", nargs=2, metavar="A B", help="Compare two policies, each an id or `held`.")
@click.option("--ranking", is_flag=True, help="Show each search strategy's predicted cost.")
@optional_config_option
@json_option
def explain(
    id: int | None,
    listing: bool,
    placement: str | None,
    diff: tuple[str, str] | None,
    ranking: bool,
    config_path: Path | None,
    as_json: bool,
) -> None:
    """Say why a policy is right, or test a placement against it.

    It shows the rule, the trials and what each condition is worth. It reads the policy database, needs
    no daemon and changes nothing.
    """
    if listing + bool(diff) + (id is not None or placement is not None) > 1:
        raise click.UsageError("--list and --diff go neither with each other nor with --id or --placement")
    if ranking and (listing or diff or placement is not None):
        raise click.UsageError("--ranking does not go with --list, --diff or --placement")
    from rtaffinity.cli.explain import printing
    from rtaffinity.cli.explain.stored import StoredPolicies

    stored = StoredPolicies(paths.run_dir(), paths.state_dir(), config_path)
    if listing:
        printing.show_list(stored, as_json)
    elif diff:
        printing.show_comparison(stored.named(diff[0]), stored.named(diff[1]), as_json)
    elif placement is not None:
        sys.exit(0 if printing.show_judgement(stored.find(id), placement, as_json) else 1)
    else:
        printing.show_explanation(stored.find(id), ranking, as_json)


@click.command("report")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    default="rtaffinity-report.html",
    show_default=True,
    metavar="FILE",
    help="Where to write the page; - is standard output.",
)
@click.option("--record", is_flag=True, help="Show what the daemon has measured, even if there is a policy.")
@id_option
@optional_config_option
@json_option
def report(output: Path, record: bool, id: int | None, config_path: Path | None, as_json: bool) -> None:
    """Write a policy, or the daemon's record, as an HTML page.

    For a policy it shows the tasks on the CPUs, the latency tail before and after, the rule, a heat map of
    placements and the search's progress. With no policy it asks the daemon, and shows each task's goal,
    verdict, latency tail and worst cycle. Both say why cycles were late. With --json it also prints the
    page's figures.
    """
    from rtaffinity.cli.explain.stored import StoredPolicies
    from rtaffinity.cli.report.pages import DaemonReport, PolicyReport, save
    from rtaffinity.linux.watcher import read_host

    is_piped = str(output) == "-"
    if is_piped and as_json:
        raise click.UsageError("the page and the JSON cannot both go to standard output")
    if record and id is not None:
        raise click.UsageError("--record shows no policy, so it takes no --id")
    stored = None if record else StoredPolicies(paths.run_dir(), paths.state_dir(), config_path)
    report: PolicyReport | DaemonReport
    if stored is None or (id is None and stored.is_empty and control.is_listening()):
        report = DaemonReport(
            control.call("Status"), control.call("Record"), control.call("Diagnosis"), read_host()
        )
        name = "what the daemon has measured"
    else:
        subject = stored.find(id)
        report, name = PolicyReport(subject), subject.name
    if is_piped:
        return click.echo(report.html().encode(), nl=False)
    save(report.html(), output)
    if as_json:
        return say_json({"output": str(output), **report.to_dict()})
    return say(f"Wrote the report on {name} to {output}. Open it in a browser.")


@click.command("export")
@click.option("--id", "id", type=int, metavar="N", help="Use this stored policy, not the held one.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["policy", "systemd", "tuned"], case_sensitive=False),
    default="policy",
    show_default=True,
    help="A file for `import`, or fixed CPUs for a machine with no daemon.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, readable=False),
    default="-",
    metavar="PATH",
    help="The policy file, or the folder for drop-ins or a profile. The default is standard output.",
)
@config_option
@json_option
def export(id: int | None, form: str, output: Path, config_path: Path, as_json: bool) -> None:
    """Write the policy for other machines, or for systemd or tuned.

    Drop-ins and profiles take the tasks from the configuration, and say what they cannot express. If that
    is a critical task, nothing is written and the exit status is 1.
    """
    from rtaffinity.cli.fleet.transfer import export_placement

    export_placement(id, form, None if str(output) == "-" else output, config_path, as_json)


@click.command("import")
@click.argument("file", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--as-start", is_flag=True, help="Only start the next search from it, on any hardware.")
@click.option("--forget", is_flag=True, help="Remove what was imported. Tasks stay where they are.")
@config_option
@json_option
def import_(file: Path | None, as_start: bool, forget: bool, config_path: Path, as_json: bool) -> None:
    """Take a policy from `export`, or one written by hand.

    A daemon in mode enforce then holds it with no trials. FILE, or - for standard input, is read as data
    and never run. A policy from other hardware is refused, except with --as-start.

    A policy by hand can be one line, such as `assign(Control, Camera) :- Control = 3, Camera = 0.`
    """
    if forget == bool(file) or (forget and as_start):
        raise click.UsageError("give either FILE or --forget")
    from rtaffinity.cli.fleet.transfer import import_policy
    from rtaffinity.node.memory import ImportedPolicy

    if file:
        import_policy(Path("/dev/stdin") if str(file) == "-" else file, as_start, config_path, as_json)
        return
    removed = list(map(str, ImportedPolicy(paths.state_dir()).forget()))
    if as_json:
        say_json({"removed": removed})
    else:
        say(f"Removed {' and '.join(removed)}." if removed else "Nothing was imported.")
