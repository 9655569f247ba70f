"""One search: the baseline, then trials, then a winner that fresh windows bear out, or no change."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

from rtaffinity.errors import Error, NoSafePlacement
from rtaffinity.model.accepted import AcceptedPlacement, Candidate
from rtaffinity.model.delays import diagnoses_from
from rtaffinity.model.load import has_fallen
from rtaffinity.model.objective import Objective
from rtaffinity.model.problem import Assignment, Placement, Problem
from rtaffinity.model.search_record import OtherTrial, Scenario, SearchRecord, Tail
from rtaffinity.model.settings import Settings
from rtaffinity.model.tally import LONGEST_GAP_S
from rtaffinity.model.trial import Trial, futility, goes_wide
from rtaffinity.tuning.machine import (
    Baseline,
    ChangeKind,
    Decision,
    Interrupted,
    Invalidation,
    Searcher,
    Steps,
)
from rtaffinity.tuning.measurement import Measurement
from rtaffinity.tuning.measurer import Measurer
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.remedies import describe
from rtaffinity.tuning.result import Outcome, Result
from rtaffinity.tuning.runner import TrialRunner
from rtaffinity.tuning.settings import SettingsChooser, causes_to_start_from, starved_by_shield
from rtaffinity.tuning.slowdown import slowdown_advice
from rtaffinity.tuning.window import CONFIRMING, GAPS, Ending, WindowPlan

ATTEMPTS = 8
SCREEN, TURN = 1 / 10, CONFIRMING / 2  # Shares of the usual window.
COMPARISON = (CONFIRMING, SCREEN, SCREEN, TURN, TURN / 2, TURN)
"""The windows that a search for the lowest tail has besides one for each trial."""
_CONTENDER = 1.5  # How far above the best a short window may lie and still be the best in truth.
_CLEAR_GAIN = 0.9  # Two windows of one placement often differ by less.
_LEAST_PATIENCE = 4  # Trials in a row with no clear gain, after which none is likely.
# Deadlines come first, but not at any price to a critical task that has none. If a winner multiplies such a
# task's tail by the first figure, the search spends up to the second in trials on a kinder placement.
_UNFAIR, _TRIALS_FOR_FAIRNESS = 3.0, 4


@dataclass(frozen=True)
class Aim:
    improve: bool = False
    """Lower the tail even where the deadlines hold."""
    must_move: bool = False
    """Staying as it is is ruled out."""
    gap_s: float = 0.0
    """The time between the misses that led to the search, where that is known."""


def persist(runner: TrialRunner, progress: Progress, aim: Aim) -> Steps[Result]:
    """A search that outlasts passing changes. Each attempt starts from the baseline."""
    tasks = runner.machine.tasks
    measured = runner.job.goals.keys() & tasks.present()
    for attempt in range(1, ATTEMPTS + 1):
        result = yield from search(runner, progress, aim)
        if not result.must_restart or measured - tasks.present():
            break
        if attempt < ATTEMPTS:
            runner.machine.log(Decision("discard", f"{result.reason}; starting from the baseline again"))
    return result


def search(runner: TrialRunner, progress: Progress, aim: Aim) -> Steps[Result]:
    machine, measurer = runner.machine, Measurer(runner, progress)
    improve = aim.improve or not measurer.job.has_deadline
    share = SCREEN if aim.must_move else CONFIRMING if improve else 1
    plan = WindowPlan(
        runner.job.limits.window_s, aim.gap_s, share, False, needs_percentile=True, needs_gap=True
    )
    baseline, reason = None, "the search was stopped"
    try:
        baseline = yield from measurer.baseline(plan)
        machine.log(Decision("baseline", str(baseline), _numbers(baseline)))
        if baseline.ending is Ending.UNKNOWN:
            return Result(Outcome.UNKNOWN, baseline.remark, baseline)
        if baseline.ending.holds and not improve and not aim.must_move:
            return Result(Outcome.MET, "the placement in force meets every deadline", baseline)
        assert measurer.usual
        progress.enter(scenario := machine.tasks.scenario(measurer.usual))
        accepted = machine.placements.accepted
        causes = causes_to_start_from(scenario.problem, runner.job.consent, baseline)
        in_force = accepted.placement if accepted else machine.tasks.own_cpus()
        pins = None if accepted or baseline.ending.holds else _as_assignment(in_force, scenario.problem)
        start = Baseline(baseline.tails_us(), causes, in_force)
        with closing(machine.policies.search(scenario, start)) as searcher:
            run = _SearchLoop(runner, measurer, progress, scenario, searcher, baseline, aim.gap_s, pins)
            return (yield from run.run(lowering=improve and baseline.ending.holds and not aim.must_move))
    except NoSafePlacement as error:
        assert baseline
        is_fine = baseline.ending.holds and not aim.must_move
        outcome = Outcome.UNMET if not is_fine else Outcome.MET if measurer.job.has_deadline else Outcome.BEST
        return Result(outcome, f"{error.message}; nothing was changed", baseline, advice=error.remedy)
    except Interrupted as interruption:
        why, reason = interruption.invalidation, str(interruption)
        is_unmet = (
            why.cause in (ChangeKind.BUDGET, ChangeKind.GATE) and baseline and not baseline.ending.holds
        )
        return Result(Outcome.UNMET if is_unmet else Outcome.UNKNOWN, reason, baseline, invalidation=why)
    finally:
        progress.window = None
        measurer.undo(reason)


class _SearchLoop:
    def __init__(
        self,
        runner: TrialRunner,
        measurer: Measurer,
        progress: Progress,
        scenario: Scenario,
        searcher: Searcher,
        baseline: Measurement,
        gap_s: float,
        pins: Assignment | None,
    ) -> None:
        self._runner, self._machine = runner, runner.machine
        self._measurer, self._job = measurer, measurer.job
        self._progress, self._scenario = progress, scenario
        self._searcher, self._baseline = searcher, baseline
        self._plan = WindowPlan(self._job.limits.window_s, min(max(gap_s, baseline.gap_s), LONGEST_GAP_S))
        self._objective = Objective.of(scenario.problem.tasks, baseline.tails_us())
        self._tried: list[tuple[Candidate, Measurement]] = []
        self._twins = 0
        self._causes = diagnoses_from(scenario.problem, baseline.findings)
        self._accepted_settings = accepted.settings if (accepted := self._machine.placements.accepted) else {}
        self._chooser = SettingsChooser(
            self._job, scenario.problem, self._accepted_settings, baseline, self._score
        )
        self._settings = self._chooser.settings
        """Those of the trials that the searcher knows of."""
        self._asked: list[Assignment] = []
        self._pinned = [replace(baseline, assignment=pins, is_baseline=True)] if pins else []
        """The baseline as evidence that needs no trial, where the operator had pinned each task."""
        for measurement in (*progress.measurements, *self._pinned):
            self._tell(measurement)

    def run(self, lowering: bool) -> Steps[Result]:
        try:
            result = yield from (self._lower_tail() if lowering else self._meet_deadlines())
            if lowering and not result.winner and result.baseline and result.baseline.has_missed:
                self._baseline = missed = replace(result.baseline, ending=Ending.MISSED)
                gap_s = max(self._plan.gap_s, missed.watched_s)  # Its first window fell between the misses.
                self._plan = replace(self._plan, gap_s=min(gap_s, LONGEST_GAP_S))
                result = yield from self._meet_deadlines()
        except Interrupted as interruption:
            if interruption.invalidation.cause is ChangeKind.BUDGET and not self._baseline.ending.holds:
                # The next search under this load then goes on from what these trials showed.
                yield from self._conclude(Result(Outcome.UNMET, str(interruption), self._baseline))
            raise
        if result.outcome is Outcome.UNMET and not result.advice:
            assert self._measurer.usual
            advice = slowdown_advice(self._scenario.problem, self._measurer.usual, self._job, self._progress)
            result = replace(result, advice=advice)
        return (yield from self._conclude(result))

    def _meet_deadlines(self) -> Steps[Result]:
        last_trial = math.inf
        while self._progress.trials < last_trial and (candidate := (yield from self._next())):
            measurement = yield from self._hold(candidate, self._plan)
            if measurement.ending is Ending.UNKNOWN:
                return Result(Outcome.UNKNOWN, measurement.remark, self._baseline)
            if measurement.ending.holds and self._burden(measurement) < _UNFAIR:
                return (yield from self._met(measurement))
            if measurement.ending.holds:
                last_trial = min(last_trial, self._progress.trials + _TRIALS_FOR_FAIRNESS)
        if holding := [measurement for measurement in self._alternatives() if measurement.ending.holds]:
            fairest = self._candidate(min(holding, key=self._burden))
            if (again := (yield from self._hold(fairest, self._plan))).ending.holds:
                return (yield from self._met(again))
        if futile := self._futility():
            advice = "`rtaffinity diagnose` shows the causes and their remedies"
            return Result(Outcome.UNMET, f"{futile}, so nothing was changed", self._baseline, advice=advice)
        failure = f"none of {len(self._evidence())} placements met every deadline"
        best = min(self._alternatives(), key=self._score, default=None)
        if best is None or best.ending is Ending.HARMFUL:
            return Result(Outcome.UNMET, f"{failure}, so nothing was changed", self._baseline)
        # It may have been dropped by bad luck, and it was picked by good luck: only a new window tells.
        plan = replace(
            self._plan, needs_percentile=self._score(best) < _CONTENDER * self._score(self._baseline)
        )
        best = yield from self._hold(self._candidate(best), plan, twice=True)
        if best.ending.holds:
            return (yield from self._met(best))
        is_measured = best.ending is not Ending.UNKNOWN and None not in best.percentiles_us.values()
        if is_measured and self._score(best) < _CLEAR_GAIN * self._objective.score(
            self._baseline.low_tails_us()
        ):
            return Result(Outcome.UNMET, f"{failure}; the best of them is applied", self._baseline, best)
        return Result(Outcome.UNMET, f"{failure} or did better, so nothing was changed", self._baseline)

    def _met(self, winner: Measurement) -> Steps[Result]:
        gone = {task.name for task in self._scenario.problem.tasks} - self._machine.tasks.present()
        if gone or (
            self._measurer.load_change and has_fallen(self._scenario.load, self._machine.phases.level)
        ):
            # The misses may have ended with the load, and not with the move.
            again = yield from self._measure_baseline(replace(self._plan, is_eager=False))
            if again.ending.holds:
                return Result(
                    Outcome.MET, "the load fell, and the placement in force meets every deadline", again
                )
        narrowly = "" if winner.ending is Ending.CONFIRMED else ", but too narrowly to be confirmed"
        return Result(Outcome.MET, f"every deadline is met{narrowly}", self._baseline, winner)

    def _lower_tail(self) -> Steps[Result]:
        """Screen in short windows until no gain is likely, then compare the best with the baseline."""
        outcome = Outcome.MET if self._job.has_deadline else Outcome.BEST
        if (
            not self._baseline.tail_gap_s
        ):  # One disturbance made its tail, and the next tells how often they come.
            self._baseline += yield from self._measure_baseline(self._turn(TURN, 0.0))
        screening = replace(self._plan, gap_s=self._baseline.tail_gap_s, share=SCREEN, is_eager=False)
        best_score, fruitless = min(map(self._score, [self._baseline, *self._progress.measurements])), 0
        patience = max(_LEAST_PATIENCE, len(self._scenario.problem.tasks))
        while fruitless < patience and (candidate := (yield from self._next())):
            # One link may grow while its chain shrinks, so it is held only to the bar of the whole.
            scales_us = self._objective.scales_us.items()
            bars_us = {name: _CONTENDER * best_score * us for group, us in scales_us for name in group}
            score = self._score((yield from self._measure(candidate, replace(screening, bars_us=bars_us))))
            fruitless = 0 if score < _CLEAR_GAIN * best_score else fruitless + 1
            best_score = min(best_score, score)
        challenger = yield from self._choose_challenger(replace(screening, needs_percentile=True))
        if challenger is None:
            return Result(outcome, "no placement came near the one in force, which stays", self._baseline)
        baseline, winner, is_better = yield from self._compare(challenger)
        if not is_better:
            return Result(outcome, f"the best placement ({winner}) brought no clear gain", baseline)
        if self._job.has_deadline:
            winner = yield from self._hold(challenger, self._plan)
            if not winner.ending.holds:
                return Result(outcome, f"the best placement was {winner}; nothing was changed", baseline)
        gain = self._score(baseline) / self._score(winner)
        return Result(outcome, f"the tail is {gain:.1f} times lower", baseline, winner)

    def _choose_challenger(self, plan: WindowPlan) -> Steps[Candidate | None]:
        ranked = sorted((m for m in self._alternatives() if self._burden(m) < _UNFAIR), key=self._merit)
        bar = _CONTENDER * min(map(self._merit, [self._baseline, *ranked]))
        finalists = [measurement for measurement in ranked[:2] if self._merit(measurement) <= bar]
        if len(finalists) > 1:
            for place, first in enumerate(finalists):
                finalists[place] = first + (yield from self._measure(self._candidate(first), plan))
        best = min(finalists, key=self._merit, default=None)
        return self._candidate(best) if best and best.ending is not Ending.HARMFUL else None

    def _compare(self, challenger: Candidate) -> Steps[tuple[Measurement, Measurement, bool]]:
        """In windows that had no part in choosing it, and in turns, so that a drift favours neither side."""

        def is_ahead(measurement: Measurement, baseline: Measurement) -> bool:
            return measurement.ending is not Ending.UNKNOWN and self._merit(measurement) < self._merit(
                baseline
            )

        before = self._baseline
        first = yield from self._measure(challenger, self._turn(TURN, before.tail_gap_s))
        if not is_ahead(first, before):
            return before, first, False
        between = yield from self._measure_baseline(self._turn(TURN / 2, before.tail_gap_s))
        baseline = before + between
        second = yield from self._measure(challenger, self._turn(TURN, (GAPS - 1) * baseline.tail_gap_s))
        if between.ending is Ending.UNKNOWN or not is_ahead(second, baseline):
            return baseline, second, False
        winner = first + second
        beats_both = self._beats(winner, baseline) and self._merit(winner) < _CLEAR_GAIN * self._merit(
            between
        )
        return baseline, winner, beats_both and winner.meets_deadlines

    def _turn(self, share: float, gap_s: float) -> WindowPlan:
        return replace(self._plan, gap_s=gap_s, share=share, is_eager=False, needs_percentile=True)

    def _conclude(self, result: Result) -> Steps[Result]:
        """Store what was learnt, and keep the winner."""
        machine, measurer = self._machine, self._measurer
        if result.winner is None:
            measurer.undo("no placement is kept")
        if not self._evidence() or result.outcome is Outcome.UNKNOWN:
            return result
        self._use(result.winner.settings if result.winner else self._settings)
        record, trial = self._search_record(result), self._runner.trial
        try:
            stored = self._searcher.conclude(record)
            while not stored.done():
                yield
            record = stored.result()
        except Error as error:  # The measurements stand without their explanation.
            machine.log(Decision("warning", f"no policy was stored: {error}"))
        if result.winner:
            accepted = AcceptedPlacement.of(record)
            if trial and trial is not self._runner.trial:
                self._runner.raise_if_interrupted(trial)
                if trial.harm and (harmful := (yield from measurer.blame(trial, None, has_chance=True))):
                    self._record(harmful)
                    raise Interrupted(
                        Invalidation(ChangeKind.TASKS, f"the winner is not kept: {harmful.remark}")
                    )
            yield from measurer.begin(accepted.candidate, "it won the search")
            self._runner.hold(accepted)
            machine.policies.forget_given()
        return replace(result, record=record)

    def _next(self) -> Steps[Candidate | None]:
        """With wide tasks, several assignments give the same CPUs. Only the first is worth a trial."""
        budget, problem, is_stuck = self._job.limits.budget, self._scenario.problem, False
        while self._progress.trials < budget and self._twins < budget and not self._futility():
            chosen = self._chooser.choose([measurement for _, measurement in self._tried], is_stuck)
            if is_stuck and not chosen and self._chooser.settings == self._settings:
                break
            self._use(self._chooser.settings)
            assignment, settings = chosen or ((yield from self._ask()), self._settings)
            if is_stuck := not assignment:
                continue
            assert assignment
            candidate = Candidate.of(problem, assignment, settings, assignment in self._progress.wide)
            if twin := next((m for tried, m in self._tried if tried == candidate), None):
                if self._counts(twin):
                    self._searcher.tell(self._trial(replace(twin, assignment=assignment)))
            elif starved := starved_by_shield(problem, candidate):
                self._machine.log(Decision("warning", f"the shield is not tried, as under it {starved}"))
                if not self._chooser.give_up_shield():
                    self._searcher.tell(Trial(assignment, {}, starved=True))
            else:
                self._progress.trials += 1
                return candidate
            self._twins += 1
        return None

    def _futility(self) -> str | None:
        return futility(self._scenario.problem, self._baseline.tails_us(), self._causes, self._trials())

    def _ask(self) -> Steps[Assignment | None]:
        if assignment := (yield from self._measurer.wait_for(self._searcher.ask())):
            self._asked.append(assignment)
            trials = self._trials()
            is_new = all(trial.assignment != assignment for trial in trials)
            if is_new and goes_wide(self._scenario.problem, self._causes, trials):
                self._progress.wide.append(assignment)
        return assignment

    def _use(self, settings: Settings) -> None:
        """Have the searcher know only what holds under these settings."""
        if settings != self._settings:
            for assignment in (*self._asked, *(tried.assignment for tried, _ in self._tried)):
                self._searcher.discard(assignment)
            self._settings, self._asked = settings, []
            for _, measurement in self._tried:
                if self._counts(measurement):
                    self._searcher.tell(self._trial(measurement))

    def _counts(self, measurement: Measurement) -> bool:
        """What did harm is not tried again under further settings."""
        has_fewer = measurement.settings.items() < self._settings.items()
        return measurement.settings == self._settings or (has_fewer and measurement.ending is Ending.HARMFUL)

    def _candidate(self, measurement: Measurement) -> Candidate:
        assert measurement.assignment
        return Candidate.of(
            self._scenario.problem,
            measurement.assignment,
            measurement.settings,
            measurement.assignment in self._progress.wide,
        )

    def _trial(self, measurement: Measurement) -> Trial:
        return measurement.trial(self._scenario.problem, measurement.assignment in self._progress.wide)

    def _trials(self) -> list[Trial]:
        return [self._trial(measurement) for _, measurement in self._tried]

    def _tell(self, measurement: Measurement) -> None:
        candidate = self._candidate(measurement)
        self._tried = [*(old for old in self._tried if old[0] != candidate), (candidate, measurement)]
        if self._counts(measurement):
            self._searcher.tell(self._trial(measurement))

    def _number(self, candidate: Candidate) -> int:
        """A placement's place among the trials, as `explain` will show it."""
        tried = [(one.assignment, one.settings) for one in self._progress.measurements]
        return 1 + [*tried, key := (candidate.assignment, candidate.settings)].index(key)

    def _measure(self, candidate: Candidate, plan: WindowPlan) -> Steps[Measurement]:
        measurement = yield from self._measurer.trial(candidate, plan, f"trial {self._number(candidate)}")
        is_stall = measurement.harm and not measurement.harm.loss
        # Meeting a deadline under another load still counts. Missing one, or a comparison, does not.
        stands = is_stall or (plan.share == 1 and measurement.ending.holds)
        if (change := self._measurer.load_change) and not stands:
            self._progress.load_changes += 1
            raise Interrupted(change)
        self._record(measurement)
        return measurement

    def _measure_baseline(self, plan: WindowPlan) -> Steps[Measurement]:
        measurement = yield from self._measurer.baseline(plan)
        self._machine.log(Decision("baseline", str(measurement), _numbers(measurement)))
        return measurement

    def _record(self, measurement: Measurement) -> None:
        number = self._number(self._candidate(measurement))
        event = "retrial" if number <= len(self._progress.measurements) else "trial"
        self._progress.record(measurement, self._runner.now_s)
        self._tell(measurement)
        best = min([*self._progress.measurements, self._baseline], key=self._score)
        numbers = _numbers(measurement) | {
            "trial": number,
            "best": best.assignment,
            "is_best": best is measurement,
        }
        self._machine.log(Decision(event, f"{measurement}{_why_dropped(measurement)}", numbers))

    def _hold(self, candidate: Candidate, plan: WindowPlan, twice: bool = False) -> Steps[Measurement]:
        """A whole window. A narrow pass, or one after a failure, may be luck and needs a second."""
        measurement = yield from self._measure(candidate, plan)
        if measurement.ending is Ending.PASSED or (twice and measurement.ending.holds):
            measurement = yield from self._measure(candidate, plan)
        return measurement

    def _evidence(self) -> list[Measurement]:
        return [*self._progress.measurements, *self._pinned]

    def _alternatives(self) -> list[Measurement]:
        """The baseline, if it was tried under its own name, must not beat itself by luck."""
        is_there, settings = self._machine.tasks.is_in_force, self._accepted_settings
        return [m for one, m in self._tried if one.settings != settings or not is_there(one.placement)]

    def _score(self, measurement: Measurement) -> float:
        return self._objective.score(measurement.tails_us())

    def _merit(self, measurement: Measurement) -> float:
        """Short windows are ranked by a lower percentile as well, as their own rests on three samples."""
        return self._objective.score(measurement.tails_us(steadied=True))

    def _burden(self, measurement: Measurement) -> float:
        """How many times worse off than in the baseline it leaves a critical task that does not count."""
        counted, tails_us = self._objective.tasks, measurement.tails_us()
        others = (item for item in self._baseline.tails_us().items() if item[0] not in counted)
        return max((tails_us.get(name, math.inf) / max(us, 1.0) for name, us in others), default=1.0)

    def _beats(self, one: Measurement, other: Measurement) -> bool:
        return self._score(one) < _CLEAR_GAIN * self._score(other)

    def _search_record(self, result: Result) -> SearchRecord:
        before, after = result.baseline, result.in_force
        assert before and after

        def measured(latency_us: Mapping[str, float | None]) -> dict[str, float]:
            return {name: value for name, value in latency_us.items() if value is not None}

        def tail(name: str) -> Tail:
            goal, old, new = self._job.goals[name], before.tallies[name], after.tallies[name]
            histograms = old.histogram.buckets(), new.histogram.buckets()
            figures = old.max_us, new.max_us, goal.max_us, old.misses, new.misses
            return Tail(goal.deadline_us, goal.percentile, histograms[0], histograms[1], *figures)

        return SearchRecord(
            self._scenario,
            tuple(self._trial(measurement) for measurement in filter(self._counts, self._evidence())),
            assignment=after.assignment,
            met=result.outcome is not Outcome.UNMET,
            latency_us=measured(after.percentiles_us),
            baseline_us=measured(before.percentiles_us),
            tails={name: tail(name) for name in self._job.goals},
            baseline_findings=before.main_findings(),
            settings=self._settings,
            other_trials=tuple(
                OtherTrial(number, measurement.settings, self._trial(measurement))
                for number, measurement in enumerate(self._evidence(), 1)
                if not self._counts(measurement)
            ),
        )


def _as_assignment(own: Placement, problem: Problem) -> Assignment | None:
    """The tasks' own pins, if a trial of them would give the tasks just those CPUs."""
    pins, ids = (
        {name: min(cpus) for name, cpus in own.items() if len(cpus) == 1},
        {c.id for c in problem.cpus},
    )
    is_whole = all(task.width == 1 and pins.get(task.name) in ids for task in problem.tasks)
    return {task.name: pins[task.name] for task in problem.tasks} if is_whole else None


def _why_dropped(measurement: Measurement) -> str:
    found = next(iter(measurement.main_findings().values()), None)
    is_dropped = measurement.ending is Ending.DROPPED
    return f", mostly because {describe(found.causes[0])}" if found and is_dropped else ""


def _numbers(measurement: Measurement) -> dict[str, object]:
    return {
        "assignment": measurement.assignment,
        "settings": measurement.settings,
        "ending": measurement.ending,
        "latency_us": measurement.percentiles_us,
        "max_us": measurement.maxima_us,
        "samples": {name: tally.samples for name, tally in measurement.tallies.items()},
        "misses": {name: tally.misses for name, tally in measurement.tallies.items()},
    }
