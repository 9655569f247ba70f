"""A finished window, and how it compares with another."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rtaffinity.config.units import format_duration
from rtaffinity.model.accepted import Candidate
from rtaffinity.model.causes import Findings
from rtaffinity.model.delays import diagnoses_from
from rtaffinity.model.goal import Verdict
from rtaffinity.model.problem import Assignment, Problem
from rtaffinity.model.settings import Settings
from rtaffinity.model.tally import Tally, gap_between_peaks
from rtaffinity.model.trial import Trial
from rtaffinity.tuning.guard import Harm
from rtaffinity.tuning.window import Ending, Window

_TASKS_EXPLAINED = 4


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
    harm: Harm | None = None
    gap_s: float = 0.0
    """The time between the misses that failed it."""
    peaks: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    """For each task, the time and the largest sample of each batch."""
    findings: Mapping[str, Findings] = field(default_factory=dict)
    """For each task that could be traced, why it was late, and what it would have met on each CPU."""
    settings: Settings = field(default_factory=dict)
    """Those of its trial."""
    is_baseline: bool = False
    """It was no trial: the `assignment` is the operator's own pins."""

    @classmethod
    def of(cls, window: Window, candidate: Candidate | None, ending: Ending, remark: str) -> "Measurement":
        failed = (task for task in window.tasks.values() if task.tally.verdict is Verdict.UNMET)
        return cls(
            candidate.assignment if candidate else None,
            ending,
            window.tallies,
            remark,
            bool(window.plan.bars_us),
            gap_s=max((task.gap_s for task in failed), default=0.0),
            findings={name: task.findings for name, task in window.tasks.items() if task.findings.samples},
            settings=candidate.settings if candidate else {},
            peaks={} if candidate else {name: task.peaks for name, task in window.tasks.items()},
        )

    def __add__(self, other: "Measurement") -> "Measurement":
        """As if the other had followed at once."""
        peaks = {
            name: [*ours, *((ours[-1][0] + time_s, us) for time_s, us in other.peaks[name])]
            for name, ours in self.peaks.items()
            if ours
        }
        tallies = {name: tally + self.tallies[name] for name, tally in other.tallies.items()}
        findings = {name: self.findings.get(name, Findings()) + new for name, new in other.findings.items()}
        return replace(other, tallies=tallies, peaks=peaks, findings=findings)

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
    def key(self) -> object:
        """Equal for windows of one candidate."""
        return frozenset((self.assignment or {}).items()), frozenset(self.settings.items())

    @property
    def percentiles_us(self) -> dict[str, float | None]:
        return {name: tally.percentile_us for name, tally in self.tallies.items()}

    @property
    def maxima_us(self) -> dict[str, float | None]:
        return {name: tally.max_us for name, tally in self.tallies.items()}

    @property
    def meets_deadlines(self) -> bool:
        return all(tally.verdict is Verdict.MET for tally in self.tallies.values())

    def main_findings(self) -> dict[str, Findings]:
        """Of the few tasks that were late most often. Those that missed their goal come first."""

        def urgency(name: str) -> tuple[bool, bool, float]:
            tally, found = self.tallies[name], self.findings[name]
            return tally.verdict is not Verdict.UNMET, not tally.goal.limit_us, -found.late / found.samples

        explained = sorted((name for name, found in self.findings.items() if found.causes), key=urgency)
        return {name: self.findings[name].abridged() for name in explained[:_TASKS_EXPLAINED]}

    @property
    def has_missed(self) -> bool:
        return any(tally.verdict is Verdict.UNMET for tally in self.tallies.values())

    def trial(self, problem: Problem, wide: bool = False) -> Trial:
        assert self.assignment is not None
        return Trial(
            self.assignment,
            {name: tally.estimate_us for name, tally in self.tallies.items() if tally.samples},
            cut_short=any(tally.estimate_us != tally.percentile_us for tally in self.tallies.values()),
            starved=self.ending is Ending.HARMFUL,
            causes=diagnoses_from(problem, self.findings),
            wide=wide,
            is_baseline=self.is_baseline,
        )

    @property
    def tail_gap_s(self) -> float:
        """For a baseline: the time between the disturbances that make its tail."""
        gaps_s = (
            gap_between_peaks(peaks, self.tallies[name].estimate_us) for name, peaks in self.peaks.items()
        )
        return max(gaps_s, default=0.0)

    @property
    def watched_s(self) -> float:
        """For a baseline: the length of its windows."""
        return max((peaks[-1][0] for peaks in self.peaks.values() if peaks), default=0.0)

    def low_tails_us(self) -> dict[str, float]:
        """What its tails might have been with a stall or two fewer."""
        return {
            name: min(tally.estimate_us, tally.histogram.largest_us(2 * tally.goal.allowance(tally.samples)))
            for name, tally in self.tallies.items()
            if tally.samples
        }

    def tails_us(self, steadied: bool = False) -> dict[str, float]:
        """To rank it by. `steadied` blends in a ten times wider tail, which one stall cannot move."""

        def tail_us(tally: Tally) -> float:
            if not steadied:
                return tally.estimate_us
            wider = min(10 * tally.goal.allowance(tally.samples), tally.samples // 2)
            return math.sqrt(tally.estimate_us * tally.histogram.largest_us(wider))

        is_harmful = self.ending is Ending.HARMFUL
        return {
            name: tail_us(tally) for name, tally in self.tallies.items() if tally.samples and not is_harmful
        }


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
