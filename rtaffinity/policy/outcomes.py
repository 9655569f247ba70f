"""Which trials count as good."""

import math
from collections.abc import Sequence

from rtaffinity.model.problem import Assignment, Problem, Role
from rtaffinity.model.trial import Trial

NEARLY_BEST = 1.1  # With no deadline, good is within 10 % of the accepted placement, as in the paper.


def badness(problem: Problem, trial: Trial) -> float:
    """The worst latency over its deadline or, with no deadlines, the worst latency of a critical task."""
    scales = {task.name: task.deadline_us for task in problem.tasks if task.deadline_us}
    critical = {task.name for task in problem.tasks if task.role is Role.CRITICAL}
    scales = scales or dict.fromkeys(trial.latency_us.keys() & critical or trial.latency_us, 1.0)
    ratios = (trial.latency_us.get(name, math.inf) / scale for name, scale in scales.items())
    return math.inf if trial.starved else max(ratios, default=math.inf)


def verdicts(problem: Problem, trials: Sequence[Trial], accepted: Assignment | None) -> list[bool]:
    """Whether each trial was good. One that was cut short never is."""
    limit = 1.0
    if not any(task.deadline_us for task in problem.tasks):
        whole = [trial for trial in trials if not trial.cut_short]
        yardsticks = [trial for trial in whole if trial.assignment == accepted] or whole
        limit = NEARLY_BEST * min((badness(problem, trial) for trial in yardsticks), default=0.0)
    return [not trial.cut_short and badness(problem, trial) <= limit < math.inf for trial in trials]
