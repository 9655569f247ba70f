"""Switches to the next phase's placement as that phase begins, where the one in force is known to miss."""

import math
from collections import Counter, deque
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import NamedTuple

from rtaffinity.errors import Error
from rtaffinity.model.problem import Placement
from rtaffinity.model.tally import count_above
from rtaffinity.node.memory import Held
from rtaffinity.phases.timing import CUE_MISSES, best_offset_s, reaction_s
from rtaffinity.phases.tracker import SHOWN_WITHIN_S, Outlook, Phase
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.plant import Cause, Decision, Interrupted, Steps, Tick, wait_for
from rtaffinity.tuning.window import SHORTEST_S, WARM_UP_S
from rtaffinityd.site import Site

_LOG_TICKS = 300
_BLUR_S = 0.2  # Misses this near a change may belong to either phase.
_AROUND_S = 5.0
_RATES_KEPT = 256
_EDGES_KEPT = 5
_GATE_RETRY_S = 0.5


class _Moment(NamedTuple):
    time_s: float
    misses: int
    held: Held | None
    """What was in force; None under a search's trial."""


@dataclass
class _Plan:
    """For one turn of the cycle."""

    outlook: Outlook
    origin: Held | None
    target: Held | None = None
    now_per_s: float = 0.0
    """Misses under the placement in force, in the present phase."""
    late_per_s: float = 0.0
    """The same in the next phase."""
    offset_s: float | None = None
    cues_left: int = 2
    not_before_s: float = 0.0


class Foresight:
    def __init__(self, site: Site, job: Job) -> None:
        self._site, self._job = site, job
        self._log: deque[_Moment] = deque(maxlen=_LOG_TICKS)
        self._ahead: Held | None = None
        self._rates: dict[tuple[Phase, object], float] = {}
        """Misses a second, by phase and placement."""
        self._edges_s: dict[Phase, deque[float]] = {}
        """How much later than predicted a phase ended, where misses showed it."""
        self._booked: Phase | None = None
        self._plan: _Plan | None = None
        self._gate_s = 0.0

    def add(self, tick: Tick, misses: int) -> None:
        site, track = self._site, self._site.phases.track
        self._log.append(_Moment(tick.now_s, misses, self._ahead if site.is_trying else site.held))
        if track and track.label is not self._booked:
            if self._booked:
                self._book(self._booked, track.start_s - _AROUND_S, track.start_s - _BLUR_S)
            self._book(track.label, track.start_s + _BLUR_S, tick.now_s)
            self._booked = track.label

    def is_turning(self, now_s: float) -> bool:
        """Whether the phase ends too soon for anything to be measured in it."""
        outlook = self._site.phases.outlook
        return bool(outlook and now_s + SHORTEST_S > outlook.earliest_end_s)

    def is_due(self, now_s: float) -> bool:
        phases, plan = self._site.phases, self._plan
        if plan and plan.origin is not self._site.held:
            plan = self._plan = None
        if plan and plan.target and phases.phase is plan.outlook.following:
            return plan.not_before_s <= now_s < plan.outlook.overdue_s
        if not phases.outlook or self._site.has_given_policy or not self.is_turning(now_s):
            self._plan = None
            return False
        if not plan or plan.outlook.start_s != phases.outlook.start_s:
            plan = self._plan = self._make_plan(phases.outlook)
        if not plan.target or now_s < plan.not_before_s:
            return False
        return self._is_time(plan, now_s) or self._is_cued(plan, now_s)

    def switch(self) -> Steps[bool]:
        """Whether it stays. It is a trial until the phase shows, so a pause or a crash undoes it."""
        site, plan, asked_s = self._site, self._plan, self._log[-1].time_s
        assert plan and plan.target
        target, number = plan.target, plan.outlook.following.number
        was_cued = self._is_cued(plan, asked_s)
        forbidden = yield from wait_for(site.gate())
        self._gate_s = self._log[-1].time_s - asked_s
        if forbidden:
            plan.not_before_s = self._log[-1].time_s + _GATE_RETRY_S
            return False
        plan.offset_s, plan.cues_left = None, plan.cues_left - was_cued
        first_miss_s = self._recent_misses(plan, asked_s)[0] if was_cued else None
        try:
            site.apply(target.placement)
            self._ahead = target
            doubt, last_miss_s = yield from self._await_phase(plan)
            if not doubt:
                site.hold(target, soon=False)
        except (Error, OSError, Interrupted) as error:
            doubt, plan.target = str(error), None
        finally:
            self._ahead = None
            site.revert()
        if doubt:
            plan.not_before_s = self._log[-1].time_s + WARM_UP_S
            site.note(Decision("phase", f"the switch for phase {number} is undone: {doubt}"))
            return False
        if edge_s := first_miss_s or last_miss_s:
            edges_s = self._edges_s.setdefault(plan.outlook.phase, deque(plan.outlook.errors_s, _EDGES_KEPT))
            edges_s.append(edge_s - plan.outlook.end_s)
        numbers = {"assignment": target.assignment, "phase": number}
        site.note(Decision("switch", f"phase {number} was due, and this placement held in it", numbers))
        return True

    def _await_phase(self, plan: _Plan) -> Steps[tuple[str | None, float | None]]:
        """Why the switch cannot stay, if so, and when it last missed."""
        outlook, limits, start_s = plan.outlook, self._job.limits, self._log[-1].time_s
        until_s = max(outlook.overdue_s, start_s + SHOWN_WITHIN_S)
        bearable = 2 * max(plan.late_per_s * reaction_s(plan.late_per_s), CUE_MISSES)
        bearable = min(bearable, math.inf if limits.miss_budget is None else limits.miss_budget)
        misses, last_miss_s = 0, None
        while self._site.phases.phase is not outlook.following:
            tick = yield
            if self._site.phases.phase is outlook.following:
                break
            if upsets := [upset for upset in tick.upsets if upset.cause is not Cause.TASKS]:
                raise Interrupted(upsets[0])  # Tasks may well start or end with a phase.
            if tick.now_s > until_s:
                plan.cues_left = 0
                return "it has not come", None
            if self._log[-1].misses >= CUE_MISSES:
                last_miss_s = tick.now_s - _BLUR_S / 2
            if tick.now_s > start_s + WARM_UP_S:  # Until then, samples from before the move may arrive.
                misses += self._log[-1].misses
                if misses > bearable + 2 * plan.now_per_s * (tick.now_s - start_s):
                    return f"it missed {misses} deadlines before the phase came", None
                if any(count_above(batch, limits.ceiling_us) for batch in tick.batches.values()):
                    plan.cues_left = 0
                    return "it broke the ceiling", None
        return None, last_miss_s

    def _make_plan(self, outlook: Outlook) -> _Plan:
        origin, following = self._site.held, outlook.following
        plan = _Plan(outlook, origin)
        plan.late_per_s = self._rate(following, origin, 0.0)
        if not plan.late_per_s or not (target := self._recall(following)):
            return plan
        # Also where it is the placement in force.
        if 2 * self._rate(following, target, 0.0) > plan.late_per_s:
            return plan
        plan.target, plan.now_per_s = target, self._rate(outlook.phase, origin, 0.0)
        if outlook.is_punctual:
            early_per_s = self._rate(outlook.phase, target, plan.late_per_s) - plan.now_per_s
            errors_s = self._edges_s.get(outlook.phase, outlook.errors_s)
            plan.offset_s = best_offset_s(errors_s, max(early_per_s, 0.0), plan.late_per_s)
        return plan

    def _recall(self, phase: Phase) -> Held | None:
        try:
            scenario = self._site.scenario(phase.sample)
        except (Error, OSError):  # Whoever meets this load will report it.
            return None
        known = self._site.recall(scenario)
        if not known or not known.assignment or not scenario.problem.allows(known.assignment):
            return None
        return Held.of(replace(known, scenario=scenario))

    def _is_time(self, plan: _Plan, now_s: float) -> bool:
        if plan.offset_s is None:
            return False
        half_tick_s = (now_s - self._log[-2].time_s) / 2
        return now_s + half_tick_s + self._gate_s >= plan.outlook.end_s + plan.offset_s

    def _is_cued(self, plan: _Plan, now_s: float) -> bool:
        """Whether the misses that the next phase brings have begun, at about its time."""
        if not plan.cues_left or now_s < plan.outlook.end_s - 2 * plan.outlook.spread_s:
            return False
        usual = (3 * plan.now_per_s + plan.late_per_s / 5) * reaction_s(plan.late_per_s)
        return self._recent_misses(plan, now_s)[1] >= max(CUE_MISSES, usual)

    def _recent_misses(self, plan: _Plan, now_s: float) -> tuple[float, int]:
        """When they began, and how many they are."""
        from_s = max(now_s - 2 * reaction_s(plan.late_per_s), plan.not_before_s)
        missing = [at for at in takewhile(lambda at: at.time_s > from_s, reversed(self._log)) if at.misses]
        return missing[-1].time_s - _BLUR_S / 2 if missing else now_s, sum(at.misses for at in missing)

    def _rate(self, phase: Phase, held: Held | None, default: float) -> float:
        return self._rates.get((phase, held and _key(held.placement)), default)

    def _book(self, phase: Phase, from_s: float, until_s: float) -> None:
        seconds: dict[object, float] = {}
        misses: Counter[object] = Counter()
        for before, at in pairwise(self._log):
            if at.held and at.held is before.held and from_s <= before.time_s and at.time_s <= until_s:
                key = _key(at.held.placement)
                seconds[key] = seconds.get(key, 0.0) + at.time_s - before.time_s
                misses[key] += at.misses
        for key, span_s in seconds.items():
            # A moment without misses does not clear a placement, nor do one or two condemn it.
            if misses[key] >= CUE_MISSES or span_s > SHOWN_WITHIN_S:
                self._rates.pop((phase, key), None)
                self._rates[phase, key] = misses[key] / span_s if misses[key] >= CUE_MISSES else 0.0
        while len(self._rates) > _RATES_KEPT:
            phase, _ = oldest = next(iter(self._rates))
            del self._rates[oldest]
            self._edges_s.pop(phase, None)


def _key(placement: Placement) -> object:
    return frozenset(placement.items())
