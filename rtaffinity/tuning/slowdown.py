"""When a placement costs a background task too much throughput, and what an operator could allow."""

import math
from collections import defaultdict
from collections.abc import Mapping, Set

from rtaffinity.config.values import Config
from rtaffinity.model.load import LoadSample, Usage
from rtaffinity.model.members import Members
from rtaffinity.model.problem import MAX_FILL, Placement, Problem
from rtaffinity.model.tally import Tally
from rtaffinity.model.throughput import cpus_needed, demand, exceeds, slowdown_hint
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.progress import Progress

SLOWED_FOR_S = 5.0


class SlowdownWatch:
    """Give `add` each sample of the load, outside trials. It reads nothing itself.

    A task is reported only for what a new search could mend: it needs more CPUs than it was meant to have,
    or the tasks on its CPUs have grown busier since they were placed and now overfill them.
    """

    def __init__(self, config: Config) -> None:
        self._reason: str | None = None
        self._config = config
        self._placement: Placement = {}
        self._first_fill: Mapping[int, float] = {}
        self._since_s: dict[str, float] = {}

    def reason(self, placement: Placement) -> str | None:
        """Why this placement no longer fits, once that has lasted for a few seconds."""
        return self._reason if placement == self._placement else None

    def add(
        self,
        now_s: float,
        usage: Mapping[str, Usage],
        members: Mapping[str, Members],
        placement: Placement,
        widths: Mapping[str, int],
        online: Set[int],
    ) -> None:
        """`placement` is the accepted one, empty if none is. `widths` says how wide each task was meant."""
        placed = [task for task in self._config.tasks if task.name in placement and task.name in usage]
        threads = {task.name: len(members[task.name].threads) for task in placed}
        demands = {name: min(demand(usage[name], count), len(online)) for name, count in threads.items()}
        fill: dict[int, float] = defaultdict(float)
        for name, wanted in demands.items():
            for cpu in placement[name]:
                fill[cpu] += wanted / len(placement[name])
        if placement != self._placement:
            self._placement, self._first_fill, self._since_s = placement, dict(fill), {}
        # On a full machine a task would not get all that it wants without us either.
        fair_share = len(online) / max(sum(demands.values()), len(online))

        slowed = {}
        for task in placed:
            name, used, cpus = task.name, usage[task.name], placement[task.name]
            reach = len(online & (task.cpus or self._config.cpus or online))
            could = min(demands[name] * fair_share, task.width or reach)
            if not exceeds(could - used.running, could, task.slowdown):
                continue
            needed = task.width or min(cpus_needed(used, threads[name], task.slowdown, len(online)), reach)
            if needed > widths.get(name, len(cpus)) or self._is_overfilled(cpus, fill):
                slowed[name] = f"task {name} needs more CPUs: it gets {used.running:.1f} of {could:.1f}"
        self._since_s = {name: self._since_s.get(name, now_s) for name in slowed}
        lasting = (slowed[name] for name, since_s in self._since_s.items() if now_s - since_s >= SLOWED_FOR_S)
        self._reason = next(lasting, None)

    def _is_overfilled(self, cpus: Set[int], fill: Mapping[int, float]) -> bool:
        at_first = sum(self._first_fill.get(cpu, 0.0) for cpu in cpus)
        return sum(fill[cpu] for cpu in cpus) > MAX_FILL * max(len(cpus), at_first)


def _was_on_course(tally: Tally) -> bool:
    """A trial that was cut short has no verdict yet, even if it missed far more often than allowed."""
    return tally.samples > 0 and not tally.over_max and tally.misses <= tally.goal.allowance(tally.samples)


def slowdown_advice(problem: Problem, usual: LoadSample, job: Job, progress: Progress) -> str | None:
    losses = [
        (measurement.harm.loss, measurement.harm.task)
        for measurement in progress.measurements
        if measurement.harm
        and measurement.harm.loss
        and all(map(_was_on_course, measurement.tallies.values()))
    ]
    if losses:
        loss, task = min(losses)
        share = min(math.ceil(10 * loss + 0.2), 9) / 10  # With room, as the loss varies.
        cost = f"a placement that might meet the deadlines cost {task} {loss:.0%} of its throughput"
        return f"{cost}; to allow that, add `slowdown: {share:.0%}` to task {task}"
    usage = {name: used for name, used in usual.usage.items() if name not in job.fixed_width}
    if not (hints := slowdown_hint(problem, usage)):
        return None
    lines = " and ".join(f"`slowdown: {share:.0%}` to task {task}" for task, share in hints.items())
    kept = f"{', '.join(hints)} could not be kept off the critical CPUs without losing throughput"
    return f"{kept}; to allow that, add {lines}"
