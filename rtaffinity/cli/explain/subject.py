"""The policy that is being explained, with its trials."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import inf

from rtaffinity.cli.explain.headline import headline, show_goal
from rtaffinity.config.units import format_duration
from rtaffinity.errors import Error, InputError
from rtaffinity.model.objective import Objective
from rtaffinity.model.problem import Assignment, Kind, Placement, Problem, Role, Task
from rtaffinity.model.relations import Relation
from rtaffinity.model.search_record import OtherTrial, SearchRecord, Tail
from rtaffinity.model.settings import describe_settings
from rtaffinity.model.space import Rows, Space
from rtaffinity.model.trial import Trial
from rtaffinity.policy.evaluation import RuleEvaluator
from rtaffinity.policy.rules import Body, Group, RuleLiteral, literal_text, terms_of, variables
from rtaffinity.policy.writing import phrase
from rtaffinity.search import Search
from rtaffinity.search.surrogate import Surrogate
from rtaffinity.text import count, first_of, local_time, show_assignment
from rtaffinity.tuning.result import Outcome


@dataclass(frozen=True)
class Condition:
    """A literal as it is shown."""

    literal: str
    phrase: str


@dataclass(frozen=True)
class TaskResult:
    """One task, before and after the search."""

    task: Task
    cpus: frozenset[int]
    tail: Tail | None
    before_us: float | None
    after_us: float | None

    @property
    def role(self) -> str:
        return f"{self.task.role} IRQ" if self.task.kind is Kind.IRQ else self.task.role

    @property
    def goal(self) -> str | None:
        limit_us = self.task.deadline_us
        if self.tail is None:
            return f"<= {format_duration(limit_us)}" if limit_us else None
        return show_goal(self.tail.goal(limit_us))

    @property
    def urgency(self) -> tuple[bool, bool, float]:
        """Sorts first the task that is nearest to its deadline."""
        deadline_us = self.task.deadline_us
        share = (self.after_us or inf) / (deadline_us or 1) if self.tail else 0
        return self.task.role is not Role.CRITICAL, not deadline_us, -share


class TrialResult(StrEnum):
    GOOD = "good"
    """It met the deadlines or, with none, came within 10 % of the accepted placement."""
    SLOW = "too slow"
    CUT_SHORT = "cut short"
    STARVED = "starved"


@dataclass(frozen=True)
class TrialRow:
    number: int
    """0 is the baseline."""
    assignment: Assignment
    ending: TrialResult
    latency_us: Mapping[str, float]
    """Empty for a trial that was cut short or starved a task: what is stored for it is only an estimate."""
    covered: bool | None
    """None if there is no rule to ask."""
    accepted: bool


class Origin(StrEnum):
    SEARCH = "from a search"
    LOST_SEARCH = "its search is not in the database"
    IMPORT = "imported or written by hand"


@dataclass(frozen=True)
class Subject:
    record: SearchRecord
    """If its id is None it is not from the database, and its problem is this machine as it is now."""
    is_accepted: bool = False
    accepted_placement: Placement | None = None
    knowledge: tuple[Relation, ...] = ()
    knows_tasks: bool = True
    """Whether the problem has the tasks' roles and their interrupts, and not just their names."""
    origin: Origin = Origin.SEARCH

    @property
    def problem(self) -> Problem:
        return self.record.scenario.problem

    @property
    def name(self) -> str:
        return "the held policy" if self.record.id is None else f"policy {self.record.id}"

    @property
    def searched_at(self) -> str | None:
        return local_time(self.record.time_s) if self.record.time_s else None

    @property
    def provenance(self) -> str:
        """`Policy 3 is held, and comes from a search of 12 trials at 2026-05-04 10:31:07`."""
        if self.origin is Origin.IMPORT:
            return "The held policy was imported or written by hand"
        if self.origin is Origin.LOST_SEARCH:
            return "The held policy comes from a search that is not in the database"
        held, trials = "is held, and " * self.is_accepted, self.record.trial_count
        when = f" at {self.searched_at}" if self.searched_at else ""
        return f"{self.name.capitalize()} {held}comes from a search of {count(trials, 'trial')}{when}"

    @property
    def outcome(self) -> Outcome:
        """Unknown if no search on this machine is on record."""
        if self.record.id is None:
            return Outcome.UNKNOWN
        if not self.record.met:
            return Outcome.UNMET
        return Outcome.MET if any(task.deadline_us for task in self.problem.tasks) else Outcome.BEST

    @property
    def headline(self) -> str:
        if self.outcome is Outcome.UNKNOWN:
            return "No trial of this policy is on record here"
        return headline(self.record)

    @cached_property
    def objective(self) -> Objective:
        return Objective.of(self.problem.tasks, self.record.baseline_us, self.record.trials)

    @cached_property
    def focus(self) -> Assignment | None:
        """The accepted assignment or, if the search accepted none, its best trial."""
        best = self.objective.best(self.record.trials)
        return self.record.assignment or (best.assignment if best else None)

    @cached_property
    def placement(self) -> Placement:
        """The CPUs of each task under `focus`."""
        return self.accepted_placement or (
            self.problem.placement(self.focus, self.record.is_wide) if self.focus else {}
        )

    @cached_property
    def tasks(self) -> list[TaskResult]:
        """The most urgent first."""
        record, placement = self.record, self.placement if self.record.assignment else {}
        results = (
            TaskResult(
                task,
                placement.get(task.name, frozenset()),
                record.tails.get(task.name),
                record.baseline_us.get(task.name),
                record.latency_us.get(task.name),
            )
            for task in self.problem.tasks
        )
        return sorted(results, key=lambda one: one.urgency)

    @cached_property
    def trials(self) -> list[TrialRow]:
        """A trial's number is its place among the stored ones, from 1, as in `tune` and `history`."""
        trials, accepted = self.record.trials, self.record.assignment
        covered = self.evaluator.on(self.trial_rows).any(self.bodies)
        good = self.objective.verdicts(trials, accepted)
        others = {other.number for other in self.record.other_trials if not other.trial.is_baseline}
        numbers = (number for number in range(1, self.record.trial_count + 1) if number not in others)
        return [
            TrialRow(
                0 if trial.is_baseline else next(numbers),
                trial.assignment,
                ending := _ending(trial, good[at]),
                trial.latency_us if ending in (TrialResult.GOOD, TrialResult.SLOW) else {},
                bool(covered[at]) if self.bodies else None,
                trial.assignment == accepted,
            )
            for at, trial in enumerate(trials)
        ]

    @cached_property
    def other_trials(self) -> list[str]:
        """A sentence for each trial under other settings, which the rule does not speak of."""

        def sentence(other: OtherTrial) -> str:
            trial, ours = other.trial, self.record.settings
            lacking = {name: value for name, value in ours.items() if name not in other.settings}
            further = {name: value for name, value in other.settings.items() if name not in ours}
            differences = (("with", further), ("without", lacking))
            how = " and ".join(f"{word} {describe_settings(some)}" for word, some in differences if some)
            ending = _ending(trial, is_good=True)
            tails = first_of((f"{task} {format_duration(us)}" for task, us in trial.latency_us.items()), 4)
            result = tails if ending is TrialResult.GOOD else ending
            name = "The baseline" if trial.is_baseline else f"Trial {other.number}"
            return f"{name} was {show_assignment(trial.assignment)} {how}: {result}."

        return list(map(sentence, self.record.other_trials))

    @cached_property
    def trial_rows(self) -> Rows:
        return self.space.rows(trial.assignment for trial in self.record.trials)

    @cached_property
    def space(self) -> Space:
        return Space(self.problem)

    @cached_property
    def evaluator(self) -> RuleEvaluator:
        return RuleEvaluator(self.problem, self.knowledge)

    @cached_property
    def surrogate(self) -> Surrogate:
        search = Search(
            self.problem,
            knowledge=self.knowledge,
            baseline_us=self.record.baseline_us,
            baseline_causes=self.record.baseline_causes,
        )
        for trial in self.record.trials:
            search.tell(
                trial.assignment,
                trial.latency_us,
                cut_short=trial.cut_short,
                starved=trial.starved,
                causes=trial.causes,
            )
        return search.surrogate()

    def clauses(self) -> list[Body]:
        """Raises Error if there is no rule, and InputError if it means nothing without the configuration."""
        if self.record.policy is None:
            raise Error(f"{self.name} has no rule", "`rtaffinity explain --list` shows which have one")
        remedy = "name the configuration that it belongs to with --config"
        try:
            bodies = self.evaluator.bodies(self.record.policy)
        except InputError as error:
            cause = error.message.split(": ", 1)[-1]
            raise InputError(f"cannot evaluate {self.name}: {cause}", remedy) from None
        on_traffic = any("_intr_" in literal.relation for body in bodies for literal in body)
        on_roles = any(isinstance(term, Group) for term in terms_of(bodies))
        if not self.knows_tasks and (on_traffic or on_roles):
            raise InputError(f"cannot evaluate {self.name}: it speaks of tasks' roles or traffic", remedy)
        return bodies

    @cached_property
    def bodies(self) -> list[Body]:
        """The clauses, or none if they cannot be had."""
        return self.clauses() if self.record.policy and not self.obstacle else []

    @cached_property
    def obstacle(self) -> str | None:
        """Why a rule that exists cannot be evaluated."""
        try:
            if self.record.policy:
                self.clauses()
        except InputError as error:
            return str(error)
        return None

    def condition(self, literal: RuleLiteral) -> Condition:
        return Condition(literal_text(literal, variables(self.problem)), phrase(literal, self.evaluator))


def _ending(trial: Trial, is_good: bool) -> TrialResult:
    if trial.starved:
        return TrialResult.STARVED
    if trial.cut_short or max(trial.latency_us.values(), default=inf) == inf:
        return TrialResult.CUT_SHORT
    return TrialResult.GOOD if is_good else TrialResult.SLOW
