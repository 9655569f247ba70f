"""Decides when the placement may and must change. Like the trial loop, it has no clock and does no I/O.

At rest it only watches. When a need arises it asks the gate, reads the load, and hands it to `Remedies`.
"""

from rtaffinity.config.values import Mode
from rtaffinity.errors import Error
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.plant import Cause, Decision, Interrupted, Steps, Tick, Upset
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.rig import Rig
from rtaffinity.tuning.window import Plan
from rtaffinityd.activity import Activity, State
from rtaffinityd.backoff import AFTER_FAULT_S
from rtaffinityd.foresight import Foresight
from rtaffinityd.misses import Misses
from rtaffinityd.need import Need
from rtaffinityd.remedies import Remedies
from rtaffinityd.rounds import Rounds
from rtaffinityd.site import Site
from rtaffinityd.vigil import Vigil


class Supervisor:
    def __init__(self, site: Site, job: Job, mode: Mode, now_s: float) -> None:
        self._site, self._job, self._mode = site, job, mode
        self._foresight, self._rounds = Foresight(site, job), Rounds(site, job)
        self.vigil = Vigil(job, now_s)
        self._activity, self._misses = Activity(now_s), Misses(site, job, mode, self.vigil)
        self._remedies = Remedies(site, job, mode, self.vigil, self._activity, self._rounds, self._misses)
        self.trials = 0
        """Since the start, as of the last tick."""
        self._request: Need | None = None
        self._is_serving_request = False
        self._moves = site.moves
        self._must_review, self._is_suspect = True, False
        self._start()

    @property
    def progress(self) -> Progress:
        return self._remedies.progress

    @property
    def state(self) -> tuple[State, str]:
        """And why."""
        site = self._site
        if self._mode is Mode.OBSERVE:
            return State.OBSERVING, "mode observe moves nothing"
        if site.pause:
            return State.PAUSED, site.pause
        if site.rival:
            remedy = "stop them, then run `rtaffinity resume`"
            return State.CONTESTED, f"someone else changed {site.rival}; {remedy}"
        if self._activity.current:
            return self._activity.current
        for phase, round_ in self._rounds.waiting.items():
            reason = f"{round_.need.reason}; the search goes on when phase {phase.number} returns"
            return State.SEARCHING, reason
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
        self._request = Need(reason, is_asked=True, improve=improve)
        self._activity.stop_waiting()

    def interrupt(self) -> None:
        """Undo the trial in force and start afresh, as after a pause or its end."""
        try:
            self.close()
        finally:
            self._request, self._activity.current, self._must_review = None, None, True
            self._activity.stop_waiting()
            self._start()

    def close(self) -> None:
        self._rounds.close()
        self._steps.close()

    def _start(self) -> None:
        self._steps = self._run()
        next(self._steps)

    def _heed(self, upset: Upset) -> None:
        self._site.note(Decision(upset.cause, upset.text))
        self._activity.stop_waiting()
        self._must_review = True
        self._is_suspect = upset.cause is Cause.LOAD and self.vigil.is_suspect() and not self.progress.window
        self._remedies.heed(upset)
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
                if not (yield from self._remedies.is_allowed(need)):
                    continue
                if (round_ := self._rounds.due()) and round_.need is need:
                    yield from self._remedies.search(need, scenario := round_.scenario, round_)
                    continue
                self._activity.current = State.CHECKING, need.reason
                rig = Rig(self._site, self._job.among(self._site.present()), Progress())
                sample = yield from rig.look()
                self._must_review, self._is_suspect, self._activity.current = False, False, None
                if self._site.has_given_policy:
                    if not (yield from self._remedies.enforce(self._site.prescribe(sample), need)):
                        self._must_review = True
                else:
                    scenario = self._site.scenario(sample)
                    yield from self._remedies.serve(need, scenario, rig)
            except Interrupted as interruption:
                if self._remedies.recover(need, interruption.upset, scenario) and need.is_asked:
                    self._request = self._request or need
            except (Error, OSError) as error:
                self._remedies.fail("error", str(error), scenario, AFTER_FAULT_S)

    def _rest(self) -> None:
        is_forbidden = self._activity.is_forbidden
        self.vigil.has_voided_tests &= is_forbidden
        if any(not self.vigil.tasks[name].samples for name in self._job.tested) and not is_forbidden:
            self._site.start_window(Plan(self._job.limits.window_s).test_s)
        self._site.rest()

    def _await_need(self) -> Steps[Need]:
        site = self._site
        while True:
            tick = yield
            if self.vigil.has_voided_tests:
                self._rest()
            if self._mode is Mode.OBSERVE:
                continue
            if tick.sample and site.held and site.held.unverified:
                yield from self._misses.verify(site.held, site.held.unverified)
            if site.pause or site.rival:
                if site.pause and self.vigil.alarm():
                    self._misses.remember()
                if request := self._request:
                    self._request = None
                    site.note(Decision("forbidden", f"{request.reason}, but {self.state[1]}"))
            elif self._foresight.is_due(tick.now_s):
                if (yield from self._foresight.switch()):
                    self.vigil.restart()  # What it missed before its phase came does not count against it.
                    self._activity.stop_waiting()
            elif self._foresight.is_turning(tick.now_s):
                continue
            elif self._request or tick.now_s >= self._activity.not_before_s:
                if need := self._need():
                    return need
                self._activity.current = None

    def _need(self) -> Need | None:
        site, request, self._request = self._site, self._request, None
        if request:
            return request
        if round_ := self._rounds.due():
            return round_.need
        present = site.present()
        may_differ = site.has_given_policy or not site.held
        if self._mode is Mode.ENFORCE and self._must_review and present and may_differ:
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
