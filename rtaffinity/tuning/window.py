"""One placement's measurement: when it is long enough, and what it shows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from rtaffinity.model.batch import Batch
from rtaffinity.model.goal import Goal, Verdict
from rtaffinity.model.tally import Tally

WARM_UP_S, WARM_UP_SAMPLES = 0.2, 20
DEFAULT_LONGEST_S = 90.0
DEFAULT_TEST_S = 30.0
SHORTEST_S = 3.0  # However fast the task, disturbances that come once a second must get their turn.


class Ending(StrEnum):
    CONFIRMED = "confirmed"
    PASSED = "passed"
    """The percentile is within the deadline, but by too little to rule out luck."""
    MISSED = "missed"
    DROPPED = "dropped"
    """Cut short, as it was missing."""
    HARMFUL = "harmful"
    """Undone at once: it starved a task or broke the ceiling."""
    UNKNOWN = "unknown"

    @property
    def holds(self) -> bool:
        return self in (Ending.CONFIRMED, Ending.PASSED)


@dataclass(frozen=True)
class Plan:
    longest_s: float | None = None
    """The operator's longest window; None sizes it in samples."""
    share: float = 1.0
    """Of the longest window. Only a whole one confirms."""
    is_eager: bool = True
    """It is cut short once it is likely to fail, and not only once it must."""
    needs_percentile: bool = False
    """It is not cut short before its percentile is known."""
    bars_us: Mapping[str, float] = field(default_factory=dict)
    """Latencies that count as misses in this window, where they are below the deadlines."""

    @property
    def test_s(self) -> float:
        """How long a system test runs. Its rate is not known beforehand, so it always runs in full."""
        return self.longest_s or DEFAULT_TEST_S

    def longest_samples(self, goal: Goal, rate_per_s: float) -> float:
        if self.longest_s:
            return rate_per_s * self.longest_s
        return min(max(goal.ample_samples, rate_per_s * SHORTEST_S), rate_per_s * DEFAULT_LONGEST_S)


class TaskWindow:
    def __init__(self, goal: Goal, plan: Plan, start_s: float) -> None:
        self.tally = Tally(goal)
        self.heard_s = start_s
        self.longest_gap_s = 0.0
        self._plan = plan
        self._start_s = start_s
        self._skipped = 0
        self._counted_from_s: float | None = None

    def add(self, batch: Batch, now_s: float) -> None:
        if len(batch.latency_us):
            self.longest_gap_s = max(self.longest_gap_s, now_s - self.heard_s)
            self.heard_s = now_s
        if self._counted_from_s is not None or batch.counts is not None:
            self.tally.add(batch)
            return
        self._skipped += len(batch.latency_us)
        if self._skipped >= WARM_UP_SAMPLES and now_s - self._start_s >= WARM_UP_S:
            self._counted_from_s = now_s

    def rate_per_s(self, now_s: float) -> float:
        if self._counted_from_s is None or not self.tally.samples:
            return self._skipped / max(now_s - self._start_s, WARM_UP_S)
        return self.tally.samples / (now_s - self._counted_from_s)

    def longest_samples(self, now_s: float) -> float:
        return self._plan.longest_samples(self.tally.goal, self.rate_per_s(now_s))

    def is_too_short(self, now_s: float) -> bool:
        """Whether its percentile is unknown, and may yet be known."""
        samples = self.tally.samples
        needed = min(self.tally.goal.fewest_samples, self.longest_samples(now_s))
        return not self.tally.is_whole_test and (samples == 0 or samples < needed)

    def ending(self, now_s: float) -> Ending | None:
        """None while more samples could change it."""
        tally, goal, plan = self.tally, self.tally.goal, self._plan
        if tally.is_whole_test:
            return self._at_end(tally.samples)
        if not tally.samples:
            return None
        longest = max(self.longest_samples(now_s), tally.samples)
        if self._is_failing(longest):
            return Ending.DROPPED
        if plan.share == 1 and self._is_confirmed(longest):
            return Ending.CONFIRMED
        if tally.samples >= min(longest, max(plan.share * longest, goal.fewest_samples)):
            return self._at_end(longest)
        return None

    def _is_failing(self, longest: float) -> bool:
        tally, goal = self.tally, self.tally.goal
        if tally.over_max or tally.is_hopeless(longest):
            return True
        return self._plan.is_eager and (
            tally.misses > goal.allowance(max(longest, goal.fewest_samples))
            or (tally.bursts.count >= 3 and tally.misses > goal.allowance(tally.samples))
        )

    def _is_confirmed(self, longest: float) -> bool:
        # Misses come in bursts and the best of many trials is lucky, so passing is not enough.
        needed = 2 / 3 * longest + self.tally.misses * self.tally.goal.samples_per_miss
        return self.tally.samples >= needed and self.tally.verdict is Verdict.MET

    def _at_end(self, longest: float) -> Ending:
        if self._is_confirmed(longest):
            return Ending.CONFIRMED
        endings = {Verdict.MET: Ending.PASSED, Verdict.UNMET: Ending.MISSED, Verdict.UNKNOWN: Ending.UNKNOWN}
        return endings[self.tally.verdict]


class Window:
    def __init__(self, goals: Mapping[str, Goal], plan: Plan, start_s: float) -> None:
        self.plan = plan
        self.start_s = start_s
        self.tasks = {
            name: TaskWindow(_barred(goal, plan.bars_us.get(name)), plan, start_s)
            for name, goal in goals.items()
        }

    @property
    def tallies(self) -> dict[str, Tally]:
        return {name: task.tally for name, task in self.tasks.items()}

    def add(self, batches: Mapping[str, Batch], now_s: float) -> None:
        for name in batches.keys() & self.tasks.keys():
            self.tasks[name].add(batches[name], now_s)

    def ending(self, now_s: float) -> Ending | None:
        """The worst task's, once it is settled."""
        if self.plan.needs_percentile and any(t.is_too_short(now_s) for t in self.tasks.values()):
            return None
        endings = {task.ending(now_s) for task in self.tasks.values()}
        worst_first = (Ending.DROPPED, Ending.MISSED, None, Ending.UNKNOWN, Ending.PASSED, Ending.CONFIRMED)
        return next(ending for ending in worst_first if ending in endings)


def _barred(goal: Goal, bar_us: float | None) -> Goal:
    if bar_us is None:
        return goal
    return Goal(min(bar_us, goal.deadline_us or bar_us), goal.percentile, goal.max_us)
