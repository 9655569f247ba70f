"""What earlier searches found, and how near their circumstances are to the present ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rtaffinity.model.causes import Findings
from rtaffinity.model.delays import Diagnoses, diagnoses_from
from rtaffinity.model.goal import Goal
from rtaffinity.model.load import SAME_LOAD, Load
from rtaffinity.model.load import distance as load_distance
from rtaffinity.model.problem import Assignment, Kind, Problem, Role
from rtaffinity.model.settings import Settings, describe_settings
from rtaffinity.model.trial import Trial

Buckets = tuple[tuple[float, int], ...]
"""A latency histogram: microseconds and a count, in rising order."""


@dataclass(frozen=True)
class Policy:
    clauses: tuple[str, ...]
    """Prolog. The head lists every task in the problem's order, or some tasks and then lists of tasks."""
    sentence: str = ""
    variables: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The task that each variable stands for, lists aside."""
    measured: int = 0
    """Placements that it covers and that were tried."""
    excluded: int = 0
    """Placements that were tried and failed. It covers none of them."""
    inferred: int | None = None
    """Placements that it covers untried; None if there are too many to count."""
    precision: float | None = None
    """The share of what it covers that the model expects to be good. None for a rule written by hand."""

    def __post_init__(self) -> None:
        if not 0 <= (self.precision or 0) <= 1:
            raise ValueError("a policy's precision must be from 0 to 1")

    def under(self, settings: Settings) -> "Policy":
        """The clauses speak only of CPUs, so the sentence says what else they rest on."""
        besides = f" This holds together with {describe_settings(settings)}." if settings else ""
        return replace(self, sentence=self.sentence + besides)

    @property
    def evidence(self) -> str:
        """How much of it was measured and how much is inferred."""
        if self.precision is None:
            return "None of it was measured."
        fit = f"{self.measured or 'none'} fit{'s' * (self.measured <= 1)} this rule"
        tried = f"Of the placements tried, {fit} and {self.excluded or 'none'} failed."
        if self.inferred == 0:
            return f"{tried} The rule allows no untried placement."
        untried = f"{self.inferred or 'many'} untried placement{'s' * (self.inferred != 1)}"
        if not self.excluded:
            return f"{tried} The rule also allows {untried}, but with no failure to compare that is a guess."
        chance = f"an estimated {self.precision:.0%} chance of being good"
        return f"{tried} The rule also allows {untried}, with {chance}."


@dataclass(frozen=True)
class Scenario:
    problem: Problem
    hardware: Mapping[str, str]
    """Names that the problem does not hold, such as the CPU's model and the NIC's driver."""
    load: Load

    def outline(self) -> "Outline":
        setup = _setup(self.problem), frozenset(self.hardware.items())
        return Outline(self.hardware, _shape(self.problem), self.load, hash(setup))

    def distance(self, other: "Scenario") -> float:
        return self.outline().distance(other.outline())

    def same_as(self, other: "Scenario") -> bool:
        """Whether an assignment found for the other applies here, with no search."""
        return (
            self.hardware == other.hardware
            and _setup(self.problem) == _setup(other.problem)
            and load_distance(self.load, other.load) <= SAME_LOAD
        )


@dataclass(frozen=True)
class Outline:
    """The little of a scenario that its distance depends on."""

    hardware: Mapping[str, str]
    shape: tuple[float, ...]
    load: Load
    setup_hash: int

    def distance(self, other: "Outline") -> float:
        """0 for equal scenarios. Wholly other hardware adds 2, another load up to 1, twice the CPUs 0.5."""
        keys = self.hardware.keys() | other.hardware.keys()
        unlike = sum(self.hardware.get(key) != other.hardware.get(key) for key in keys) / max(len(keys), 1)
        shape = sum(abs(ours - theirs) for ours, theirs in zip(self.shape, other.shape, strict=True))
        load = 1 - 1 / (1 + load_distance(self.load, other.load) / (4 * SAME_LOAD))
        # More than a load that counts as the same can add, so the same scenario is always the nearest.
        other_setup = 0.25 * (self.setup_hash != other.setup_hash)
        return 2 * unlike + shape + load + other_setup


@dataclass(frozen=True)
class Tail:
    """One task's latency before and after a search, for reports."""

    deadline_us: float | None = None
    percentile: float = 99.9
    before: Buckets = ()
    after: Buckets = ()
    max_before_us: float | None = None
    max_after_us: float | None = None
    max_limit_us: float | None = None
    """The task's `max`."""
    late_before: int | None = None
    late_after: int | None = None
    """How many samples were over the deadline. Searches stored by 0.2.0 and earlier do not say."""

    def goal(self, limit_us: float | None) -> Goal:
        """`limit_us` is the task's in the problem, which up to 0.2.0 was all that was stored of a `max`."""
        max_us = self.max_limit_us or (None if self.deadline_us else limit_us)
        return Goal(self.deadline_us, self.percentile, max_us)


@dataclass(frozen=True)
class OtherTrial:
    """One under other settings than its search ended on. It says nothing of that search's rule."""

    number: int
    """Its place among all the trials, from 1."""
    settings: Settings
    trial: Trial


@dataclass(frozen=True)
class SearchRecord:
    scenario: Scenario
    trials: tuple[Trial, ...] = ()
    policy: Policy | None = None
    assignment: Assignment | None = None
    """What the search ended on; None if it kept the placement that it found in force."""
    met: bool = False
    latency_us: Mapping[str, float] = field(default_factory=dict)
    baseline_us: Mapping[str, float] = field(default_factory=dict)
    tails: Mapping[str, Tail] = field(default_factory=dict)
    time_s: float = 0.0
    """When the search ended, in Unix time."""
    id: int | None = None
    """Set by the store."""
    settings: Settings = field(default_factory=dict)
    """Those of `trials`, and so of the assignment and the policy."""
    other_trials: tuple[OtherTrial, ...] = ()
    baseline_findings: Mapping[str, Findings] = field(default_factory=dict)
    """Why the tasks were late before the search. Searches stored by 0.2.0 and earlier do not say."""

    @property
    def trial_count(self) -> int:
        trials = *self.trials, *(other.trial for other in self.other_trials)
        return sum(not trial.is_baseline for trial in trials)

    @property
    def baseline_causes(self) -> Diagnoses:
        return diagnoses_from(self.scenario.problem, self.baseline_findings)

    @property
    def is_wide(self) -> bool:
        """Whether its assignment was tried with the background tasks at their widest."""
        return any(trial.wide for trial in self.trials if trial.assignment == self.assignment)

    def solves(self, scenario: Scenario) -> bool:
        """Whether its assignment met the deadlines in this very scenario."""
        return self.met and self.assignment is not None and self.scenario.same_as(scenario)


@dataclass(frozen=True)
class Neighbour:
    distance: float
    record: SearchRecord


def _setup(problem: Problem) -> tuple[object, ...]:
    """A problem without its order and without what is measured anew each time."""
    return (
        frozenset(replace(cpu, reserved=0.0) for cpu in problem.cpus),
        problem.interrupts,
        frozenset(
            replace(task, load=0.0, width=1, run_us=None, overlaps=(), may_widen=False)
            for task in problem.tasks
        ),
        frozenset(map(frozenset, problem.together)),
        frozenset(map(frozenset, problem.apart)),
    )


def _shape(problem: Problem) -> tuple[float, ...]:
    """Counts on a log scale, and shares, each weighted by how much it changes what is a good placement."""
    cpus, interrupts = problem.cpus, problem.interrupts
    threads = [task for task in problem.tasks if task.kind is Kind.THREADS]
    critical = sum(task.role is Role.CRITICAL for task in threads)
    cores = len({cpu.id if cpu.core is None else (cpu.core,) for cpu in cpus})
    capacities = [cpu.capacity for cpu in cpus]
    return (
        0.5 * math.log2(len(cpus)),
        0.5 * math.log2(len(cpus) / cores),
        0.25 * math.log2(len({cpu.cache for cpu in cpus})),
        0.5 * math.log2(len({cpu.node for cpu in cpus})),
        1 - min(capacities) / max(capacities),
        0.5 * sum(cpu.isolated for cpu in cpus) / len(cpus),
        0.5 * (interrupts.critical != interrupts.background),
        0.5 * len(interrupts.critical | interrupts.background) / len(cpus),
        0.5 * math.log2(1 + critical),
        0.25 * math.log2(1 + len(threads) - critical),
        0.25 * math.log2(1 + len(problem.tasks) - len(threads)),
        0.25 * any(task.after for task in threads),
    )
