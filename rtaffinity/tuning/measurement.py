"""A finished window, and how it compares with another."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from rtaffinity.config.units import format_duration
from rtaffinity.model.goal import Verdict
from rtaffinity.model.problem import Assignment
from rtaffinity.model.tally import Tally
from rtaffinity.model.trial import Trial
from rtaffinity.tuning.window import Ending

CLEAR_GAIN = 0.9  # Two windows of one placement often differ by less.


@dataclass(frozen=True)
class Measurement:
    assignment: Assignment | None
    """None is the placement that was in force before the search."""
    ending: Ending
    tallies: Mapping[str, Tally]
    remark: str = ""
    """Why it was harmful or unknown."""
    is_screening: bool = False
    """It was held to a bar near the best placement so far, which is no deadline."""

    def __add__(self, other: "Measurement") -> "Measurement":
        return replace(other, tallies={name: t + self.tallies[name] for name, t in other.tallies.items()})

    def __str__(self) -> str:
        figures = "; ".join(f"{name} {describe(tally)}" for name, tally in self.tallies.items())
        if self.remark:
            return f"{self.ending}: {self.remark}"
        if self.is_screening:
            return figures if self.ending.holds else f"clearly worse: {figures}"
        if self.ending is Ending.DROPPED and self.assignment is None:
            return f"{Ending.MISSED}: {figures}"  # Only a trial can be dropped.
        is_judged = self.ending is Ending.DROPPED or any(t.goal.limit_us for t in self.tallies.values())
        return f"{self.ending}: {figures}" if is_judged else figures

    @property
    def percentiles_us(self) -> dict[str, float | None]:
        return {name: tally.percentile_us for name, tally in self.tallies.items()}

    @property
    def maxima_us(self) -> dict[str, float | None]:
        return {name: tally.max_us for name, tally in self.tallies.items()}

    @property
    def meets_deadlines(self) -> bool:
        return all(tally.verdict is Verdict.MET for tally in self.tallies.values())

    def trial(self) -> Trial:
        assert self.assignment is not None
        return Trial(
            self.assignment,
            {name: tally.estimate_us for name, tally in self.tallies.items() if tally.samples},
            cut_short=any(tally.estimate_us != tally.percentile_us for tally in self.tallies.values()),
            starved=self.ending is Ending.HARMFUL,
        )

    def score(
        self, scales_us: Mapping[str, float], chains: Collection[frozenset[str]], steadied: bool = False
    ) -> float:
        """The worst task's tail, in units of its scale. A chain is as one task, with the sum of its tails.

        `steadied` blends in a ten times wider tail.
        """

        def tail_us(tally: Tally) -> float:
            if not steadied:
                return tally.estimate_us
            wider = min(10 * tally.goal.allowance(tally.samples), tally.samples // 2)
            return math.sqrt(tally.estimate_us * tally.histogram.largest_us(wider))

        if self.ending is Ending.HARMFUL:
            return math.inf
        tails_us = {name: tail_us(self.tallies[name]) for name in scales_us if self.tallies[name].samples}
        groups = [
            *(tails_us.keys() & chain for chain in chains),
            *({name} for name in set(tails_us).difference(*chains)),
        ]
        ratios = (
            sum(tails_us[n] for n in group) / sum(scales_us[n] for n in group) for group in groups if group
        )
        return max(ratios, default=math.inf)


def describe(tally: Tally) -> str:
    """`p99.9 87 µs, max 140 µs`, or the counts where the percentile is not known."""
    if not tally.samples:
        return "no samples"
    if (percentile_us := tally.percentile_us) is not None:
        text = f"p{tally.goal.percentile:g} {format_duration(percentile_us)}"
    elif limit_us := tally.goal.limit_us:
        text = f"{tally.misses} of {tally.samples} samples over {format_duration(limit_us)}"
    else:
        text = f"{tally.samples} samples"
    return f"{text}, max {'beyond the histogram' if tally.max_us is None else format_duration(tally.max_us)}"
