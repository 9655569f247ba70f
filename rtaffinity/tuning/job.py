"""The part of a configuration that the trial loop needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rtaffinity.config.values import Config, SystemTest, Trials
from rtaffinity.model.goal import Goal
from rtaffinity.model.problem import Kind, Role


@dataclass(frozen=True)
class Job:
    goals: Mapping[str, Goal]
    """One for each measured task."""
    background: frozenset[str] = frozenset()
    """The tasks whose throughput a trial must not cut."""
    tested: Mapping[str, SystemTest] = field(default_factory=dict)
    """The tasks measured by a system test, which says nothing until it ends."""
    limits: Trials = field(default_factory=Trials)
    chains: frozenset[frozenset[str]] = frozenset()
    """Tasks that `after` joins. With no deadline anywhere, the sum of their tails is what counts."""

    @classmethod
    def of(cls, config: Config) -> "Job":
        tasks = config.tasks
        job = cls(
            {t.name: Goal(t.deadline_us, t.percentile, t.max_us) for t in tasks if t.latency},
            frozenset(t.name for t in tasks if t.role is Role.BACKGROUND and t.kind is Kind.THREADS),
            {t.name: t.latency for t in tasks if isinstance(t.latency, SystemTest)},
            config.trials,
        )
        return job if job.has_deadline else replace(job, chains=_chains(config))

    @property
    def has_deadline(self) -> bool:
        return any(goal.limit_us for goal in self.goals.values())

    def chain_of(self, task: str) -> frozenset[str]:
        return next((chain for chain in self.chains if task in chain), frozenset({task}))

    def among(self, present: frozenset[str]) -> "Job":
        goals = {name: goal for name, goal in self.goals.items() if name in present}
        return replace(self, goals=goals, background=self.background & present)


def _chains(config: Config) -> frozenset[frozenset[str]]:
    chains: set[frozenset[str]] = set()
    for task in config.tasks:
        if task.after:
            link = frozenset({task.name, *task.after})
            joined = {chain for chain in chains if chain & link}
            chains = chains - joined | {link.union(*joined)}
    return frozenset(chains)
