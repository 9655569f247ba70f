"""Decides when the placement may and must change. Like the trial loop, it has no clock and does no I/O.

At rest it only watches. When a need arises it asks the gate, reads the load, tries what is known
for that load, and searches only if that fails and the mode and the back-off allow it.
"""

from dataclasses import replace
from enum import StrEnum

from rtaffinity.config.units import format_duration
from rtaffinity.config.values import Mode
from rtaffinity.errors import Error
from rtaffinity.model.experience import Experience, Scenario
from rtaffinity.model.load import SAME_LOAD, distance
from rtaffinity.node.memory import Held, Miss
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.loop import search
from rtaffinity.tuning.plant import Cause, Decision, Interrupted, Steps, Tick, Upset, wait_for
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.result import Outcome, Result
from rtaffinity.tuning.rig import Rig
from rtaffinity.tuning.window import Plan
from rtaffinityd.backoff import AFTER_FAULT_S, AFTER_UNMET_S, Backoff
from rtaffinityd.foresight import Foresight
from rtaffinityd.need import Need
from rtaffinityd.rounds import Round, Rounds
from rtaffinityd.site import Site
from rtaffinityd.vigil import Vigil

GATE_RETRY_S = 2.0
PROGRESS_LASTS_S = 3600.0
UPSETS_IN_A_ROW = 8


class State(StrEnum):
    OBSERVING = "observing"
    WAITING = "waiting"
    """No critical task runs."""
    HOLDING = "holding"
    CHECKING = "checking"
    SEARCHING = "searching"
    FORBIDDEN = "forbidden"
    BACKOFF = "backoff"
    CONTESTED = "contested"
    PAUSED = "paused"


class Supervisor:
    def __init__(self, site: Site, job: Job, mode: Mode, now_s: float) -> None:
        self._site, self._job, self._mode = site, job, mode
        self._foresight, self._rounds = Foresight(site, job), Rounds(site, job)
        self.vigil = Vigil(job, now_s)
        self.progress = Progress()
        self.trials = 0
        """Since the start, as of the last tick."""
        self._activity: tuple[State, str] | None = None
        self._request: Need | None = None
        self._is_serving_request = False
        self._backoff = Backoff()
        self._not_before_s = self._progress_s = self._gate_open_s = self._gate_due_s = now_s
        self._moves, self._upsets = site.moves, 0
        self._must_review, self._is_suspect = True, False
        self._recalled: list[Experience] = []
        if site.held and not site.held.met:
            self._wait(State.BACKOFF, "no placement met the deadlines before the restart", AFTER_UNMET_S)
        self._start()

    @property
    def state(self) -> tuple[State, str]:
        """And why."""
        site = self._site
        if self._mode is Mode.OBSERVE:
            return State.OBSERVING, "mode observe moves nothing"
        if site.pause:
            return State.PAUSED, site.pause
        if site.rival:
            return (
                State.CONTESTED,
                f"someone else changed {site.rival}; stop them, then run `rtaffinity resume`",
            )
        if self._activity:
            return self._activity
        for phase, round_ in self._rounds.waiting.items():
            return (
                State.SEARCHING,
                f"{round_.need.reason}; the search goes on when phase {phase.number} returns",
            )
        if not self._job.among(site.present()).goals:
            return State.WAITING, "no critical task is running"
        return State.HOLDING, site.flaw or ("a placement is held" if site.held else "nothing needs to move")

    @property
    def is_retuning(self) -> bool:
        """Whether an operator's request is waiting or being served."""
        is_waiting = any(round_.need.is_asked for round_ in self._rounds.waiting.values())
        return bool(self._request) or self._is_serving_request or is_waiting

    def step(self, tick: Tick) -> None:
        self._foresight.add(tick, self.vigil.add(tick.batches, tick.now_s))
        self._request = self._rounds.heed(tick) or self._request
        for upset in tick.upsets:
            self._heed(upset)
        progress, before = self.progress, self.progress.trials
        self._steps.send(tick)
        self.trials += progress.trials - before
        if self._moves != self._site.moves:
            self._moves = self._site.moves
            self.vigil.restart()

    def retune(self, improve: bool) -> None:
        reason = "an operator asked for " + ("a lower tail" if improve else "a check")
        self._request, self._not_before_s = Need(reason, is_asked=True, improve=improve), 0.0

    def interrupt(self) -> None:
        """Undo the trial in force and start afresh, as after a pause or its end."""
        try:
            self.close()
        finally:
            self._request, self._activity, self._not_before_s, self._must_review = None, None, 0.0, True
            self._start()

    def close(self) -> None:
        self._rounds.close()
        self._steps.close()

    def _start(self) -> None:
        self._steps = self._run()
        next(self._steps)

    def _heed(self, upset: Upset) -> None:
        self._site.note(Decision(upset.cause, upset.text))
        self._not_before_s, self._must_review, self._recalled = 0.0, True, []
        self._is_suspect = upset.cause is Cause.LOAD and self.vigil.is_suspect() and not self.progress.window
        if upset.cause is Cause.LOAD:
            self._backoff.excuse(self.vigil.now_s - self._site.phases.detector.age_s - 1)
        if self._site.phases.outlook:  # Each phase can now be searched alone, so no window need span them.
            self.progress.load_upsets = 0
        # A trial's own window judges it, and may well outlast a change that the trial caused.
        if not self.progress.trying:
            self.vigil.restart(tests_too=upset.cause is not Cause.LOAD)

    def _run(self) -> Steps[None]:
        while True:
            self._is_serving_request = False
            self._rest()
            need = yield from self._await_need()
            scenario, self._is_serving_request = None, need.is_asked
            try:
                if not (yield from self._is_allowed(need)):
                    continue
                if (round_ := self._rounds.due()) and round_.need is need:
                    yield from self._search(need, scenario := round_.scenario, round_)
                    continue
                self._activity = State.CHECKING, need.reason
                rig = Rig(self._site, self._job.among(self._site.present()), Progress())
                sample = yield from rig.look()
                self._must_review, self._is_suspect, self._activity = False, False, None
                if self._site.has_given_policy:
                    yield from self._enforce(self._site.prescribe(sample), need)
                else:
                    scenario = self._site.scenario(sample)
                    yield from self._serve(need, scenario, rig)
            except Interrupted as interruption:
                self._resume_later(need, interruption.upset, scenario)
            except (Error, OSError) as error:
                self._fail("error", str(error), scenario, AFTER_FAULT_S)

    def _rest(self) -> None:
        self.vigil.has_voided_tests &= self._is_forbidden
        if any(not self.vigil.tasks[name].samples for name in self._job.tested) and not self._is_forbidden:
            self._site.start_window(Plan(self._job.limits.window_s).test_s)
        self._site.rest()

    @property
    def _is_forbidden(self) -> bool:
        return bool(self._activity and self._activity[0] is State.FORBIDDEN)

    def _await_need(self) -> Steps[Need]:
        site = self._site
        while True:
            tick = yield
            if self.vigil.has_voided_tests:
                self._rest()
            if self._mode is Mode.OBSERVE:
                continue
            if tick.sample and site.held and site.held.unverified:
                yield from self._verify(site.held, site.held.unverified)
            if site.pause or site.rival:
                if site.pause and self.vigil.alarm():
                    self._remember_miss()
                if request := self._request:
                    self._request = None
                    site.note(Decision("forbidden", f"{request.reason}, but {self.state[1]}"))
            elif self._foresight.is_due(tick.now_s):
                if (yield from self._foresight.switch()):
                    self.vigil.restart()  # What it missed before its phase came does not count against it.
                    self._not_before_s = 0.0
            elif self._foresight.is_turning(tick.now_s):
                continue
            elif self._request or tick.now_s >= self._not_before_s:
                if need := self._need():
                    return need
                self._activity = None

    def _need(self) -> Need | None:
        site, request, self._request = self._site, self._request, None
        if request:
            return request
        if round_ := self._rounds.due():
            return round_.need
        present = site.present()
        if (
            self._mode is Mode.ENFORCE
            and self._must_review
            and present
            and (site.has_given_policy or not site.held)
        ):
            return Need("mode enforce holds a policy", may_search=False)
        can_measure = bool(self._job.among(present).goals)
        if site.flaw and (can_measure or site.has_given_policy):
            return Need(site.flaw, must_move=True)
        if alarm := self.vigil.alarm():
            return Need(alarm, is_miss=True)
        if self._is_suspect:
            self._is_suspect = False
            return Need("the load changed and deadlines are being missed", may_search=False)
        if site.miss and self._mode is Mode.TUNE and can_measure:
            return Need("deadlines were missed while trials were forbidden", improve=True)
        return None

    def _is_allowed(self, need: Need) -> Steps[bool]:
        if forbidden := (yield from wait_for(self._site.gate())):
            self._forbid(need, forbidden)
        return not forbidden

    def _forbid(self, need: Need, why: str) -> None:
        self._rounds.give_up()
        if need.is_miss:
            self._remember_miss()
        if need.is_asked or not self._is_forbidden:
            self._site.note(Decision("forbidden", f"{need.reason}, but {why}"))
        self._wait(State.FORBIDDEN, f"{need.reason}, but {why}", GATE_RETRY_S)

    def _remember_miss(self) -> None:
        site = self._site
        if self._mode is Mode.TUNE and not (site.miss and distance(site.miss.load, site.level) <= SAME_LOAD):
            site.remember(Miss(site.level))

    def _enforce(self, prescribed: Held, need: Need) -> Steps[None]:
        held = self._site.held
        if not held or (held.placement, held.source) != (prescribed.placement, prescribed.source):
            if (yield from self._is_allowed(need)):
                self._site.hold(prescribed)
                self._site.note(Decision("enforce", need.reason, {"assignment": prescribed.assignment}))
            else:
                self._must_review = True
        elif need.may_search:
            self._fail("unmet", f"{need.reason}, under the given policy", None, AFTER_UNMET_S)

    def _serve(self, need: Need, scenario: Scenario, rig: Rig) -> Steps[None]:
        if not need.is_asked and not need.improve and (yield from self._switch(need, scenario, rig)):
            return
        if not need.may_search:
            return None
        if self._mode is not Mode.TUNE:
            return self._fail(
                "unmet", f"{need.reason}, and mode enforce tries nothing", scenario, AFTER_UNMET_S
            )
        cooling_s = self._backoff.until_s(scenario) - self.vigil.now_s
        if cooling_s > 0 and not need.is_asked and not self._rounds.deserves_another_try():
            return self._wait(State.BACKOFF, f"{need.reason}, but a search failed under this load", cooling_s)
        if self.vigil.now_s - self._progress_s > PROGRESS_LASTS_S:
            self.progress = Progress()
            self._rounds.forget()
        self._site.note(Decision("search", need.reason, {"load": scenario.load}))
        return (yield from self._search(need, scenario, self._rounds.open(need, scenario, self.vigil.now_s)))

    def _search(self, need: Need, scenario: Scenario, round_: Round | None) -> Steps[None]:
        """With a round, only for as long as the phase lasts."""
        self._activity = State.SEARCHING, need.reason
        self.progress = progress = round_.progress if round_ else self.progress
        try:
            result = yield from (
                self._rounds.play(round_)
                if round_
                else search(self._site, self._job, progress, need.improve, need.must_move)
            )
        finally:
            self._progress_s, self._activity = self.vigil.now_s, None
            self.progress = Progress() if round_ else progress
        if result and result.upset and result.upset.cause is not Cause.BUDGET:
            raise Interrupted(result.upset)
        if result:
            self.progress = progress
            self._settle(need, scenario, result)

    def _switch(self, need: Need, scenario: Scenario, rig: Rig) -> Steps[bool]:
        """Go to what met the deadlines under this load before. It needs only a glance to be kept."""
        site, known = self._site, self._site.recall(scenario)
        if not known or not known.assignment or known in self._recalled:
            return False
        self._recalled.append(known)
        held = Held.of(replace(known, scenario=scenario))
        if not scenario.problem.allows(known.assignment) or (
            site.held and site.held.placement == held.placement
        ):
            return False
        self._activity = State.CHECKING, f"{need.reason}; trying what held under this load before"
        try:
            if doubt := (yield from rig.glance(scenario.problem, known.assignment)):
                site.note(Decision("recall", f"what held under this load before does not now: {doubt}"))
                return False
            site.hold(held, soon=not site.held)
        except Interrupted:
            self._recalled = [other for other in self._recalled if other is not known]
            raise
        finally:
            self._activity = None
            site.revert()
        if site.miss and distance(site.miss.load, scenario.load) <= SAME_LOAD:
            site.remember(None)
        reason = f"{need.reason}; this placement held under this load before"
        site.note(Decision("switch", reason, {"assignment": held.assignment, "load": scenario.load}))
        return True

    def _settle(self, need: Need, scenario: Scenario, result: Result) -> None:
        site, miss, trials = self._site, self._site.miss, self.progress.trials
        self.progress, self._upsets = Progress(), 0
        had_missed = bool(result.baseline and not result.baseline.ending.holds)
        if miss and result.outcome is not Outcome.UNKNOWN and (need.improve or had_missed):
            site.remember(None)
            looks_the_same = distance(miss.load, scenario.load) <= SAME_LOAD
            if result.winner and site.held and not (looks_the_same and had_missed):
                site.hold(replace(site.held, unverified=replace(miss, is_hidden=looks_the_same)))
        numbers = {
            "outcome": result.outcome,
            "trials": trials,
            "assignment": site.held and site.held.assignment,
            "baseline_us": result.baseline and result.baseline.percentiles_us,
            "latency_us": result.in_force and result.in_force.percentiles_us,
        }
        if result.outcome in (Outcome.MET, Outcome.BEST):
            self._backoff.succeed(scenario)
            site.note(Decision("result", result.reason, numbers))
            if not result.winner:
                self.vigil.restart(tests_too=False)
        else:
            first_delay_s = AFTER_UNMET_S if result.outcome is Outcome.UNMET else AFTER_FAULT_S
            self._fail("result", result.reason, scenario, first_delay_s, numbers)

    def _resume_later(self, need: Need, upset: Upset, scenario: Scenario | None) -> None:
        self._activity = None
        self._upsets += 1
        if upset.cause is Cause.GATE:
            self._forbid(need, upset.text)
        elif upset.cause is Cause.RIVAL:
            self._fail("result", upset.text, scenario, AFTER_UNMET_S, {"outcome": Outcome.UNKNOWN})
        elif self._upsets >= UPSETS_IN_A_ROW:
            self._upsets = 0
            self._fail("error", f"no measurement could be finished: {upset.text}", scenario, AFTER_UNMET_S)
        else:
            self._site.note(Decision("discard", upset.text))
            self._request = self._request or (need if need.is_asked else None)

    def _verify(self, held: Held, miss: Miss) -> Steps[None]:
        """A policy found under another load counts only once it has held under the one that missed."""
        if distance(miss.load, self._site.level) > SAME_LOAD:
            return
        if miss.is_hidden:
            if self.vigil.now_s < self._gate_due_s:
                return
            self._gate_due_s = self.vigil.now_s + GATE_RETRY_S
            if not (yield from wait_for(self._site.gate())):
                self._gate_open_s = self.vigil.now_s
            if self.vigil.now_s - self._gate_open_s < Plan(self._job.limits.window_s).test_s:
                return
        if self.vigil.has_held(self._site.present()):
            self._site.hold(replace(held, unverified=None))
            self._site.note(Decision("verified", "the policy has held under the load that missed"))

    def _fail(
        self,
        event: str,
        reason: str,
        scenario: Scenario | None,
        first_delay_s: float,
        numbers: dict[str, object] | None = None,
    ) -> None:
        delay_s = self._backoff.fail(scenario, first_delay_s, self.vigil.now_s)
        reason = (
            f"{reason}; the next attempt is in {format_duration(delay_s * 1e6)}, or when the load changes"
        )
        self._site.note(Decision(event, reason, {**(numbers or {}), "backoff_s": delay_s}))
        self._wait(State.BACKOFF, reason, delay_s)

    def _wait(self, state: State, reason: str, seconds: float) -> None:
        self._activity, self._not_before_s = (state, reason), self.vigil.now_s + seconds
