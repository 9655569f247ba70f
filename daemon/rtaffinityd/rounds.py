"""Carries a search across the repeats of one phase.

The search is given only that phase's ticks, on a clock that stands still in between. So it sees one steady
load, and a window of any length adds up over as many repeats as it takes. Its trial is undone before each
repeat ends, and put back in the next.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import cast
from weakref import WeakSet

from rtaffinity.model.experience import Scenario
from rtaffinity.model.problem import Placement
from rtaffinity.phases.tracker import Phase
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.loop import search
from rtaffinity.tuning.plant import Cause, Decision, Interrupted, Plant, Steps, Tick, Upset, wait_for
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.result import Result
from rtaffinity.tuning.window import SHORTEST_S, WARM_UP_S
from rtaffinityd.need import Need
from rtaffinityd.site import Site

MOST_WAITING = 3  # Each has a child process.
LONGEST_WAIT_S = 600.0  # Then only its finished trials are kept.
_UNSURE_TICKS = 200


class _Stage:
    """The site as one search sees it. Its trial is in force only while the search has its turn."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.trial: Placement | None = None
        self.last_gate: Future[str | None] | None = None
        self.has_turn = self.has_time = self.is_deferred = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._site, name)

    def gate(self) -> Future[str | None]:
        self.last_gate = self._site.gate()
        return self.last_gate

    def apply(self, placement: Placement) -> None:
        self.is_deferred = not self.has_time and placement != self.trial
        self.trial = placement
        if not self.is_deferred:
            self._site.apply(placement)

    def revert(self) -> None:
        self.trial = None
        if self.has_turn:
            self._site.revert()


@dataclass
class Round:
    phase: Phase
    need: Need
    scenario: Scenario
    progress: Progress
    stage: _Stage
    steps: Steps[Result]
    setting: object
    left_s: float
    """When it last had a tick."""
    lag_s: float = 0.0
    """How far its clock is behind."""
    is_begun: bool = False


class Rounds:
    def __init__(self, site: Site, job: Job) -> None:
        self._site, self._job = site, job
        self.waiting: dict[Phase, Round] = {}
        self._progress: dict[Phase, Progress] = {}
        self._searched: WeakSet[Phase] = WeakSet()

    def deserves_another_try(self) -> bool:
        """Whether the present phase is regular, and only searches that straddled it have failed."""
        return bool(self._phase and self._phase not in self._searched)

    def open(self, need: Need, scenario: Scenario, now_s: float) -> Round | None:
        """A search of the present phase, in place of any earlier one. None if no cycle is known."""
        self.give_up()
        if not (phase := self._phase):
            return None
        if len(self.waiting) >= MOST_WAITING:
            oldest = min(self.waiting.values(), key=lambda old: (old.need.is_asked, old.left_s))
            self._drop(lambda old: old is oldest)
        self._searched.add(phase)
        self._progress = {
            old: kept for old, kept in self._progress.items() if old in self._site.phases.phases
        }
        stage, progress = _Stage(self._site), self._progress.setdefault(phase, Progress())
        steps = search(cast(Plant, stage), self._job, progress, need.improve, need.must_move)
        return Round(phase, need, scenario, progress, stage, steps, self._setting, now_s)

    def due(self) -> Round | None:
        return self.waiting.get(self._phase) if self._phase else None

    def heed(self, tick: Tick) -> Need | None:
        """End the waiting searches that are void. Returns an operator's request that was among them."""
        if not self.waiting:
            return None
        is_void = any(upset.cause not in (Cause.LOAD, Cause.TASKS) for upset in tick.upsets)
        # Tasks and placements may come and go with phases, so they are compared when its own is back.
        dropped = self._drop(
            lambda old: (
                is_void
                or tick.now_s > old.left_s + LONGEST_WAIT_S
                or (old.phase is self._phase and old.setting != self._setting)
            )
        )
        return next((old.need for old in dropped if old.need.is_asked), None)

    def give_up(self) -> None:
        """End the present phase's search. Its finished trials are kept."""
        self._drop(lambda old: old.phase is self._site.phases.phase)

    def forget(self) -> None:
        self._progress = {phase: round_.progress for phase, round_ in self.waiting.items()}

    def close(self) -> None:
        self._drop(lambda _: True)

    def play(self, round_: Round) -> Steps[Result | None]:
        """One repeat's part of the search. None if it is to go on in the next."""
        self.waiting.pop(round_.phase, None)
        round_.stage.has_turn = True
        try:
            result = yield from self._play(round_)
        except BaseException:
            round_.steps.close()
            raise
        finally:
            round_.stage.has_turn = False
            self._site.revert()
        if result is None:
            self.waiting[round_.phase] = round_
            self._site.note(Decision("phase", f"phase {round_.phase.number} ends, so its search waits"))
            if round_.stage.last_gate:  # The next to ask the gate would cut this answer short.
                yield from wait_for(round_.stage.last_gate)
        elif not result.upset or result.upset.cause is Cause.BUDGET:
            self._progress.pop(round_.phase, None)
        return result

    def _play(self, round_: Round) -> Steps[Result | None]:
        stage, progress = round_.stage, round_.progress
        if stage.trial:
            self._site.apply(stage.trial)
        stage.is_deferred = False
        if not round_.is_begun:
            round_.is_begun = True
            next(round_.steps)
        recorded = deque([(round_.left_s, progress.measurements)], _UNSURE_TICKS)
        tick = yield
        from_s = tick.now_s + WARM_UP_S
        while (outlook := self._site.phases.outlook) and outlook.phase is round_.phase:
            if tick.now_s >= outlook.earliest_end_s or stage.is_deferred:
                return None
            upsets = [upset for upset in tick.upsets if upset.cause is not Cause.LOAD]
            if tick.now_s > from_s or upsets:
                stage.has_time = tick.now_s + SHORTEST_S <= outlook.earliest_end_s
                sample = tick.sample if tick.sample and tick.sample.since_s >= from_s - WARM_UP_S else None
                sample = sample and replace(sample, since_s=sample.since_s - round_.lag_s)
                own_tick = replace(tick, now_s=tick.now_s - round_.lag_s, sample=sample, upsets=upsets)
                try:
                    round_.steps.send(own_tick)
                except StopIteration as end:
                    return cast(Result, end.value)
                recorded.append((tick.now_s, progress.measurements))
            else:
                round_.lag_s += tick.now_s - round_.left_s
            round_.left_s = tick.now_s
            tick = yield
        # The trials that ended since the change were judged under the wrong load.
        changed_s = self._site.phases.start_s
        earlier = (kept for at_s, kept in reversed(recorded) if at_s < changed_s)
        progress.measurements = next(earlier, recorded[0][1])
        raise Interrupted(Upset(Cause.LOAD, f"phase {round_.phase.number} ended sooner than expected"))

    @property
    def _phase(self) -> Phase | None:
        """The present one, if it is regular. A system test cannot be cut into parts."""
        outlook = self._site.phases.outlook
        return outlook.phase if outlook and not self._job.tested else None

    @property
    def _setting(self) -> object:
        """What a search's baseline was measured with."""
        return self._site.present(), self._site.held and self._site.held.placement

    def _drop(self, is_void: Callable[[Round], bool]) -> list[Round]:
        dropped = list(filter(is_void, self.waiting.values()))
        for round_ in dropped:
            del self.waiting[round_.phase]
            round_.steps.close()
        return dropped
