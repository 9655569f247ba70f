"""The first commands on a machine: `init`, `demo`, `check` and `tune`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from rtaffinity import control, paths
from rtaffinity.cli.options import (
    config_argument,
    config_option,
    duration_option,
    improve_option,
    json_option,
    one_selector,
    selector_options,
)
from rtaffinity.cli.wording import ASK_DIAGNOSE
from rtaffinity.config.units import show_us
from rtaffinity.errors import Error
from rtaffinity.output import say, say_json, say_table, warn
from rtaffinity.paths import DEFAULT_CONFIG
from rtaffinity.text import count, printable

if TYPE_CHECKING:
    from rtaffinity.cli.tuning import ForegroundSearch
    from rtaffinity.config.values import Config

_SURVEY_S, _TRACE_S = 1.0, 2.0


@click.command("init")
@click.option(
    "--output",
    "--config",
    "-o",
    "output",
    type=click.Path(path_type=Path, readable=False),
    default=DEFAULT_CONFIG,
    show_default=True,
    metavar="FILE",
    help="The file to create, or - for standard output.",
)
@click.argument("file", required=False, type=click.Path(path_type=Path, readable=False))
@json_option
def init(output: Path, file: Path | None, as_json: bool) -> None:
    """Write a configuration for what runs on this machine.

    Real-time threads become critical tasks and busy neighbours background tasks, in mode observe, which
    moves nothing. FILE is short for --output FILE. No file is ever overwritten.
    """
    from rtaffinity.cli.setup import draft, hazards, rates
    from rtaffinity.cli.setup.matching import ProcessMatcher
    from rtaffinity.cli.setup.proposal import threads_to_trace
    from rtaffinity.linux.findings import Severity, check_host
    from rtaffinity.linux.survey import survey
    from rtaffinity.linux.watcher import read_host

    if file and output != DEFAULT_CONFIG:
        raise click.UsageError("give either FILE or --output")
    path = None if str(file or output) == "-" else file or output
    if path and os.path.lexists(path):
        raise draft.exists(path)
    say(f"Watching the machine for {_SURVEY_S + _TRACE_S:g} s...", err=True)
    surveyed = survey(_SURVEY_S)
    loops = rates.trace_loops([*threads_to_trace(surveyed), *hazards.possible_loops(surveyed)], _TRACE_S)
    proposal, warnings = hazards.propose_with_warnings(surveyed, ProcessMatcher(os.getpid()), loops)
    trace = rates.tried_tracing(check_host(), Severity.ERROR)
    text = draft.draft(proposal, read_host(), None if trace.level is Severity.OK else trace.message)
    if path:
        draft.create(path, text)

    active = [one for one in proposal.tasks if one.is_active]
    if as_json:
        tasks = {
            one.task.name: {
                "role": one.task.role,
                "match": draft.match_keys(one.task.match),
                "period_us": one.period_us,
            }
            for one in active
        }
        say_json({"path": path and str(path), "tasks": tasks, "warnings": warnings, "text": text})
    elif not path:
        click.echo(text, nl=False)
    else:
        check_it = f"run `rtaffinity check{config_argument(path)}`"
        if active:
            say(f"Wrote {path} with {count(len(active), 'task')}, and moved nothing. Next, {check_it}.\n")
            rows = ((one.task.name, one.task.role, show_us(one.period_us), one.notes[0]) for one in active)
            say_table(("TASK", "ROLE", "PERIOD", "FOUND"), rows)
        else:
            why = "no real-time thread or busy process was found"
            say(f"Wrote {path} with no task, as {why}. Add yours, and then {check_it}.")
        for warning in warnings:
            say(f"\n{printable(warning)}", colour="yellow")


@click.command("demo")
@click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE",
    help="Also write the search as an HTML page.",
)
@json_option
def demo(report_path: Path | None, as_json: bool) -> None:
    """Show a late loop, why it is late, and a move that cures it.

    A 1 kHz real-time echo has a deadline, and the demo plants a camera thread on its CPU. It takes about
    half a minute, moves only its own processes, sends nothing off this machine and cleans up. Without root
    it uses loopback and affinity masks.
    """
    from rtaffinity.cli.demo.story import Story, introduction
    from rtaffinity.cli.demo.workload import workload
    from rtaffinity.cli.explain.stored import StoredPolicies
    from rtaffinity.cli.report.pages import PolicyReport, save

    if report_path and not report_path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {report_path.parent}", param_hint="--report")
    with workload(with_camera=True) as running:
        say(introduction(running), err=True)
        for shortfall in running.shortfalls:
            warn(shortfall)
        story = Story(running)
        record = story.search.result.record
        subject = StoredPolicies(running.run_dir, running.state_dir).find() if record and record.id else None
    if as_json:
        say_json(story.to_dict())
    else:
        story.show()
        say("\nThe demo has cleaned up; try `rtaffinity diagnose` on your own threads.")
    if report_path:
        if subject is None:
            raise Error("no report was written, as the search stored no result")
        save(PolicyReport(subject).html(), report_path)
        say(f"\nThe report is in {report_path}.", err=True)
    sys.exit(story.search.exit_status)


@click.command("check")
@config_option
@json_option
def check(config_path: Path, as_json: bool) -> None:
    """Check the configuration and the host, and move nothing.

    Shows what each task matches, which pins would be overridden, what each mode would do and how long a
    search would take. Exits with 2 for a bad file, with 1 for a finding marked error, and else with 0.
    """
    from rtaffinity.cli.setup.printing import show_review
    from rtaffinity.cli.setup.review import Review
    from rtaffinity.config import load_config

    config = load_config(config_path)
    if sys.stderr.isatty():
        say("Watching the tasks for 2 s...", err=True)
    review = Review(config, paths.run_dir(), paths.state_dir())
    show_review(review, config_path, as_json)
    sys.exit(1 if review.has_errors else 0)


def _percentile(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    from rtaffinity.config.notation import parse_percentile

    try:
        return None if text is None else parse_percentile(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("tune")
@selector_options("Tune")
@config_option
@duration_option("--deadline", "deadline_us", "The limit on the latency. Without one, the lowest tail wins.")
@click.option(
    "--percentile",
    callback=_percentile,
    metavar="PERCENT",
    help="The share of the cycles that counts. The default is 99.9.",
)
@click.option("--shield", is_flag=True, help="Let the search keep everything else off the program's CPUs.")
@click.option("--shield-within", metavar="CGROUP", help="The same, for only the processes in this cgroup.")
@duration_option("--window", "window_us", "The longest time for which one placement is measured.")
@improve_option
@json_option
def tune(
    config_path: Path,
    thread: str | None,
    deadline_us: float | None,
    percentile: float | None,
    shield: bool,
    shield_within: str | None,
    window_us: float | None,
    improve: bool,
    as_json: bool,
    **selectors: Any,
) -> None:
    """Search for a placement that meets the deadlines, and apply it.

    It runs in the foreground, with no daemon. The placement in force is measured first, and stays if it
    meets every deadline or if nothing beats it. Ctrl-C puts everything back, and `rtaffinity release`
    undoes the result.

    With --pid, --name, --unit or --thread it needs no file. It tunes that program's real-time threads, or
    all of its threads if none is real-time, and prints the configuration that keeps the result.
    """
    from rtaffinity.cli.setup.program import ChosenProgram
    from rtaffinity.config import load_config

    source = click.get_current_context().get_parameter_source("config_path")
    has_file = source is not ParameterSource.DEFAULT
    selectors, program = one_selector(**selectors), None
    if selectors or thread is not None:
        if has_file:
            raise click.UsageError("give either --config, or one of --pid, --name, --unit and --thread")
        program = ChosenProgram(selectors, thread, deadline_us, shield, shield_within, window_us, percentile)
        say(program.introduction, err=True)
        tuned = _search(program.config, improve=improve, check=program.refuse_to_displace)
        program.remember(tuned.accepted)
    elif deadline_us or percentile or shield or shield_within is not None or window_us:
        raise click.UsageError(
            "--deadline, --percentile, --shield, --shield-within and --window need one of --pid, --name, "
            "--unit and --thread; a configuration has keys for them"
        )
    else:
        tuned = _search(load_config(config_path), improve=improve)

    if as_json:
        say_json(tuned.to_dict() | {"configuration": program and program.text})
    else:
        tuned.show(_next_step(tuned))
        if program:
            program.show(is_placed=tuned.accepted is not None)
    sys.exit(tuned.exit_status)


def _search(config: "Config", **options: Any) -> "ForegroundSearch":
    from rtaffinity.cli.tuning import ForegroundSearch
    from rtaffinity.config.values import Mode
    from rtaffinity.placement import WriterBusy

    # The configured mode limits only the daemon: whoever runs this command wants a search.
    config = replace(config, mode=Mode.TUNE)
    try:
        return ForegroundSearch(config, paths.run_dir(), paths.state_dir(), **options)
    except WriterBusy as busy:
        if not control.is_daemon(busy.pid):
            raise
        remedy = "ask it to search with `rtaffinity retune`, or stop it first"
        raise Error(f"the daemon (PID {busy.pid}) is running, and it alone places tasks", remedy) from None


def _next_step(tuned: "ForegroundSearch") -> str:
    if tuned.result.winner:
        return "The new placement stays until you run `rtaffinity release`."
    if tuned.result.outcome == "unmet" and not tuned.result.advice:
        return ASK_DIAGNOSE
    return "Run it again once that is put right." if tuned.result.outcome == "unknown" else ""
