"""Serves a need: holds the given policy, or tries what is known for the load, or searches.

A search comes last, and only if the mode and the back-off allow it.
"""

from dataclasses import replace

from rtaffinity.config.units import format_duration
from rtaffinity.config.values import Mode
from rtaffinity.model.experience import Experience, Scenario
from rtaffinity.node.memory import Held
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.loop import search
from rtaffinity.tuning.plant import Cause, Decision, Interrupted, Steps, Upset, wait_for
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.result import Outcome, Result
from rtaffinity.tuning.rig import Rig
from rtaffinityd.activity import GATE_RETRY_S, Activity, State
from rtaffinityd.backoff import AFTER_FAULT_S, AFTER_UNMET_S, Backoff
from rtaffinityd.misses import Misses
from rtaffinityd.need import Need
from rtaffinityd.rounds import Round, Rounds
from rtaffinityd.site import Site
from rtaffinityd.vigil import Vigil

PROGRESS_LASTS_S = 3600.0
UPSETS_IN_A_ROW = 8


class Remedies:
    def __init__(
        self,
        site: Site,
        job: Job,
        mode: Mode,
        vigil: Vigil,
        activity: Activity,
        rounds: Rounds,
        misses: Misses,
    ) -> None:
        self._site, self._job, self._mode, self._vigil = site, job, mode, vigil
        self._activity, self._rounds, self._misses = activity, rounds, misses
        self.progress, self._progress_s = Progress(), vigil.now_s
        self._backoff = Backoff()
        self._recalled: list[Experience] = []
        self._upsets = 0
        if site.held and not site.held.met:
            self._wait(State.BACKOFF, "no placement met the deadlines before the restart", AFTER_UNMET_S)

    def heed(self, upset: Upset) -> None:
        """Things have changed, so what failed before may work now."""
        self._recalled = []
        if upset.cause is Cause.LOAD:
            self._backoff.excuse(self._vigil.now_s - self._site.phases.detector.age_s - 1)
        if self._site.phases.outlook:  # Each phase can now be searched alone, so no window need span them.
            self.progress.load_upsets = 0

    def is_allowed(self, need: Need) -> Steps[bool]:
        if forbidden := (yield from wait_for(self._site.gate())):
            self._forbid(need, forbidden)
        return not forbidden

    def enforce(self, prescribed: Held, need: Need) -> Steps[bool]:
        """False if the gate was shut, so that it is still to do."""
        held = self._site.held
        if not held or (held.placement, held.source) != (prescribed.placement, prescribed.source):
            if not (yield from self.is_allowed(need)):
                return False
            self._site.hold(prescribed)
            self._site.note(Decision("enforce", need.reason, {"assignment": prescribed.assignment}))
        elif need.may_search:
            self.fail("unmet", f"{need.reason}, under the given policy", None, AFTER_UNMET_S)
        return True

    def serve(self, need: Need, scenario: Scenario, rig: Rig) -> Steps[None]:
        if not need.is_asked and not need.improve and (yield from self._switch(need, scenario, rig)):
            return
        if not need.may_search:
            return
        now_s = self._vigil.now_s
        cooling_s = self._backoff.until_s(scenario) - now_s
        if self._mode is not Mode.TUNE:
            self.fail("unmet", f"{need.reason}, and mode enforce tries nothing", scenario, AFTER_UNMET_S)
        elif cooling_s > 0 and not need.is_asked and not self._rounds.deserves_another_try():
            self._wait(State.BACKOFF, f"{need.reason}, but a search failed under this load", cooling_s)
        else:
            if now_s - self._progress_s > PROGRESS_LASTS_S:
                self.progress = Progress()
                self._rounds.forget()
            self._site.note(Decision("search", need.reason, {"load": scenario.load}))
            yield from self.search(need, scenario, self._rounds.open(need, scenario, now_s))

    def search(self, need: Need, scenario: Scenario, round_: Round | None) -> Steps[None]:
        """With a round, only for as long as the phase lasts."""
        self._activity.current = State.SEARCHING, need.reason
        self.progress = progress = round_.progress if round_ else self.progress
        try:
            if round_:
                result = yield from self._rounds.play(round_)
            else:
                result = yield from search(self._site, self._job, progress, need.improve, need.must_move)
        finally:
            self._progress_s, self._activity.current = self._vigil.now_s, None
            self.progress = Progress() if round_ else progress
        if result and result.upset and result.upset.cause is not Cause.BUDGET:
            raise Interrupted(result.upset)
        if result:
            self.progress = progress
            self._settle(need, scenario, result)

    def recover(self, need: Need, upset: Upset, scenario: Scenario | None) -> bool:
        """After an upset broke off a measurement. Whether the need may be taken up again at once."""
        self._activity.current = None
        self._upsets += 1
        if upset.cause is Cause.GATE:
            self._forbid(need, upset.text)
        elif upset.cause is Cause.RIVAL:
            self.fail("result", upset.text, scenario, AFTER_UNMET_S, {"outcome": Outcome.UNKNOWN})
        elif self._upsets >= UPSETS_IN_A_ROW:
            self._upsets = 0
            self.fail("error", f"no measurement could be finished: {upset.text}", scenario, AFTER_UNMET_S)
        else:
            self._site.note(Decision("discard", upset.text))
            return True
        return False

    def fail(
        self,
        event: str,
        reason: str,
        scenario: Scenario | None,
        first_delay_s: float,
        numbers: dict[str, object] | None = None,
    ) -> None:
        delay_s = self._backoff.fail(scenario, first_delay_s, self._vigil.now_s)
        reason += f"; the next attempt is in {format_duration(delay_s * 1e6)}, or when the load changes"
        self._site.note(Decision(event, reason, {**(numbers or {}), "backoff_s": delay_s}))
        self._wait(State.BACKOFF, reason, delay_s)

    def _forbid(self, need: Need, why: str) -> None:
        self._rounds.give_up()
        if need.is_miss:
            self._misses.remember()
        if need.is_asked or not self._activity.is_forbidden:
            self._site.note(Decision("forbidden", f"{need.reason}, but {why}"))
        self._wait(State.FORBIDDEN, f"{need.reason}, but {why}", GATE_RETRY_S)

    def _switch(self, need: Need, scenario: Scenario, rig: Rig) -> Steps[bool]:
        """Go to what met the deadlines under this load before. It needs only a glance to be kept."""
        site, known = self._site, self._site.recall(scenario)
        if not known or not known.assignment or known in self._recalled:
            return False
        self._recalled.append(known)
        held = Held.of(replace(known, scenario=scenario))
        is_in_force = site.held and site.held.placement == held.placement
        if is_in_force or not scenario.problem.allows(known.assignment):
            return False
        what = "placement" if known.solves(scenario) else "rule"  # Else the interrupts have moved since.
        self._activity.current = State.CHECKING, f"{need.reason}; trying what held under this load before"
        try:
            if doubt := (yield from rig.glance(scenario.problem, known.assignment)):
                site.note(Decision("recall", f"what held under this load before does not now: {doubt}"))
                return False
            site.hold(held, soon=not site.held)
        except Interrupted:
            self._recalled = [other for other in self._recalled if other is not known]
            raise
        finally:
            self._activity.current = None
            site.revert()
        self._misses.forget_under(scenario.load)
        reason = f"{need.reason}; this {what} held under this load before"
        site.note(Decision("switch", reason, {"assignment": held.assignment, "load": scenario.load}))
        return True

    def _settle(self, need: Need, scenario: Scenario, result: Result) -> None:
        site, trials = self._site, self.progress.trials
        self.progress, self._upsets = Progress(), 0
        self._misses.settle(need, scenario, result)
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
                self._vigil.restart(tests_too=False)
        else:
            first_delay_s = AFTER_UNMET_S if result.outcome is Outcome.UNMET else AFTER_FAULT_S
            self.fail("result", result.reason, scenario, first_delay_s, numbers)

    def _wait(self, state: State, reason: str, seconds: float) -> None:
        self._activity.wait(state, reason, self._vigil.now_s + seconds)
