"""Switches to the next phase's placement as that phase begins, where the one in force is known to miss."""

import math
from collections import deque
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from rtaffinity.errors import Error
from rtaffinity.model.tally import count_above
from rtaffinity.node.memory import Held
from rtaffinity.phases.timing import CUE_MISSES, TICK_S, best_offset_s, reaction_s
from rtaffinity.phases.tracker import SHOWN_WITHIN_S, Outlook, Phase
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.plant import Cause, Decision, Interrupted, Steps, Tick, wait_for
from rtaffinity.tuning.window import SHORTEST_S, WARM_UP_S
from rtaffinityd.ledger import Entry, Ledger
from rtaffinityd.site import Site

_EDGES_KEPT = 5
_GATE_RETRY_S = 0.5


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
        self._ledger = Ledger()
        self._ahead: Held | None = None
        self._edges_s: WeakKeyDictionary[Phase, deque[float]] = WeakKeyDictionary()
        """How much later than predicted a phase ended, where misses showed it."""
        self._plan: _Plan | None = None
        self._gate_s = 0.0

    def add(self, tick: Tick, misses: int) -> None:
        site = self._site
        in_force = self._ahead if site.is_trying else site.held
        self._ledger.add(Entry(tick.now_s, misses, in_force), site.phases.track)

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
        site, plan, asked_s = self._site, self._plan, self._latest.time_s
        assert plan and plan.target
        target, number = plan.target, plan.outlook.following.number
        was_cued = self._is_cued(plan, asked_s)
        first_miss_s = self._recent_misses(plan, asked_s)[-1].time_s - TICK_S if was_cued else None
        forbidden = yield from wait_for(site.gate())
        self._gate_s = self._latest.time_s - asked_s
        if forbidden:
            plan.not_before_s = self._latest.time_s + _GATE_RETRY_S
            return False
        plan.offset_s, plan.cues_left = None, plan.cues_left - was_cued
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
            plan.not_before_s = self._latest.time_s + WARM_UP_S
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
        outlook, limits, start_s = plan.outlook, self._job.limits, self._latest.time_s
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
            if self._latest.misses >= CUE_MISSES:
                last_miss_s = tick.now_s - TICK_S
            if tick.now_s > start_s + WARM_UP_S:  # Until then, samples from before the move may arrive.
                misses += self._latest.misses
                if misses > bearable + 2 * plan.now_per_s * (tick.now_s - start_s):
                    return f"it missed {misses} deadlines before the phase came", None
                if any(count_above(batch, limits.ceiling_us) for batch in tick.batches.values()):
                    plan.cues_left = 0
                    return "it broke the ceiling", None
        return None, last_miss_s

    def _make_plan(self, outlook: Outlook) -> _Plan:
        origin, following = self._site.held, outlook.following
        plan = _Plan(outlook, origin)
        plan.late_per_s = self._ledger.misses_per_s(following, origin)
        if not plan.late_per_s or not (target := self._recall(following)):
            return plan
        # Also where it is the placement in force.
        if 2 * self._ledger.misses_per_s(following, target) > plan.late_per_s:
            return plan
        plan.target, plan.now_per_s = target, self._ledger.misses_per_s(outlook.phase, origin)
        if outlook.is_punctual:
            early_per_s = self._ledger.misses_per_s(outlook.phase, target, plan.late_per_s) - plan.now_per_s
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
        half_tick_s = (now_s - self._ledger.entries[-2].time_s) / 2
        return now_s + half_tick_s + self._gate_s >= plan.outlook.end_s + plan.offset_s

    def _is_cued(self, plan: _Plan, now_s: float) -> bool:
        """Whether the misses that the next phase brings have begun, at about its time."""
        if not plan.cues_left or now_s < plan.outlook.end_s - 2 * plan.outlook.spread_s:
            return False
        usual = (3 * plan.now_per_s + plan.late_per_s / 5) * reaction_s(plan.late_per_s)
        return sum(entry.misses for entry in self._recent_misses(plan, now_s)) >= max(CUE_MISSES, usual)

    def _recent_misses(self, plan: _Plan, now_s: float) -> list[Entry]:
        return self._ledger.missed_since(max(now_s - 2 * reaction_s(plan.late_per_s), plan.not_before_s))

    @property
    def _latest(self) -> Entry:
        return self._ledger.entries[-1]
