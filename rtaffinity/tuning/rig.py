"""Runs one window at a time, and guards the machine while a trial is in force."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import astuple, replace
from statistics import fmean

from rtaffinity.config.units import format_duration
from rtaffinity.model.goal import Verdict
from rtaffinity.model.load import SAME_LOAD, Usage, distance
from rtaffinity.model.problem import Assignment, Problem
from rtaffinity.model.tally import count_above
from rtaffinity.model.throughput import lost_throughput
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.measurement import Measurement
from rtaffinity.tuning.plant import Cause, Interrupted, LoadSample, Plant, Steps, T, Tick, Upset
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.window import DEFAULT_LONGEST_S, WARM_UP_S, Ending, Plan, Window

GATE_EVERY_S = 0.5
LINGER_S = 1.0
GLANCE_S = 2.0
SHORTEST_SILENCE_S = 0.5
UNHEARD_S = 10.0  # How long the placement in force may give no samples.
RATE_KNOWN_S = 5.0
_RECENT_SAMPLES = 10


class Rig:
    """A trial stays in force after its window, unless it was harmful. Whoever asked for it undoes it."""

    def __init__(self, plant: Plant, job: Job, progress: Progress) -> None:
        self._plant, self._job, self._progress = plant, job, progress
        self._streaming = job.goals.keys() - job.tested.keys()
        self._now_s = 0.0
        self._over_ceiling_s = -float("inf")
        self._lingers = False
        self._usual_gap_s = dict.fromkeys(job.goals, 0.0)
        self._samples: list[LoadSample] = []
        self.usual: LoadSample | None = None
        """The load under the placement that the search found in force."""

    def tick(self) -> Steps[Tick]:
        """The next tick, unless something happened that voids the search."""
        tick = yield
        self._now_s = tick.now_s
        if any(count_above(batch, self._job.limits.ceiling_us) for batch in tick.batches.values()):
            self._over_ceiling_s = tick.now_s
        for upset in tick.upsets:
            if upset.cause is not Cause.LOAD:
                raise Interrupted(upset)
            if self.usual is None:
                self._samples.clear()
            elif self._progress.heeds_load and not self._is_usual(tick.sample):
                self._progress.load_upsets += 1
                raise Interrupted(upset)
        return tick

    def wait_for(self, future: Future[T]) -> Steps[T]:
        """Between trials. The last one is undone if the next is slow to come, and is bound by the limits."""
        undo_at_s = self._now_s + LINGER_S
        while not future.done():
            tick = yield from self.tick()
            if self._lingers:
                self._spend_misses(tick)
            if tick.now_s >= undo_at_s or tick.now_s == self._over_ceiling_s:
                self._revert()
        return future.result()

    def look(self) -> Steps[LoadSample]:
        """Only read the load, and how often each task is heard."""
        window = yield from self._open(Plan(), None, tests=False)
        while not self._samples:
            yield from self._feed(window)
        return self._learn_usual(window)

    def baseline(self, plan: Plan) -> Steps[Measurement]:
        """Measure the placement that the search found in force."""
        self._revert()
        window = yield from self._open(plan, None)
        measurement = None
        while measurement is None:
            tick = yield from self._feed(window)
            measurement = self._judge(window, tick, None)
        if self.usual is None:
            while not self._samples:
                yield from self._feed(window, count=False)
            self._learn_usual(window)
        return measurement

    def trial(self, problem: Problem, assignment: Assignment, plan: Plan) -> Steps[Measurement]:
        self._heed((yield from self.wait_for(gate := self._plant.gate())))
        # Samples from before the move may still arrive. A high one is this trial's only if none came before.
        grace_s = WARM_UP_S if self._over_ceiling_s > self._now_s - 2 else 0
        self._plant.apply(problem.placement(assignment))
        self._lingers = True
        window = Window(self._job.goals, plan, self._now_s)
        try:
            window = yield from self._open(plan, assignment)
            gate_due_s = self._now_s + GATE_EVERY_S
            while True:
                tick = yield from self._feed(window)
                if gate.done():
                    self._heed(gate.result())
                    if self._now_s >= gate_due_s:
                        gate, gate_due_s = self._plant.gate(), self._now_s + GATE_EVERY_S
                self._spend_misses(tick)
                if harm := self._harm(window, tick, window.start_s + grace_s):
                    break
                if measurement := self._judge(window, tick, assignment):
                    return measurement
        except Interrupted as interruption:
            if interruption.upset.cause not in (Cause.TASKS, Cause.LOST):
                raise
            if assignment not in self._progress.suspects:
                self._progress.suspects.append(assignment)
                raise
            harm = f"for the second time under this placement, {interruption}"
        self._revert()
        yield from self._pause(2 * WARM_UP_S)
        return Measurement(assignment, Ending.HARMFUL, window.tallies, harm)

    def glance(self, problem: Problem, assignment: Assignment) -> Steps[str | None]:
        """Try a placement that was confirmed before, only to see gross harm. Returns that harm."""
        try:
            measurement = yield from self.trial(problem, assignment, Plan(GLANCE_S, is_eager=False))
        except Interrupted as interruption:
            if interruption.upset.cause is not Cause.BUDGET:
                raise
            return str(interruption)
        return str(measurement) if measurement.ending in (Ending.HARMFUL, Ending.DROPPED) else None

    def _revert(self) -> None:
        self._lingers = False
        self._plant.revert()

    def _open(self, plan: Plan, assignment: Assignment | None, tests: bool = True) -> Steps[Window]:
        yield from self.tick()  # A move takes time, and this tick's samples are from before it.
        if tests:  # Only now, or a quick test's one result would be dropped with them.
            self._plant.start_window(plan.test_s)
        self._samples = []
        self._progress.trying = assignment
        self._progress.window = Window(self._job.goals, plan, self._now_s)
        return self._progress.window

    def _feed(self, window: Window, count: bool = True) -> Steps[Tick]:
        tick = yield from self.tick()
        if tick.sample and tick.sample.since_s >= window.start_s - WARM_UP_S:
            self._samples = [*self._samples[1 - _RECENT_SAMPLES :], tick.sample]
        if count:
            window.add(tick.batches, tick.now_s)
        for name, tally in window.tallies.items():
            # Lost samples may be the tail. But a window that misses without them has failed all the same.
            if tally.lost and tally.verdict is not Verdict.UNMET:
                raise Interrupted(Upset(Cause.LOST, f"{tally.lost} samples of {name} were lost"))
        return tick

    def _pause(self, seconds: float) -> Steps[None]:
        until_s = self._now_s + seconds
        while self._now_s < until_s:
            yield from self.tick()

    def _judge(self, window: Window, tick: Tick, assignment: Assignment | None) -> Measurement | None:
        ending, remark = window.ending(tick.now_s), None
        if ending in (None, Ending.UNKNOWN) and (remark := self._why_unmeasurable(window, tick)):
            is_unmet = any(tally.verdict is Verdict.UNMET for tally in window.tallies.values())
            ending, remark = (Ending.DROPPED, None) if is_unmet else (Ending.UNKNOWN, remark)
        if not ending:
            return None
        return Measurement(assignment, ending, window.tallies, remark or "", bool(window.plan.bars_us))

    def _why_unmeasurable(self, window: Window, tick: Tick) -> str | None:
        longest_s = window.plan.longest_s or DEFAULT_LONGEST_S
        is_rate_known = tick.now_s - window.start_s > RATE_KNOWN_S
        for name, task in window.tasks.items():
            goal, samples, rate = task.tally.goal, task.tally.samples, task.rate_per_s(tick.now_s)
            needs = f"p{goal.percentile:g} needs {goal.fewest_samples}"
            if task.ending(tick.now_s) is Ending.UNKNOWN:
                return f"{name} gave {samples} samples and {needs}; raise trials.window"
            if name in self._job.tested:
                if name in tick.failures:
                    return f"{name} has no samples: {tick.failures[name]}"
            elif tick.now_s - task.heard_s > UNHEARD_S:
                cause = tick.failures.get(name, "check that it runs, and its `latency` source")
                return f"{name} gave no samples for {UNHEARD_S:g} s: {cause}"
            elif is_rate_known and 0 < rate * longest_s < 0.8 * goal.fewest_samples:
                enough_s = 1.2 * goal.fewest_samples / rate
                remedy = f"set trials.window to {enough_s:.0f}s or lower the percentile"
                return f"{name} gives {rate:.3g} samples a second and {needs}; {remedy}"
        return None

    def _harm(self, window: Window, tick: Tick, ceiling_from_s: float) -> str | None:
        if (ceiling_us := self._job.limits.ceiling_us) and tick.now_s > ceiling_from_s:
            for name, batch in tick.batches.items():
                if count_above(batch, ceiling_us):
                    return f"{name} broke the ceiling of {format_duration(ceiling_us)}"
        for name, task in window.tasks.items():
            silence_s = tick.now_s - task.heard_s
            if name in self._streaming and silence_s > max(SHORTEST_SILENCE_S, 4 * self._usual_gap_s[name]):
                return f"{name} fell silent for {silence_s:.1f} s"
            if name in self._job.tested and name in tick.failures:
                return f"the test of {name} failed: {tick.failures[name]}"
        if tick.sample and self._samples and self.usual:
            now = _mean(self._samples).usage
            for name in sorted(self._job.background & now.keys() & self.usual.usage.keys()):
                if lost_throughput(self.usual.usage[name], now[name]):
                    before, after = self.usual.usage[name].running, now[name].running
                    return f"{name} lost throughput: it ran {after:.0%} of a CPU, and {before:.0%} before"
        return None

    def _spend_misses(self, tick: Tick) -> None:
        for name in tick.batches.keys() & self._job.goals.keys():
            self._progress.misses += count_above(tick.batches[name], self._job.goals[name].limit_us)
        budget = self._job.limits.miss_budget
        if budget is not None and self._progress.misses > budget:
            text = f"trials missed {self._progress.misses} deadlines, and the budget is {budget}"
            raise Interrupted(Upset(Cause.BUDGET, text))

    def _heed(self, forbidden: str | None) -> None:
        if forbidden:
            raise Interrupted(Upset(Cause.GATE, forbidden))

    def _is_usual(self, sample: LoadSample | None) -> bool:
        """The detector may report only now the change that started the search."""
        return bool(sample and self.usual and distance(sample.load, self.usual.load) <= SAME_LOAD)

    def _learn_usual(self, window: Window) -> LoadSample:
        self._usual_gap_s = {name: task.longest_gap_s for name, task in window.tasks.items()}
        self.usual = _mean(self._samples)
        return self.usual


def _mean(samples: Sequence[LoadSample]) -> LoadSample:
    def mean_usage(usages: Iterable[Usage]) -> Usage:
        rates = (astuple(replace(usage, unserved=usage.backlog)) for usage in usages)
        return Usage(*map(fmean, zip(*rates, strict=True)))

    last = samples[-1]
    return LoadSample(
        samples[0].since_s,
        {name: mean_usage(s.usage[name] for s in samples if name in s.usage) for name in last.usage},
        {key: fmean(sample.load.get(key, 0.0) for sample in samples) for key in last.load},
    )
