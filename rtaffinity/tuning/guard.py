"""What counts as harm in a trial. It is measured against what each task does without one."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rtaffinity.config.units import format_duration
from rtaffinity.model.accepted import Candidate
from rtaffinity.model.batch import Count
from rtaffinity.model.load import LoadSample, Usage, mean_load
from rtaffinity.model.throughput import lost_throughput
from rtaffinity.text import count
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.machine import Tick
from rtaffinity.tuning.window import WARM_UP_S, WindowPlan

STALL_US, STALL_PERIODS = 50_000.0, 5
"""No trial may hold a task up for longer than the larger of these, beyond the task's own worst."""

_ACT_AT = 0.5  # Of that bound. The rest is for the undo.
_BUDGET_S = 3600.0  # By default a search may miss as many deadlines as the goal allows in this time.
_STRICTEST_BUDGET = 1000.0  # Samples per miss. A stricter goal would leave too little for a single trial.
_HALF_MEMORY_S = 15.0
_PAUSE_S, _PAUSE_GAPS = 1.0, 5  # A silence beyond both is a pause, and says nothing of the task's rate.
_SAMPLES_KEPT = 10
_SETTLED_S = 3.0  # By then a placement that withholds CPU time from a task has shown it.


@dataclass(frozen=True)
class Harm:
    text: str
    task: str
    is_sure: bool
    """False if something else may be to blame, or if the samples have yet to bear it out."""
    stall_us: float = 0.0
    """For a stall: how long it had lasted when it was seen."""
    loss: float = 0.0
    """For a background task: the share of its throughput that it lost."""


@dataclass(eq=False)
class TrialCost:
    """What the trials of one search have cost."""

    misses: int = 0
    excess: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Each task's misses, less those that it would have had anyway."""
    worst_us: dict[str, float] = field(default_factory=dict)
    overrun: str | None = None
    """Set once the miss budget is spent."""

    def describe(self) -> str | None:
        """None if there was no trial."""
        if not self.worst_us:
            return None
        longest = format_duration(max(self.worst_us.values()))
        missed = count(self.misses, "deadline") if self.misses else "no deadline"
        return f"the trials missed {missed}, and their slowest cycle took {longest}"


@dataclass(eq=False)
class TrialInForce:
    candidate: Candidate
    cost: TrialCost
    usage: Mapping[str, Usage]
    """What the background tasks used without it."""
    start_s: float
    worst_us: dict[str, float] = field(default_factory=dict)
    """The largest sample of each task that has given one since the move."""
    loads: deque[LoadSample] = field(default_factory=lambda: deque(maxlen=_SAMPLES_KEPT))
    harm: Harm | None = None


@dataclass
class _RestSpan:
    """One task over some seconds with no trial."""

    seconds: float = 0.0
    """Those in which it was at work."""
    samples: int = 0
    misses: int = 0
    worst_us: float = 0.0
    stall_us: float = 0.0
    excused_us: float = 0.0


@dataclass(frozen=True)
class _Limits:
    ceiling_us: float
    stall_us: float
    misses_per_s: float
    budget: float


class Guard:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._spans = {name: deque([_RestSpan()], 2) for name in job.goals}
        self._silent_s, self._gap_s = dict.fromkeys(job.goals, 0.0), dict.fromkeys(job.goals, 0.0)
        self._limits: dict[str, _Limits] = {}
        self._over_ceiling_s = -math.inf
        self.slack_s = math.inf
        """How soon a stall that is under way would have to be ended."""

    def learn(self, tick: Tick, counts: Mapping[str, Count], span_s: float) -> None:
        """From a tick with no trial."""
        self._limits = {}
        for name, spans in self._spans.items():
            if spans[-1].seconds > _HALF_MEMORY_S and spans[-1].samples:
                spans.append(_RestSpan())
            span = spans[-1]
            self._silent_s[name] += span_s
            span.stall_us = max(span.stall_us, tick.stalls_us.get(name, 0.0))
            if (counted := counts.get(name)) and counted.samples:
                span.seconds += self._working_s(name)
                span.samples += counted.samples
                span.misses += counted.misses
                span.worst_us = max(span.worst_us, counted.worst_us)
                if counted.worst_us > (self._job.limits.ceiling_us or math.inf):
                    self._over_ceiling_s = tick.now_s

    def _working_s(self, name: str) -> float:
        """How long the task took to give the samples that have just come."""
        usual_s, gap_s = self._gap_s[name], self._silent_s[name]
        self._gap_s[name], self._silent_s[name] = gap_s, 0.0
        if name in self._job.tested:
            return min(gap_s, WindowPlan(self._job.limits.window_s).test_s)
        return gap_s if gap_s <= max(_PAUSE_S, _PAUSE_GAPS * usual_s) else min(usual_s, _PAUSE_S)

    def excuse(self, harm: Harm) -> None:
        """The task's own samples show no stall, so it may be silent for that long in the usual way."""
        if spans := self._spans.get(harm.task):
            # A system test gives no samples that could speak against a stall, so the bound must stay.
            most_us = _ACT_AT * STALL_US if harm.task in self._job.tested else math.inf
            spans[-1].excused_us = max(spans[-1].excused_us, min(harm.stall_us, most_us))
            self._limits = {}

    def revoke_excuses(self, harm: Harm) -> None:
        """The stall is likely the placement's doing, and must not raise the limit for the next trial."""
        for span in self._spans.get(harm.task, ()):
            span.excused_us, self._limits = 0.0, {}

    def charge(self, trial: TrialInForce, counts: Mapping[str, Count], span_s: float) -> None:
        cost, budget = trial.cost, self._job.limits.miss_budget
        for name in self._job.goals:
            cost.excess[name] -= self._limits_of(name).misses_per_s * span_s
        for name, counted in counts.items():
            cost.misses += counted.misses
            cost.excess[name] += counted.misses
            if counted.samples:
                trial.worst_us[name] = max(trial.worst_us.get(name, 0.0), counted.worst_us)
                cost.worst_us[name] = max(cost.worst_us.get(name, 0.0), counted.worst_us)
            if (
                budget is None
                and counted.misses
                and cost.excess[name] > (own := self._limits_of(name).budget)
            ):
                cost.overrun = (
                    f"trials made {name} miss {cost.excess[name]:.0f} more deadlines than it would have, "
                    f"and the default budget is {own:.0f}; set trials.miss_budget to allow more"
                )
        if budget is not None and cost.misses > budget:
            cost.overrun = f"trials missed {cost.misses} deadlines, and the budget is {budget}"

    def find_harm(self, trial: TrialInForce, tick: Tick, counts: Mapping[str, Count]) -> Harm | None:
        return self._over_ceiling(trial, tick, counts) or self._stall(trial, tick) or self._loss(trial, tick)

    def _over_ceiling(self, trial: TrialInForce, tick: Tick, counts: Mapping[str, Count]) -> Harm | None:
        given_us = self._job.limits.ceiling_us
        # Samples from before the move may still arrive. A high one is the trial's only if none came before.
        if self._over_ceiling_s > trial.start_s - 2 and tick.now_s <= trial.start_s + WARM_UP_S:
            given_us = None
        for name, counted in counts.items():
            if given_us and tick.batches[name].latency_us.max(initial=0) > given_us:
                return Harm(f"{name} broke the ceiling of {format_duration(given_us)}", name, True)
            if counted.worst_us > (ceiling_us := self._limits_of(name).ceiling_us):
                return Harm(f"{name} broke the default ceiling of {format_duration(ceiling_us)}", name, True)
        return None

    def _stall(self, trial: TrialInForce, tick: Tick) -> Harm | None:
        self.slack_s = math.inf
        for name, stall_us in tick.stalls_us.items():
            limit_us = self._limits_of(name).stall_us
            if stall_us > limit_us:
                return Harm(f"{name} stalled", name, is_sure=False, stall_us=stall_us)
            self.slack_s = min(self.slack_s, (limit_us - stall_us) / 1e6)
        return None

    def _loss(self, trial: TrialInForce, tick: Tick) -> Harm | None:
        if not tick.sample or tick.sample.since_s < trial.start_s - WARM_UP_S:
            return None
        trial.loads.append(tick.sample)
        mean = mean_load(trial.loads)
        for name in sorted(self._job.background.keys() & mean.usage.keys() & trial.usage.keys()):
            usage, cpus = mean.usage[name], trial.candidate.placement.get(name, frozenset())
            # Watching a trial takes time that the task gets back once the placement is kept.
            if tick.own_cpus and tick.own_cpus <= cpus and (left := len(cpus) - mean.own_running) > 0:
                usage = replace(usage, running=usage.running * len(cpus) / left)
            if lost_throughput(trial.usage[name], usage, self._job.background[name]):
                before, after = trial.usage[name].running, usage.running
                text = f"{name} lost throughput: it ran {after:.0%} of a CPU, and {before:.0%} before"
                return Harm(text, name, tick.now_s - trial.start_s < _SETTLED_S, loss=1 - after / before)
        return None

    def _limits_of(self, name: str) -> _Limits:
        if name not in self._limits:
            spans, goal = self._spans[name], self._job.goals[name]
            seconds, samples = sum(s.seconds for s in spans) or 1.0, sum(s.samples for s in spans)
            worst_us = max(s.worst_us for s in spans)
            stall_us = max(max(s.stall_us, s.excused_us) for s in spans)
            period_us = 1e6 * seconds / samples if samples and name not in self._job.tested else 0.0
            bound_us = max(STALL_US, STALL_PERIODS * period_us)
            own_us = max(worst_us, stall_us)
            self._limits[name] = _Limits(
                # A task that has given no sample yet has no known worst to go beyond.
                own_us + bound_us if samples else math.inf,
                # A task that reports in batches is silent between them, which leaves less of the bound.
                max(worst_us + _ACT_AT * bound_us, stall_us + _ACT_AT / 2 * bound_us),
                sum(s.misses for s in spans) / seconds,
                max(_BUDGET_S * samples / seconds / min(goal.samples_per_miss, _STRICTEST_BUDGET), 100.0),
            )
        return self._limits[name]
