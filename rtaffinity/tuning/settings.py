"""Which settings a search tries beside the tasks' CPUs. The `Search` itself knows nothing of them.

It starts with as few as the configuration asks for. Each further one is first tried on the best assignment
so far, unless that has causes which only a move can cure, and then stays on. If that leads nowhere, the
search goes back to where it started.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rtaffinity.model.accepted import Candidate
from rtaffinity.model.causes import ON_ITS_CPU, Cause, CauseKind
from rtaffinity.model.delays import Diagnoses, diagnoses_from
from rtaffinity.model.problem import Assignment, Kind, Problem, Role
from rtaffinity.model.settings import IDLE_LATENCY, SHIELD, Consent, Settings, exclusive_around, shielded_cpus
from rtaffinity.model.starvation import Starvation, ThreadLoad
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.measurement import Measurement
from rtaffinity.tuning.window import Ending

_NOTABLE_SHARE = 0.25
"""Of the late cycles' excess time. Causes with this much call for their cure at once."""
_PATIENCE = 3
"""Trials after which a setting gets its turn although no cause calls for it."""


def starved_by_shield(problem: Problem, candidate: Candidate) -> str | None:
    """Who would starve once the unnamed threads are crowded on the CPUs that the shield leaves them."""
    if SHIELD not in candidate.settings:
        return None
    names = (t.name for t in problem.tasks if t.role is Role.CRITICAL and t.kind is Kind.THREADS)
    critical = frozenset[int]().union(*(candidate.placement.get(name, ()) for name in names))
    cores = {cpu.core for cpu in problem.cpus if cpu.id in critical} - {None}
    ordinary = frozenset(cpu.id for cpu in problem.cpus if not cpu.isolated)
    siblings = {cpu.id for cpu in problem.cpus if cpu.core in cores}
    shielded = shielded_cpus(critical, siblings | exclusive_around(critical, problem.exclusive), ordinary)

    def moved(thread: ThreadLoad) -> ThreadLoad:
        cpus = thread.cpus - shielded or thread.cpus - critical or thread.cpus
        return thread if thread.task or thread.is_left_alone else replace(thread, cpus=cpus)

    threads = (moved(t) for t in problem.threads if not t.task or t.task in candidate.placement)
    return next(iter(Starvation(threads).reasons(candidate.placement)), None)


class SettingsChooser:
    def __init__(
        self,
        job: Job,
        problem: Problem,
        accepted: Settings,
        baseline: Measurement,
        score: Callable[[Measurement], float],
    ) -> None:
        self._always, self._optional = job.consent.always, job.consent.optional
        self._problem, self._baseline, self._score = problem, baseline, score
        self.settings: Settings = job.consent.fit(accepted)
        """Those under which the search is to go on."""
        self._needs_a_move = partial(_needs_a_move, problem)
        self._share_of_budget = job.limits.budget // 2
        self._chosen: list[tuple[Assignment, Settings]] = []
        self._waiting = [name for name in self._optional if name not in {*self.settings, *job.futile}]
        self._most: Settings = {**self.settings, **{name: self._optional[name] for name in self._waiting}}

    def choose(self, tried: Sequence[Measurement], is_stuck: bool) -> tuple[Assignment, Settings] | None:
        """A trial to put before the search's own next one. `is_stuck` says that it has none left."""
        here = [one for one in tried if one.settings == self.settings and not one.is_baseline]
        if len(here) == 1 and here[0].ending is Ending.HARMFUL and self._did_no_harm(here[0], tried):
            self.settings = self._always
            return None
        safe = [one for one in tried if one.ending is not Ending.HARMFUL]
        leader = min(safe, key=self._score, default=None)
        best = leader.assignment if leader else None
        if due := self._due(here[-1] if here else self._baseline, len(here), is_stuck):
            self._waiting.remove(due)
            self.settings = {**self.settings, due: self._optional[due]}
            if leader and _share(leader, self._needs_a_move) >= _NOTABLE_SHARE:
                return None
        # No setting always wins: a thread that shares a busy CPU never pays for leaving idle.
        lacks_plain = len(here) >= _PATIENCE and all(one.settings != self._always for one in tried)
        others = [self._most, self._always] if is_stuck else [self._always] * lacks_plain
        for settings in [self.settings] if due else others:
            if best and (best, settings) not in (*self._chosen, *((m.assignment, m.settings) for m in tried)):
                self._chosen.append((best, settings))
                return best, settings
        if not due and (is_stuck or len(here) >= self._share_of_budget):
            self.settings = self._always
        return None

    def give_up_shield(self) -> bool:
        """Go on without it. False if every placement must have it."""
        if SHIELD in self._always:
            return False
        self.settings = {name: value for name, value in self.settings.items() if name != SHIELD}
        self._most = {name: value for name, value in self._most.items() if name != SHIELD}
        return True

    def _did_no_harm(self, harmful: Measurement, tried: Sequence[Measurement]) -> bool:
        """Whether its assignment was harmless under other settings."""
        return any(m.assignment == harmful.assignment and m.ending is not Ending.HARMFUL for m in tried)

    def _due(self, latest: Measurement, trials: int, is_stuck: bool) -> str | None:
        """The setting to add now, after so many trials under the present ones."""
        for name in self._waiting:
            if (
                _share(latest, partial(_would_cure, self._problem, name, self._optional[name]))
                >= _NOTABLE_SHARE
            ):
                return name
        # Unless a move is called for, the shield is the likeliest cure that is left.
        is_explained = _share(latest, self._needs_a_move) > 1 - _NOTABLE_SHARE
        patience = {name: 1 if name == SHIELD and not is_explained else _PATIENCE for name in self._waiting}
        return next((name for name in self._waiting if is_stuck or trials >= patience[name]), None)


def causes_to_start_from(problem: Problem, consent: Consent, baseline: Measurement) -> Diagnoses:
    """Where the first trial will have the shield, what that cures is no reason to avoid a CPU."""
    allowed = {**consent.optional, **consent.always}
    cures = partial(_would_cure, problem, SHIELD, allowed.get(SHIELD))
    is_due = SHIELD in allowed and _share(baseline, cures) >= _NOTABLE_SHARE
    return diagnoses_from(problem, baseline.findings, lambda cause: is_due and cures(cause))


def _would_cure(problem: Problem, name: str, value: object, cause: Cause) -> bool:
    if name != SHIELD:
        return name == IDLE_LATENCY and cause.kind is CauseKind.IDLE
    kinds = ON_ITS_CPU if value is True else (CauseKind.THREAD,)
    return cause.kind in kinds and not _needs_a_move(problem, cause)


def _needs_a_move(problem: Problem, cause: Cause) -> bool:
    return bool(cause.task) or any(one.is_left_alone and one.tid == cause.tid for one in problem.threads)


def _share(measurement: Measurement, counts: Callable[[Cause], bool]) -> float:
    """The largest part of any task's excess time that such causes had, directly or through a wait."""

    def share(causes: Sequence[Cause]) -> float:
        direct = (one for cause in causes for one in cause.delayed_by or (cause,))
        total_us = sum(cause.excess_us for cause in causes)
        return sum(one.excess_us for one in direct if counts(one)) / total_us if total_us > 0 else 0.0

    return max((share(findings.causes) for findings in measurement.findings.values()), default=0.0)
