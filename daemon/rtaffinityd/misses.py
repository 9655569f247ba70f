"""A miss that came while trials were forbidden: remembered, made up for later, and the cure verified."""

from dataclasses import replace

from rtaffinity.config.values import Mode
from rtaffinity.model.experience import Scenario
from rtaffinity.model.load import SAME_LOAD, Load, distance
from rtaffinity.node.memory import Held, Miss
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.plant import Decision, Steps, wait_for
from rtaffinity.tuning.result import Outcome, Result
from rtaffinity.tuning.window import Plan
from rtaffinityd.activity import GATE_RETRY_S
from rtaffinityd.need import Need
from rtaffinityd.site import Site
from rtaffinityd.vigil import Vigil


class Misses:
    def __init__(self, site: Site, job: Job, mode: Mode, vigil: Vigil) -> None:
        self._site, self._job, self._mode, self._vigil = site, job, mode, vigil
        self._gate_open_s = self._gate_due_s = vigil.now_s

    def remember(self) -> None:
        if self._mode is Mode.TUNE and not self._was_under(self._site.level):
            self._site.remember(Miss(self._site.level))

    def forget_under(self, load: Load) -> None:
        if self._was_under(load):
            self._site.remember(None)

    def settle(self, need: Need, scenario: Scenario, result: Result) -> None:
        """A search has ended. If it did not meet the miss itself, its winner has yet to be verified."""
        site, miss = self._site, self._site.miss
        had_missed = bool(result.baseline and not result.baseline.ending.holds)
        if miss and result.outcome is not Outcome.UNKNOWN and (need.improve or had_missed):
            site.remember(None)
            looks_the_same = distance(miss.load, scenario.load) <= SAME_LOAD
            if result.winner and site.held and not (looks_the_same and had_missed):
                site.hold(replace(site.held, unverified=replace(miss, is_hidden=looks_the_same)))

    def verify(self, held: Held, miss: Miss) -> Steps[None]:
        """A policy found under another load counts only once it has held under the one that missed."""
        if distance(miss.load, self._site.level) > SAME_LOAD:
            return
        if miss.is_hidden:
            if self._vigil.now_s < self._gate_due_s:
                return
            self._gate_due_s = self._vigil.now_s + GATE_RETRY_S
            if not (yield from wait_for(self._site.gate())):
                self._gate_open_s = self._vigil.now_s
            if self._vigil.now_s - self._gate_open_s < Plan(self._job.limits.window_s).test_s:
                return
        if self._vigil.has_held(self._site.present()):
            self._site.hold(replace(held, unverified=None))
            self._site.note(Decision("verified", "the policy has held under the load that missed"))

    def _was_under(self, load: Load) -> bool:
        return bool(self._site.miss and distance(self._site.miss.load, load) <= SAME_LOAD)
