"""`python -m benchmarks.search`: the paper's comparison, for all strategies and Optuna's TPE."""

import statistics
from collections.abc import Sequence

import click

from benchmarks.search.parts import PARTS, Options, Table
from benchmarks.search.runs import MAX_TRIALS, SEARCHES, SUITES


def show(table: Table) -> None:
    columns = list(next(iter(table.cells.values())))
    lines = [["", *columns], *([row, *map(_summary, cells.values())] for row, cells in table.cells.items())]
    if table.summed_up:
        means = (statistics.geometric_mean(table.means(column)) for column in columns)
        lines.append(["geometric mean", *(f"{mean:.2f}" for mean in means)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo(f"\n{table.title}")
    for first, *rest in lines:
        click.echo("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))


def _summary(values: Sequence[float]) -> str:
    return f"{statistics.fmean(values):.1f}" + (
        f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    )


@click.command(context_settings={"show_default": True})
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, default=list(PARTS))
@click.option("--suite", "suites", type=click.Choice(list(SUITES)), multiple=True, default=list(SUITES))
@click.option("--search", "searches", type=click.Choice(SEARCHES), multiple=True, default=SEARCHES)
@click.option("--seeds", type=click.IntRange(1), default=10)
@click.option(
    "--first-seed", type=click.IntRange(0), default=0, help="The prior was fitted to seeds from 1000 on."
)
def main(
    parts: Sequence[str], suites: Sequence[str], searches: Sequence[str], seeds: int, first_seed: int
) -> None:
    """Count the trials that each search needs. Options that name things may be repeated."""
    click.echo(f"Mean ± standard deviation over {seeds} seeds. A search stops at {MAX_TRIALS} trials.")
    click.echo(
        "Deadlines are 10 % above the best placement. Only the `ns` methods start with a stored scenario."
    )
    options = Options(suites, searches, range(first_seed, first_seed + seeds))
    for part in parts:
        for table in PARTS[part](options):
            show(table)


if __name__ == "__main__":
    main()
