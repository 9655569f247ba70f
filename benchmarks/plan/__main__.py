"""`python -m benchmarks.plan`: no graph here was seen in training, and the checker judges every schedule."""

from pathlib import Path

import click

from benchmarks.plan import schedules, trials
from rtaffinity.output import say, say_table

PARTS = ("groups", "large", "trials")


@click.command()
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--count", type=click.IntRange(1), default=30, help="Graphs or hosts for each row.")
@click.option("--seed", type=click.IntRange(0), default=1000, help="Those below 1000 were used for tuning.")
@click.option(
    "--graphs",
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of graph files to add to the large ones.",
)
def main(parts: tuple[str, ...], count: int, seed: int, folder: Path | None) -> None:
    if "groups" in parts:
        say("\nThe paper's groups: mean makespan over HEFT's, and CPU seconds a graph")
        say_table(("GROUP", "METHOD", "OF HEFT", "SECONDS"), schedules.groups(count, seed))
    if "large" in parts:
        say("\nThe whole command with the default method")
        header = ("GRAPH", "TASKS", "HEFT", "DEFAULT", "OF HEFT", "BOUND", "CPU S", "WALL S")
        say_table(header, schedules.commands(folder, seed))
    if "trials" in parts:
        say("\nMean trials until the deadlines are met, on simulated hosts with chains")
        say_table(("HOSTS", *map(str.upper, trials.ARMS)), trials.table(count, seed))


main()
