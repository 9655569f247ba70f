"""What a search learns from trying one assignment, and what the latest diagnosis says of the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rtaffinity.model.causes import ON_ITS_CPU, CauseKind
from rtaffinity.model.delays import Diagnoses, why_futile
from rtaffinity.model.problem import Assignment, Problem

MAX_WIDE_TRIALS = 2
_PARTING_SHARE = 0.8


@dataclass(frozen=True)
class Trial:
    assignment: Assignment
    latency_us: Mapping[str, float]
    """The tail latency of each measured task. It may lack tasks if the trial starved one."""
    cut_short: bool = False
    """The trial was dropped early, so its latencies are rough estimates and no percentiles."""
    starved: bool = False
    """A task fell silent or lost throughput, so the trial failed whatever its latencies."""
    causes: Diagnoses = field(default_factory=dict)
    wide: bool = False
    """The tasks that may widen had all the CPUs that the critical ones left."""
    is_baseline: bool = False
    """The operator's own pins, as they were before a search. They are evidence, but took no trial."""


def futility(
    problem: Problem, baseline_us: Mapping[str, float], baseline_causes: Diagnoses, trials: Sequence[Trial]
) -> str | None:
    """Why no placement can meet the deadlines, if the baseline shows that or two trials in a row do."""
    seen = ((trial.latency_us, trial.causes, trial.assignment) for trial in trials if not trial.starved)
    evidence = [(baseline_us, baseline_causes, None), *seen]
    reasons = [why_futile(problem, *one) for one in evidence[-2:]]
    return reasons[-1] if all(reasons) else None


def goes_wide(problem: Problem, baseline_causes: Diagnoses, trials: Sequence[Trial]) -> bool:
    """Whether the next trial should give background tasks all the CPUs that the critical ones leave.

    That costs nothing if the harm is done on a task's own CPU, and it may help a task that lost throughput.
    """
    if not any(task.may_widen for task in problem.tasks) or sum(t.wide for t in trials) >= MAX_WIDE_TRIALS:
        return False
    if trials and trials[-1].starved:
        return not trials[-1].wide
    late = [one for one in (trials[-1].causes if trials else baseline_causes).values() if one.causes]
    known = ((one.share(*ON_ITS_CPU), 1 - one.share(CauseKind.UNKNOWN)) for one in late)
    return bool(late) and all(0 < parted >= _PARTING_SHARE * whole for parted, whole in known)
