"""A diagnosis on the terminal, whether it came from a daemon or not."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from rtaffinity.cli.diagnosis.wording import (
    end_us,
    headline,
    how_often,
    label,
    lanes,
    main_causes,
    sampling_note,
    total_us,
    what_happened,
    worst_cycle,
)
from rtaffinity.cli.wording import Data
from rtaffinity.config.units import format_duration, show_us
from rtaffinity.output import say, say_table
from rtaffinity.text import local_time, printable

_BAR = 40


def say_diagnosis(result: Data) -> None:
    since_s = result.get("since_s")
    if not result["tasks"]:
        say("The daemon measures no task, so there is nothing to explain. Give one a `deadline`, and reload.")
    worst_first = sorted(result["tasks"].items(), key=lambda pair: _lateness(pair[1]), reverse=True)
    for number, (name, task) in enumerate(worst_first):
        say("\n" * bool(number) + printable(headline(name, task)), bold=True)
        if task["samples"] and task["remark"]:
            say(printable(f"Note: {task['remark']}."))
        if task["causes"]:
            _say_causes(task)
        if task["worst"]:
            _say_timeline(task["worst"][0])
        if since_s and task["worst"][1:]:
            _say_incidents(task["worst"][1:])
        if task["late"] and not task["explained"]:
            say("No cause is known, as the events of those cycles were gone before they could be read.")
    if since_s and result["tasks"]:
        say(f"\nThis is all that the daemon has seen since {local_time(since_s)}, under any placement.")
        say("A cause in it may be cured by now. `rtaffinity status` names the one of the latest misses.")


def live_table(result: Data, seconds: float) -> Table:
    caption = f"{result['seconds']:.0f} of {seconds:.0f} s; Ctrl-C ends it early"
    table = Table("TASK", "CYCLES", "LATE", "SLOWEST", "TOP CAUSE", "SHARE", box=None, caption=caption)
    for name, task in result["tasks"].items():
        top = next(iter(task["causes"]), None)
        late = f"{task['late']:,}" if task["deadline_us"] else "-"
        cause = (label(top), f"{top['share']:.0%}") if top else ("-", "-")
        cells = name, f"{task['samples']:,}", late, show_us(task["max_us"]) or "-", *cause
        table.add_row(*(Text(printable(cell)) for cell in cells))
    return table


def _lateness(task: Data) -> tuple[bool, float]:
    """Whether it missed a deadline, and how much its slowest cycle took beyond a usual one."""
    return bool(task["deadline_us"] and task["late"]), (task["max_us"] or 0) - (task["median_us"] or 0)


def _say_causes(task: Data) -> None:
    for number, cause in enumerate(main_causes(task["causes"]), 1):
        say("\n" + printable(f"  {number}. {cause['share']:.0%} {cause['kind']}: {what_happened(cause)}"))
        say(f"     {how_often(cause)}\n     {cause['remedy']}")
    if note := sampling_note(task):
        say(f"\n{note}")


def _say_timeline(incident: Data) -> None:
    say(f"\n{printable(worst_cycle(incident))}:\n")
    cell_us = (end_us(incident["timeline"]) or 1) / _BAR
    rows = (
        (f"  {name}", format_duration(total_us(lane)), _bar(lane, cell_us))
        for name, lane in lanes(incident["timeline"]).items()
    )
    say_table(("  SPENT ON", "TIME", "FROM WHEN IT WAS DUE"), rows)


def _bar(steps: Sequence[Data], cell_us: float) -> str:
    cells = [" "] * _BAR
    for step in steps:
        first = min(int(step["start_us"] / cell_us), _BAR - 1)
        for cell in range(first, max(first + 1, round(end_us([step]) / cell_us))):
            cells[cell] = "#" if step["length_us"] > cell_us / 2 or cells[cell] == "#" else "."
    return f"|{''.join(cells)}|"


def _say_incidents(incidents: list[Data]) -> None:
    say("\nThe next worst cycles, and the worst of each recent hour:\n")
    rows = (
        (f"  {local_time(each['at'])}", show_us(each["latency_us"]), *map(label, each["causes"][:1]))
        for each in sorted(incidents, key=lambda each: each["at"])
        if each["causes"]
    )
    say_table(("  WHEN", "TOOK", "CAUSE"), rows)
